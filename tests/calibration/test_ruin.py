import re

import pytest
import torch
from support.measuring import SMOL, plant_outlier_channels, small_model, warnings_in
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvpack
from kvpack.backends.call import AttentionOptions
from kvpack.cache.config import LayerCalibration
from kvpack.calibration import RuinCheck
from kvpack.measuring.passages import Text

OUTLIERS = torch.ones(64).index_fill(0, torch.tensor([5, 20, 37, 52]), 64)
FLAWS = {
    None: lambda q, k, v: (q, k, v),
    "large offsets": lambda q, k, v: (q, k + 200 * (OUTLIERS > 1), v),
    "outlier channels": lambda q, k, v: (q / OUTLIERS, k * OUTLIERS, v),
    "saturation": lambda q, k, v: (q / 4096, k * 4096, v),
}


def chunk(tokens, flaw=None, batch=1):
    generator = torch.Generator().manual_seed(tokens)
    return FLAWS[flaw](*(torch.randn(batch, heads, tokens, 64, generator=generator) for heads in (4, 2, 2)))


def show(check, name, chunks, padding=None, **settings):
    for layer, (q, k, v) in enumerate(chunks):
        cache = kvpack.LayerCache(name, 2, 64, layer=layer, **settings)
        cache.step(q, k, v, padding=padding)
        check.observe(cache, q, k, v, AttentionOptions(), padding)
    return cache


@pytest.mark.parametrize("tokens", [12, 300])
@pytest.mark.parametrize(
    ("name", "flaw"), [("fp8", "large offsets"), ("fp8", "saturation"), ("nvfp4", "outlier channels")]
)
def test_one_warning_names_the_layers_the_cause_and_a_format_that_holds_them(caplog, name, flaw, tokens):
    check = RuinCheck(range(4))
    for length in (tokens, 600):
        show(check, name, [chunk(length, flaw if layer != 2 else None) for layer in range(4)])
    [warning] = warnings_in(caplog)
    assert "in layers 0-1, 3:" in warning and flaw in warning

    q, k, v = chunk(600, flaw)
    advised = kvpack.LayerCache(re.search(r"--kv-cache-dtype (\w+)", warning)[1], 2, 64)
    advised.step(q, k, v)
    exact = torch.nn.functional.scaled_dot_product_attention(q[:, :, -1:], k, v, enable_gqa=True)
    assert (advised.attend(q[:, :, -1:]) - exact).norm() < 0.25 * exact.norm()


def test_the_advice_is_tried_first(caplog):
    q, k, v = chunk(300)
    show(RuinCheck([0]), "pack2", [(q * 16, k, v)])  # scores so sharp that four bits are not enough
    assert "--kv-cache-dtype pack8" in warnings_in(caplog)[0]


def test_a_scale_that_is_far_too_large_is_named(caplog):
    show(RuinCheck([0]), "fp8", [chunk(64)], calibration=LayerCalibration(key_scale=1e5))
    assert "static scale" in warnings_in(caplog)[0]


@pytest.mark.parametrize("name", [method.name for method in kvpack.methods.available_methods() if method.kernel_format])
def test_sound_rows_raise_no_alarm(caplog, name):
    show(RuinCheck([0]), name, [chunk(300)])
    assert not [warning for warning in warnings_in(caplog) if "torch backend" not in warning]


@pytest.mark.parametrize("flaw", FLAWS)
def test_pack4_holds_every_flaw(caplog, flaw):
    show(RuinCheck([0]), "pack4", [chunk(300, flaw)])
    assert not warnings_in(caplog)


def test_warm_ups_do_not_use_the_check_up(caplog):
    check, (q, k, v) = RuinCheck([0]), chunk(512)
    for warm_up in (chunk(1), chunk(4), chunk(16), (q, k, v[:, :, :1].expand_as(v))):
        show(check, "fp8", [warm_up])
    assert not warnings_in(caplog)
    show(check, "fp8", [chunk(64, "large offsets")])
    assert len(warnings_in(caplog)) == 1


def test_a_long_sound_prompt_ends_the_checking(monkeypatch):
    check = RuinCheck([0])
    show(check, "fp8", [chunk(300)])
    monkeypatch.setattr(kvpack.LayerCache, "attend", lambda *_: pytest.fail("checked again"))
    show(check, "fp8", [chunk(1000)])


@pytest.mark.parametrize(("flaw", "warnings"), [(None, 0), ("large offsets", 1)])
def test_padding_is_left_out(caplog, flaw, warnings):
    q, k, v = chunk(64, flaw, batch=2)
    k[:, :, :10] = 1e4
    show(RuinCheck([0]), "fp8", [(q, k, v)], padding=[60, 10])
    assert len(warnings_in(caplog)) == warnings


def test_the_cache_is_left_as_it_was():
    rows = chunk(300)
    checked, unchecked = show(RuinCheck([0]), "pack3", [rows]), kvpack.LayerCache("pack3", 2, 64)
    unchecked.step(*rows)
    assert torch.equal(checked.step(*chunk(200)), unchecked.step(*chunk(200)))


def test_generate_warns_once(caplog):
    model = plant_outlier_channels(small_model(), 256, layers=[1])
    kvpack.enable(model, "nvfp4")
    for tokens in (1, 100, 300):
        model.generate(torch.randint(256, (1, tokens)), max_new_tokens=2)
    [warning] = warnings_in(caplog)
    assert "nvfp4 cannot hold" in warning and "in layer 1:" in warning


@pytest.mark.real_model
@pytest.mark.parametrize("name", [SMOL, "openai-community/gpt2"])
@torch.no_grad()
def test_real_models_raise_no_false_alarm(caplog, name):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(name)(Text.held_out().sections[1][:2000], return_tensors="pt").input_ids
    for kv_cache_dtype in ("fp8", "int8", "nvfp4", "pack4", "pack2"):
        kvpack.enable(model, kv_cache_dtype)
        for tokens in (16, 260):
            model.generate(ids[:, :tokens], max_new_tokens=1)
    assert not warnings_in(caplog)
    if name == SMOL:
        kvpack.enable(plant_outlier_channels(model), "nvfp4")
        model(ids[:, :64], logits_to_keep=1)
        [warning] = warnings_in(caplog)
        assert "outlier channels" in warning and "--kv-cache-dtype pack4" in warning
