"""LayerCache as a user of plain torch sees it."""

import copy
import logging

import pytest
import torch
from support.paged import FORMATS, PACK_FORMATS, allowed_error, exact_attention, relative_error

from kvpack import LayerCache
from kvpack.backends.call import AttentionOptions
from kvpack.cache.config import LayerCalibration

BACKENDS = ["cpu", "torch"]


def chunk(tokens, batch=1, heads=(4, 2, 2), width=64, dtype=torch.float32):
    """Strided, as models make them."""
    return [torch.randn(batch, tokens, count, width).to(dtype).transpose(1, 2) for count in heads]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", [*FORMATS, "pack4/fp8"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_each_step_sees_the_stored_past_and_its_exact_chunk(backend, name, dtype):
    layer = LayerCache(name, kv_heads=2, head_dim=64, dtype=dtype, backend=backend)
    past = [torch.zeros(2, 2, 0, 64)] * 2
    for tokens in (126, 1, 1, 1, 7, 150, 1):
        q, k, v = chunk(tokens, batch=2, dtype=dtype)
        out = layer.step(q, k, v)
        keys, values = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
        assert out.dtype == dtype
        assert relative_error(out[1], exact_attention(q[1], keys[1], values[1], past[0].shape[2])[0]) < allowed_error(
            name
        )
        past = layer.dequantize(torch.float32)
    assert layer.backend == backend and layer.lengths == [287, 287]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("tokens", [3, 90])
@pytest.mark.parametrize(
    "options",
    [AttentionOptions(window=100), AttentionOptions(window=20, softcap=3.0), AttentionOptions(sinks=torch.arange(4.0))],
    ids=["window", "softcap", "sinks"],
)
def test_padded_chunks_with_options(backend, tokens, options):
    layer, (q, k, v) = LayerCache("float32", 2, 64, backend=backend), chunk(200 + tokens, batch=2)
    first = layer.step(q[:, :, :200], k[:, :, :200], v[:, :, :200], options, padding=[0, 150])
    out = torch.cat([first, layer.step(q[:, :, 200:], k[:, :, 200:], v[:, :, 200:], options)], 2)
    assert (out[1, :, :150] == 0).all()
    for row, pads in enumerate([0, 150]):
        wanted, _ = exact_attention(q[row, :, pads:], k[row, :, pads:], v[row, :, pads:], 0, options)
        assert relative_error(out[row, :, pads:], wanted) < 1e-5


@pytest.mark.parametrize("name", ["bfloat16", "fp8_e4m3/float32", "pack4"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_long_chunk_over_a_long_ragged_past(name, dtype):
    layer, (_, k, v) = LayerCache(name, 2, 64, dtype), chunk(2200, batch=4, dtype=dtype)
    k[3, 0, 1000, 5] = torch.nan
    pads = [0, 2100, 2200, 0]
    layer.append(k, v, padding=pads)
    past, (q, k, v) = layer.dequantize(torch.float32), chunk(260, batch=4, dtype=dtype)
    out = layer.step(q, k, v, AttentionOptions(scale=0.1))
    for row, pad in enumerate(pads[:3]):
        keys, values = (torch.cat([old[row, :, pad:], new[row]], 1) for old, new in zip(past, (k, v), strict=True))
        wanted, _ = exact_attention(q[row], keys, values, 2200 - pad, AttentionOptions(scale=0.1))
        assert relative_error(out[row], wanted) < allowed_error(name)
    assert out[3, :2].isnan().all() and out[3, 2:].isfinite().all()


def test_a_mask_replaces_causality_within_the_chunk():
    layer, (q, k, v) = LayerCache("float32", 2, 64), chunk(30)
    layer.append(k[:, :, :20], v[:, :, :20])
    out = layer.step(q[:, :, 20:], k[:, :, 20:], v[:, :, 20:], mask=torch.ones(1, 10, 10, dtype=torch.bool))
    assert relative_error(out[0], exact_attention(q[0, :, 20:], k[0], v[0], 30)[0]) < 1e-5


def test_a_strided_last_axis_is_read_correctly():
    layer, (q, k, v) = LayerCache("float32", 2, 64), (x[..., ::2] for x in chunk(5, width=128))
    assert relative_error(layer.step(q, k, v)[0], exact_attention(q[0], k[0], v[0], 0)[0]) < 1e-5


@pytest.mark.parametrize("name", PACK_FORMATS)
@pytest.mark.parametrize("length", [127, 128, 191, 192, 1000])
def test_which_rows_are_exact(name, length):
    layer, (_, k, v) = LayerCache(name, 2, 64), chunk(length)
    layer.append(k, v)
    recent = list(range(max(length // 64 * 64 - 64, 4), length))
    for stored, given in zip(layer.dequantize(), (k, v), strict=True):
        assert (stored == given.half()).all(-1)[0, 0].nonzero()[:, 0].tolist() == [0, 1, 2, 3, *recent]


@pytest.mark.parametrize("name", ["pack4", "pack3/int8", "nvfp4"])
def test_appending_in_pieces_stores_the_same(name):
    whole, pieces, (_, k, v) = LayerCache(name, 2, 64), LayerCache(name, 2, 64), chunk(500)
    whole.append(k, v)
    for keys, values in zip(k.split(37, 2), v.split(37, 2), strict=True):
        pieces.append(keys, values)
    assert all(map(torch.equal, whole.dequantize(), pieces.dequantize()))


def test_appending_with_queries_stores_what_a_step_does():
    stepped, appended, (q, k, v) = LayerCache("pack3", 2, 64), LayerCache("pack3", 2, 64), chunk(300)
    stepped.step(q, k, v)
    appended.append(k, v, queries=q)
    assert all(map(torch.equal, stepped.dequantize(), appended.dequantize()))


@pytest.mark.parametrize("backend", BACKENDS)
def test_offsets_and_outlier_channels_cost_pack4_little(backend):
    q, k, v = chunk(600)
    factor = torch.ones(64)
    factor[[5, 37, 20, 52]] = 32

    def error(q, k):
        layer = LayerCache("pack4", 2, 64, backend=backend)
        layer.step(q, k, v)
        return relative_error(layer.attend(q[:, :, -50:])[0], exact_attention(q[0, :, -50:], k[0], v[0], 550)[0])

    assert error(q / factor, (k + 30 * torch.randn(64)) * factor) < 1.15 * error(q, k)


def test_channels_that_are_silent_at_first_are_still_stored():
    layer, (_, k, v) = LayerCache("pack4", 2, 64), chunk(600)
    k[:, :, :128, :4] = k[:, :, :128, 32:36] = 0
    layer.append(k, v)
    assert relative_error(layer.dequantize()[0][:, :, 128:], k[:, :, 128:]) < 0.2


@pytest.mark.parametrize("name", ["pack4", "fp8"])
def test_copies_and_beams_never_see_each_others_writes(name):
    layer, (_, k, v) = LayerCache(name, 2, 64), chunk(300)
    layer.append(k, v)
    before, twin = layer.dequantize(), copy.deepcopy(layer)
    twin.drop_last(200)
    twin.select([0, 0])
    _, new_k, new_v = chunk(200, batch=2)
    twin.append(new_k, new_v)
    assert all(map(torch.equal, layer.dequantize(), before))
    keys, _ = twin.dequantize()
    assert torch.equal(keys[:, :, :100], before[0][:, :, :100].expand(2, -1, -1, -1))
    assert relative_error(keys[:, :, 100:], new_k) < 0.12


def grow_a_copy(layer):
    copy.deepcopy(layer).append(*chunk(40_000, batch=2)[1:])  # which moves the pages that both share


CHANGES = {
    "nothing": lambda layer: None,
    "step": lambda layer: layer.step(*chunk(70, batch=2)),
    "drop": lambda layer: layer.drop_last([100, 3]),
    "window": lambda layer: layer.keep_last(64),
    "select": lambda layer: layer.select([1, 0]),
    "dequantize": lambda layer: layer.dequantize(),
    "other queries": lambda layer: layer.attend(chunk(5, batch=2)[0], AttentionOptions(window=9)),
    "a copy grows": grow_a_copy,
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_repeated_attend_sees_every_change(change, monkeypatch):
    monkeypatch.setattr("kvpack.cache.memory.RESERVED_BYTES", 2**21)
    layer, q = LayerCache("pack4", 2, 64), chunk(1, batch=2)[0]
    layer.append(*chunk(300, batch=2)[1:], padding=[0, 40])
    first = layer.attend(q)
    assert torch.equal(layer.attend(q), first)
    change(layer)
    assert torch.equal(layer.attend(q), copy.deepcopy(layer).attend(q))


def test_static_scales_are_used_to_write_and_to_read():
    scale = torch.tensor([100.0, 300.0])
    layer = LayerCache("fp8", 2, 64, calibration=LayerCalibration(key_scale=scale, value_scale=scale))
    q, k, v = chunk(10)
    layer.append(k * 5000, v * 5000)
    assert relative_error(layer.attend(q / 5000)[0], exact_attention(q[0], k[0], v[0] * 5000, 0)[0]) < 0.06


def test_a_cache_made_in_inference_mode_works_outside_it():
    with torch.inference_mode():
        layer = LayerCache("pack4", 2, 64, backend="torch")
        layer.step(*chunk(200))
    assert layer.step(*chunk(70)).isfinite().all()


def test_gradients_are_refused_when_they_are_asked_for():
    q, k, v = chunk(3)
    out = LayerCache("pack4", 2, 64).step(q, k.requires_grad_(), v)
    with pytest.raises(RuntimeError, match="no gradients"):
        out.sum().backward()


def test_the_slow_path_is_announced_once(caplog, monkeypatch):
    monkeypatch.setattr("kvpack.methods.builtin.Pack4.kernel_format", None)
    with caplog.at_level(logging.WARNING, "kvpack"):
        backends = {LayerCache("pack4", 2, 64).backend for _ in range(3)}
    assert backends == {"torch"} and len(caplog.records) == 1 and "slow path" in caplog.text


def test_a_long_chunk_needs_no_private_operator_of_torch(monkeypatch):
    monkeypatch.setenv("KVPACK_CPU_ISA", "portable")  # whose long chunks go to torch
    layer, (q, k, v) = LayerCache("pack4", 2, 64), chunk(200)
    layer.append(k, v)
    expected = copy.deepcopy(layer).step(q, k, v)
    asked = []
    monkeypatch.setattr("kvpack.backends.prompt.attention_with_lse", lambda *given, flash: asked.append(given))
    torch.testing.assert_close(layer.step(q, k, v), expected, atol=1e-5, rtol=1e-4)
    assert asked
