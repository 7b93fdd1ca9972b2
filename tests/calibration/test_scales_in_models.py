"""Scales on their whole way: from files that the real producer wrote to the stored bytes."""

import json
import logging

import pytest
import torch
from support.measuring import SMOL, report, save_with_tokenizer, small_model
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import kvpack
from kvpack.cli.main import main

IDS = torch.randint(256, (1, 96), generator=torch.Generator().manual_seed(0))


def exact_cache(model, ids):
    with torch.no_grad():
        return model(ids, cache=DynamicCache(config=model.config)).cache


def rounded(rows, scale):
    return (rows / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


def produce(model, ids, strategy, folder):
    """Let compressed-tensors attach, compute and save FP8 cache scales. Returns them by layer."""
    ct = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization.utils import calculate_qparams

    seen = exact_cache(model, ids).layers
    scheme = ct.quantization.QuantizationArgs(num_bits=8, type="float", strategy=strategy)
    ct.quantization.apply_quantization_config(model, ct.QuantizationConfig(config_groups={}, kv_cache_scheme=scheme))
    axes = (0, 2, 3) if strategy == "attn_head" else (0, 1, 2, 3)
    for layer, cached in zip(model.model.layers, seen, strict=True):
        for scale, rows in ((layer.self_attn.k_scale, cached.keys), (layer.self_attn.v_scale, cached.values)):
            scale.data.copy_(calculate_qparams(rows.amin(axes), rows.amax(axes), scheme)[0].view_as(scale))
    compressor = ct.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return [(layer.self_attn.k_scale.data, layer.self_attn.v_scale.data) for layer in model.model.layers]


def check_auto_stores_the_producers_fp8(model, ids, strategy, folder, caplog):
    exact = exact_cache(model, ids).layers
    scales = produce(model, ids, strategy, folder)
    loaded = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with caplog.at_level(logging.INFO, "kvpack"):
        plan = kvpack.enable(loaded)
    assert (plan.kv_cache_dtype, plan.cache_dtype_from_checkpoint) == ("fp8_e4m3", True)
    with torch.no_grad():
        cache = loaded(ids, use_cache=True).cache
    ours = [record.getMessage() for record in caplog.records if record.name == "kvpack"]
    assert ours == [f"{len(exact)} of {len(exact)} layers got cache scales from the checkpoint."]
    # Had the model rounded too, the prompt would not have attended to itself exactly, and later layers would differ.
    for layer, rows, (key_scale, value_scale) in zip(cache.layers, exact, scales, strict=True):
        assert (layer.keys == rounded(rows.keys, key_scale)).float().mean() > 0.995
        assert (layer.values == rounded(rows.values, value_scale)).float().mean() > 0.995


@pytest.mark.parametrize("strategy", ["tensor", "attn_head"])
def test_a_compressed_tensors_checkpoint_under_auto(tmp_path, caplog, strategy):
    check_auto_stores_the_producers_fp8(small_model(), IDS, strategy, tmp_path, caplog)


@pytest.mark.real_model
def test_smollm2_from_compressed_tensors_under_auto(tmp_path, caplog):
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    text = "The ferry leaves at noon, unless the wind is in the east, when it waits for the evening tide."
    ids = AutoTokenizer.from_pretrained(SMOL)(text, return_tensors="pt").input_ids
    check_auto_stores_the_producers_fp8(model, ids, "tensor", tmp_path, caplog)


def test_another_format_gets_unrounded_rows_and_disable_brings_the_rounding_back(tmp_path):
    exact = exact_cache(model := small_model(), IDS).layers[0].keys
    key_scale = produce(model, IDS, "tensor", tmp_path)[0][0]
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    kvpack.enable(loaded, "float32")
    with torch.no_grad():
        assert torch.equal(loaded(IDS, use_cache=True).cache.layers[0].keys, exact)
    kvpack.disable(loaded)
    assert torch.equal(exact_cache(loaded, IDS).layers[0].keys, rounded(exact, key_scale))


def test_eval_compares_with_the_model_before_its_own_rounding(tmp_path, capsys):
    plain, produced = (save_with_tokenizer(small_model(), tmp_path / name) for name in ("plain", "produced"))
    produce(small_model(), IDS, "attn_head", produced)
    words = ["--kv-cache-dtype", "auto", "--no-baselines", "--passages", 1, "--steps", 32]
    before, after = (report(capsys, "eval", folder, *words) for folder in (plain, produced))
    assert after["exact"]["perplexity"] == pytest.approx(before["exact"]["perplexity"], rel=1e-6)
    (unrounded,), (fp8,) = before["results"], after["results"]
    assert (unrounded["kv_cache_dtype"], fp8["kv_cache_dtype"]) == ("float32", "fp8_e4m3")
    assert unrounded["kl_mean"] < 1e-9 and fp8["kl_mean"] > 1e-5


def scales_file(path, scale):
    factors = {"0": dict.fromkeys("012", scale)}
    path.write_text(json.dumps({"kv_cache": {"dtype": "float8_e4m3fn", "scaling_factor": factors}}))
    return path


@torch.no_grad()
def test_a_scales_file_is_used_on_write_and_on_read(tmp_path):
    model = small_model()
    for layer in model.model.layers:  # the same function, with values far past FP8's range
        layer.self_attn.v_proj.weight *= 4096
        layer.self_attn.o_proj.weight /= 4096
    exact = model(IDS).logits[0, -1]

    def error(**files):
        kvpack.enable(model, "fp8", **files)
        cache = model(IDS[:, :-1], use_cache=True).cache
        return (model(IDS[:, -1:], cache=cache).logits[0, -1] - exact).norm() / exact.norm()

    assert error(quantization_param_path=scales_file(tmp_path / "scales.json", 64)) < 0.15 < 0.5 < error()


def test_generate_takes_a_scales_file_and_refuses_a_bad_one(tmp_path, capsys):
    folder = save_with_tokenizer(small_model(), tmp_path / "model")
    words = ["generate", folder, "--kv-cache-dtype", "fp8", "--prompt", "Hello", "--max-new-tokens", "2"]
    assert main([*words, "--quantization-param-path", str(scales_file(tmp_path / "good.json", 0.5))]) == 0
    assert capsys.readouterr().err.count("3 of 3 layers got cache scales") == 1
    assert main([*words, "--quantization-param-path", str(scales_file(tmp_path / "bad.json", 0))]) == 2
    assert "bad.json' is 0" in capsys.readouterr().err
