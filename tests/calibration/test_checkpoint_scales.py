import json
import logging

import pytest
import torch
from safetensors.torch import save_file
from support.measuring import LAYERS, small_config, warnings_in

import kvpack
from kvpack.calibration import load_calibration

FP8_SCHEME = {"type": "float", "num_bits": 8, "strategy": "tensor", "symmetric": True, "dynamic": False}
DECLARED = {"quantization_config": {"quant_method": "compressed-tensors", "kv_cache_scheme": FP8_SCHEME}}


@pytest.fixture
def load(tmp_path, caplog):
    caplog.set_level(logging.INFO, "kvpack")

    def load(tensors, kv_cache_dtype="fp8", config=None):
        (tmp_path / "config.json").write_text(json.dumps(small_config().to_dict() | (config or {})))
        save_file({name: torch.as_tensor(x) for name, x in tensors.items()}, tmp_path / "model.safetensors")
        layers = load_calibration(kvpack.plan(tmp_path, "cpu", kv_cache_dtype))
        return [[torch.as_tensor(s).flatten().tolist() for s in (x.key_scale, x.value_scale)] for x in layers]

    return load


def every_layer(name="model.layers.{i}.self_attn.{s}_scale"):
    return {name.format(i=i, s=s): (i + 1) / divisor for i in range(LAYERS) for s, divisor in (("k", 4), ("v", 16))}


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.{i}.self_attn.{s}_scale",
        "model.layers.{i}.self_attn.{s}_proj.{s}_scale",
        "model.layers.{i}.self_attn.qkv_proj.{s}_scale",
        "model.layers.{i}.self_attn.qkqkv_proj.{s}_scale",
        "backbone.layers.{i}.mixer.{s}_proj.{s}_scale",
        "model.layers.{i}.self_attn.{s}_cache.scale",
        "model.layers.{i}.self_attn.attn.{s}_scale",
        "model.layers.{i}.self_attn.{s}_proj.output_scale",
        "model.language_model.layers.{i}.self_attn.{s}_scale",
        "transformer.h.{i}.attn.{s}_scale",
        "transformer.encoder.layers.{i}.self_attention.{s}_scale",
    ],
)
def test_every_producers_name(load, caplog, name):
    weights = {"model.layers.0.self_attn.k_proj.weight_scale": 9.0, "model.layers.0.self_attn.k_proj.input_scale": 9.0}
    assert load(every_layer(name) | weights) == [[[0.25], [0.0625]], [[0.5], [0.125]], [[0.75], [0.1875]]]
    assert caplog.messages == ["3 of 3 layers got cache scales from the checkpoint."]


@pytest.mark.parametrize("name", ["kv_scale", "k_scale"])
def test_one_scale_serves_keys_and_values(load, name):
    assert load({f"model.layers.{i}.self_attn.{name}": 0.5 for i in range(LAYERS)}) == [[[0.5], [0.5]]] * LAYERS


def test_scales_by_head(load):
    by_head = torch.tensor([0.5, 2.0], dtype=torch.bfloat16).view(2, 1, 1)
    assert load(every_layer() | {"model.layers.1.self_attn.k_scale": by_head})[1] == [[0.5, 2.0], [0.125]]


def test_layers_without_a_scale_are_named(load, caplog):
    scales = load({"model.layers.0.self_attn.k_scale": 0.5, "model.layers.2.self_attn.v_scale": 0.25})
    assert scales == [[[0.5], [0.5]], [[1], [1]], [[1], [0.25]]]
    [warning] = warnings_in(caplog)
    assert "1 of 3 layers" in warning and "1.0 in layers 1-2" in warning


@pytest.mark.parametrize(("config", "warnings"), [(None, 0), (DECLARED, 1)])
def test_no_scales_are_a_warning_only_if_some_were_declared(load, caplog, config, warnings):
    assert load({"lm_head.weight": 1.0}, config=config) == [[[1], [1]]] * LAYERS
    assert "0 of 3 layers" in caplog.text and len(warnings_in(caplog)) == warnings


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.7.self_attn.k_scale",
        "vision_tower.encoder.layers.0.self_attn.k_scale",
        "mtp.layers.0.self_attn.k_scale",
        "model.layers.0.cross_attn.k_scale",
        "model.layers.0.self_attn.kv_scale",
        "model.layers.0.self_attn.q_scale",
        "model.layers.0.self_attn.q.scale",
        "model.layers.0.self_attn.prob_output_scale",
        "model.layers.0.self_attn.k_zero_point",
        "model.layers.0.self_attn.k_proj.k_bias",
    ],
)
def test_a_declared_scale_that_is_not_used_is_named(load, caplog, name):
    harmless = {"model.layers.1.self_attn.v_zero_point": 0.0}
    assert load(every_layer() | harmless | {name: 9.0})[0] == [[0.25], [0.0625]]
    [warning] = warnings_in(caplog)
    assert f"'{name}' is not used" in warning


@pytest.mark.parametrize(
    ("kv_cache_dtype", "unused"), [("pack4", "pack4 has no static scale"), ("fp8,1:int8", "layer 1")]
)
def test_formats_that_take_no_scale_say_so(load, caplog, kv_cache_dtype, unused):
    assert load(every_layer(), kv_cache_dtype, DECLARED)[1] == [[1], [1]]
    [warning] = warnings_in(caplog)
    assert unused in warning and "not used" in warning


def test_an_unquantized_cache_never_looks_at_scales(load, caplog):
    load({"model.layers.0.self_attn.k_scale": -1.0}, "float32", DECLARED)
    assert not warnings_in(caplog)


@pytest.mark.parametrize("bad", [0.0, -0.5, float("nan"), float("inf"), [0.5, 0.0], [1.0, 1.0, 1.0]])
def test_bad_scales_are_refused_by_name(load, bad):
    with pytest.raises(ValueError, match=r"'model\.layers\.1\.self_attn\.v_scale' in the checkpoint"):
        load(every_layer() | {"model.layers.1.self_attn.v_scale": bad})


def test_two_scales_that_disagree_are_refused(load):
    with pytest.raises(ValueError, match="different scales"):
        load(every_layer() | {"model.layers.1.self_attn.k_proj.k_scale": 9.0})


def test_shards_are_those_that_the_index_lists(load, tmp_path, caplog):
    for file, layer in (("shard.safetensors", 1), ("stray.safetensors", 2)):
        save_file({f"model.layers.{layer}.self_attn.k_scale": torch.tensor(0.25)}, tmp_path / file)
    index = {"weight_map": {"a": "model.safetensors", "b": "shard.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert [keys for keys, _ in load({"model.layers.0.self_attn.k_scale": 0.5})] == [[0.5], [0.25], [1]]
    assert "does not list 'stray.safetensors'" in caplog.text


def test_a_broken_shard_is_refused_by_name(load, tmp_path):
    (tmp_path / "shard.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(ValueError, match=r"shard\.safetensors' as safetensors"):
        load(every_layer())
