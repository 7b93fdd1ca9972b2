"""Keys that are unlike a sequence's first ones must be held about as well as any."""

import copy

import pytest
import torch
from support.paged import exact_attention, relative_error

from kvpack import AttentionOptions, LayerCache, LayerCalibration
from kvpack.backends.page_io import SequenceRows
from kvpack.cache.model import ModelCache
from kvpack.cache.snapshot import restore, snapshot
from kvpack.cache.store import backend_on
from kvpack.cache.table import Paging

TOKENS, WIDTH = 768, 64
FROZEN = LayerCalibration(1.0, 1.0, torch.ones(2, WIDTH), torch.eye(WIDTH).repeat(2, 1, 1), frozen=True)
DECODING, CHUNKS, AT_ONCE = [100] + [1] * (TOKENS - 100), [200, 333, 235], [TOKENS]


def growing(tokens, factor=60, channels=(3, 21)):
    """Some key channels of the second head grow, which their queries make up for."""
    torch.manual_seed(0)
    q, (k, v) = 1.5 * torch.randn(1, 4, TOKENS, WIDTH), torch.randn(2, 1, 2, TOKENS, WIDTH)
    k[:, 1, tokens, channels] *= factor
    q[:, 2:, :, channels] /= factor
    return q, k, v


def filled(qkv, sizes, name="pack4", cache=None, **options):
    cache = cache or LayerCache(name, 2, WIDTH, **options)
    for q, k, v in zip(*(x.split(sizes, 2) for x in qkv), strict=True):
        cache.append(k, v, queries=q)
    return cache


def error(cache, qkv):
    q, k, v = (x[0] for x in qkv)
    return relative_error(cache.attend(q[None, :, -32:])[0, 2:], exact_attention(q[:, -32:], k, v, TOKENS - 32)[0][2:])


@pytest.fixture
def rounded_again(monkeypatch):
    heads, rebalance = [], SequenceRows.rebalance

    def counted(rows, head, balance):
        heads.extend([head] * bool(rows.span.sealed))
        rebalance(rows, head, balance)

    monkeypatch.setattr(SequenceRows, "rebalance", counted)
    return heads


@pytest.mark.parametrize("sizes", [DECODING, CHUNKS, AT_ONCE], ids=["decoding", "chunks", "at once"])
@pytest.mark.parametrize(
    ("start", "name", "options"),
    [
        (140, "pack4", {}),
        (383, "pack4", {}),
        (256, "pack3+5/pack4", {}),
        (300, "pack4", {"calibration": FROZEN}),
        (300, "pack4", {"backend": "torch"}),
    ],
    ids=str,
)
def test_keys_that_grow_are_held(caplog, rounded_again, sizes, start, name, options):
    steady, late = growing(slice(None)), growing(slice(start, None))
    assert error(filled(late, sizes, name, **options), late) < 1.3 * error(filled(steady, AT_ONCE, name), steady)
    assert rounded_again in ([], [1]) and not caplog.records


def test_many_channels_that_grow_in_a_16_bit_model_are_held():
    steady, late = ([x.bfloat16() for x in growing(slice(at, None), 20, range(0, 32, 3))] for at in (0, 300))
    errors = [error(filled(qkv, CHUNKS, dtype=torch.bfloat16), qkv) for qkv in (steady, late)]
    assert errors[1] < 1.3 * errors[0]


def test_keys_that_swing_back_and_forth_are_rounded_again_once(rounded_again):
    q, k, v = growing(slice(0))
    k[:, 1, torch.arange(TOKENS) // 128 % 2 == 1, 3] *= 60
    filled((q, k, v), DECODING)
    assert rounded_again == [1]


@pytest.mark.parametrize("sizes", [DECODING, CHUNKS], ids=["decoding", "chunks"])
def test_channels_that_fall_quiet_change_nothing(rounded_again, sizes):
    """In a run of one token, only the channels that the rotary embedding turns quickly still vary."""
    q, k, v = growing(slice(0))
    k[:, :, 192:640, torch.arange(WIDTH) % 32 > 3] = 1
    filled((q, k, v), sizes)
    assert not rounded_again


def test_a_measured_balance_outlasts_a_prompt_that_opens_with_a_run():
    q, k, v = growing(slice(0))
    k[:, :, :400, torch.arange(WIDTH) % 32 > 3] = 1
    assert filled((q, k, v), DECODING, calibration=FROZEN)._model.stores[0].frozen is not None


def test_a_latent_whose_channels_grow_is_held():
    _, k, v = growing(slice(300, None))
    cache = LayerCache("pack4", 1, WIDTH, latent=True)
    for chunk in zip(k[:, 1:].split(CHUNKS, 2), v[:, 1:].split(CHUNKS, 2), strict=True):
        cache.append(*chunk)
    assert relative_error(cache.dequantize()[0][..., 4:20], k[:, 1:, :, 4:20]) < 0.4  # 1.0 with the first balance


@pytest.mark.parametrize("known", [None, FROZEN], ids=["running", "frozen"])
def test_a_new_balance_leaves_copies_other_rows_and_other_heads_as_they_were(known):
    calm, late = growing(slice(0)), growing(slice(320, None))
    cache = filled([x[:, :, :320] for x in calm], [320], calibration=known)
    twin, before = copy.deepcopy(cache), cache.dequantize()[0][0, :, :256]
    cache.select([0, 0])
    filled([torch.cat(pair)[:, :, 320:] for pair in zip(calm, late, strict=True)], [TOKENS - 320], cache=cache)
    after = cache.dequantize()[0][:, :, :256]
    assert torch.equal(twin.dequantize()[0][0, :, :256], before) and torch.equal(after[0], before)
    assert torch.equal(after[1, 0], before[0]) and not torch.equal(after[1, 1], before[1])


def test_an_offset_is_held_past_the_first_width_of_the_page_table():
    cache, keys = LayerCache("pack4", 1, 16), torch.randn(1, 1, 1300, 16)
    for first, last in ((0, 200), *((start, start + 50) for start in range(200, 1300, 50))):
        cache.append(keys[:, :, first:last] + 3e5 * (first < 500), keys[:, :, first:last])
    assert relative_error(cache.dequantize()[0][:, :, 512:], keys[:, :, 512:]) < 0.2


def test_keys_are_reviewed_before_a_step_that_is_bound_for_a_graph():
    q, k, v = qkv = growing(slice(256, None))
    cache = filled([x[:, :, :200] for x in qkv], [200])
    for token in range(200, TOKENS):
        cache._model.begin([1], 1)
        (step,) = cache._model.bind()
        cache._model.stores[0].run(step, *(x[:, :, token : token + 1] for x in (q, k, v)), AttentionOptions())
        cache._model.commit()
    assert error(cache, qkv) < 1.05 * error(filled(qkv, DECODING), qkv)
    assert torch.equal(cache.dequantize()[0], filled(qkv, [200] + [1] * (TOKENS - 200)).dequantize()[0])


def test_an_ordinary_opening_sets_the_balance_whatever_the_chunks():
    _, k, v = growing(slice(None))
    whole, parts = (LayerCache("pack4", 2, WIDTH) for _ in range(2))
    whole.append(k, v)
    for chunk in zip(k.split(100, 2), v.split(100, 2), strict=True):
        parts.append(*chunk)
    assert torch.equal(whole.dequantize()[0], parts.dequantize()[0])


@pytest.mark.parametrize("sizes", [DECODING, CHUNKS], ids=["decoding", "chunks"])
@pytest.mark.parametrize(("offset", "start"), [(3e5, 0), (-5e4 - 11, 0), (3e5, 384)])
def test_an_offset_that_a_float16_mean_cannot_take_out_is_held(sizes, offset, start):
    plain = q, k, v = growing(slice(0))
    shifted = q, k + offset * (torch.arange(WIDTH) == 7) * (torch.arange(TOKENS) >= start)[:, None], v
    assert error(filled(shifted, sizes), shifted) < 1.2 * error(filled(plain, sizes), plain)


@pytest.mark.parametrize("offset", [0, 3e5])
def test_a_layer_that_has_adapted_is_saved_whole(offset):
    q, k, v = growing(slice(300, None))
    cache = filled((q, k + offset, v), CHUNKS, calibration=FROZEN)
    cache.drop_last(100)
    config, cpu = cache.config, torch.device("cpu")
    model = ModelCache({0: Paging.of(config.format)})
    restore(model, config, snapshot(cache._model, 0), backend_on(config, cpu), cpu)
    for each in (model, cache._model):
        each.begin([200], 200)
        each.append(0, k[:, :, -200:] + offset, v[:, :, -200:])
        each.commit()
    assert torch.equal(model.read(0, "keys", torch.float32), cache.dequantize()[0])
    assert (cache.dequantize()[0][:, 0, :668] - offset - k[:, 0, :668]).std() < 0.2
