import base64
import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.measuring import HEAD_DIM, KV_HEADS, LAYERS, small_config, warnings_in
from support.shared import shared_path

import kvpack
from kvpack.cache.config import LayerCalibration
from kvpack.calibration import load_calibration
from kvpack.calibration.file import write_calibration


def plan_for(kv_cache_dtype="fp8", **overrides):
    return kvpack.plan(small_config(**overrides), "cpu", kv_cache_dtype)


def sglang_file(*ranks, model_type="llama", dtype="float8_e4m3fn"):
    factors = {str(rank): {str(i): scale for i, scale in enumerate(scales)} for rank, scales in enumerate(ranks)}
    return {"model_type": model_type, "kv_cache": {"dtype": dtype, "scaling_factor": factors}}


def key_scales(tmp_path, document, encoding="utf-8"):
    (tmp_path / "scales.json").write_text(json.dumps(document), encoding)
    layers = load_calibration(plan_for(), quantization_param_path=tmp_path / "scales.json")
    assert all(torch.equal(layer.key_scale, layer.value_scale) for layer in layers)
    return [layer.key_scale.tolist() for layer in layers]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_sglangs_file(tmp_path, encoding):
    assert key_scales(tmp_path, sglang_file([0.5, "0.25", 2]), encoding) == [[0.5], [0.25], [2]]


def test_ranks_hold_consecutive_heads(tmp_path):
    assert key_scales(tmp_path, sglang_file([1, 2, 3], [1, 4, 5])) == [[1], [2, 4], [3, 5]]
    assert key_scales(tmp_path, sglang_file(*([rank] * 3 for rank in (1, 2, 4, 3))))[0] == [2, 4]


def test_a_file_from_sglangs_own_tests():
    folder = shared_path("checkpoints/llama-3.1-8b-scales-file")
    layers = load_calibration(
        kvpack.plan(folder, "cpu", "fp8"), quantization_param_path=folder / "kv_cache_scales.json"
    )
    assert [layer.key_scale.tolist() for layer in layers] == [[1]] * 32


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        *((sglang_file([1, bad, 1]), "scale of layer 1") for bad in (0, -1, float("nan"), 1e-60, None, True, "x", [1])),
        (sglang_file([1, 1]), "another model: its rank 0 has no scale for layer 2"),
        (sglang_file([1] * 4), "another model: it names layer 3"),
        (sglang_file([1] * 3, model_type="qwen2"), "another model: its model_type is 'qwen2'"),
        (sglang_file([1] * 3, [2] * 3, [3] * 3), "3 ranks cannot share"),
        (sglang_file([1] * 3, dtype="int8"), "expected 'float8_e4m3fn'"),
        (sglang_file([1] * 3) | {"format_version": 2}, "Upgrade kvpack"),
        (sglang_file(), "by rank number"),
        ({"kv_cache": []}, "no kv_cache.scaling_factor"),
    ],
)
def test_bad_scales_files_are_refused_by_name(tmp_path, document, cause):
    with pytest.raises(ValueError, match=cause) as refused:
        key_scales(tmp_path, document)
    assert "scales.json" in str(refused.value)


def written(path):
    queries = torch.randn(KV_HEADS, 8, HEAD_DIM, generator=torch.Generator().manual_seed(0))
    layer = LayerCalibration(0.5, 0.125, queries[:, 0].abs(), queries.mT @ queries)
    write_calibration(path, plan_for(), [layer] * LAYERS, {"model.layers.0.self_attn.k_scale": torch.ones(1)})
    return layer


@pytest.mark.parametrize("name", ["calibration.json", "calibration.safetensors", "calibration"])
def test_a_calibration_file_gives_back_what_was_written(tmp_path, name):
    layer = written(tmp_path / name)
    read = load_calibration(plan_for("fp8/nvfp4"), calibration=tmp_path / name)[2]
    assert (float(read.key_scale), float(read.value_scale)) == (0.5, 0.125)
    assert torch.equal(read.balance, layer.balance) and torch.equal(read.query_moment, layer.query_moment)


def test_a_scales_file_wins_over_a_calibration_file(tmp_path):
    written(tmp_path / "calibration.json")
    (tmp_path / "scales.json").write_text(json.dumps(sglang_file([3] * 3)))
    files = {"calibration": tmp_path / "calibration.json", "quantization_param_path": tmp_path / "scales.json"}
    layer = load_calibration(plan_for("pack4/fp8"), **files)[0]
    assert float(layer.value_scale) == 3 and layer.balance is not None


@pytest.mark.parametrize("keyword", ["calibration", "quantization_param_path"])
@pytest.mark.parametrize("name", ["mine.json", "mine.safetensors"])
@pytest.mark.parametrize("other", [{"num_hidden_layers": 4}, {"head_dim": 64}, {"num_key_value_heads": 1}])
def test_another_models_file_is_refused(tmp_path, keyword, name, other):
    written(tmp_path / name)
    with pytest.raises(ValueError, match=f"{name}' was made for another model"):
        load_calibration(plan_for(**other), **{keyword: tmp_path / name})


def test_a_model_of_the_same_sizes_and_another_name_is_a_warning(tmp_path, caplog):
    written(tmp_path / "mine.json")
    plan = plan_for()
    load_calibration(
        replace(plan, checkpoint=replace(plan.checkpoint, name="other")), calibration=tmp_path / "mine.json"
    )
    assert "it was measured on" in warnings_in(caplog)[0]


@pytest.mark.parametrize("keyword", ["calibration", "quantization_param_path"])
def test_a_file_that_the_format_has_no_use_for_is_a_warning(tmp_path, caplog, keyword):
    written(tmp_path / "mine.json")
    load_calibration(plan_for("int8"), **{keyword: tmp_path / "mine.json"})
    [warning] = warnings_in(caplog)
    assert "mine.json" in warning and "used" in warning


def negated(text):
    numbers = torch.frombuffer(bytearray(base64.b64decode(text)), dtype=torch.float32)
    return base64.b64encode((-numbers).numpy().tobytes()).decode()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda d: d.update(format_version=2), "format version"),
        (lambda d: d.pop("layers"), "not written by"),
        (lambda d: d["layers"].pop(), "another model"),
        (lambda d: d["layers"][1].update(key_scale=0), "key_scale of layer 1"),
        (lambda d: d["layers"][1].update(balance="AAAA"), "statistics of layer 1"),
        (lambda d: d["layers"][1].update(balance=negated(d["layers"][1]["balance"])), "statistics of layer 1"),
        (
            lambda d: d["layers"][1].update(query_moment=negated(d["layers"][1]["query_moment"])),
            "statistics of layer 1",
        ),
    ],
)
def test_damaged_and_newer_files_are_refused(tmp_path, damage, cause):
    written(path := tmp_path / "mine.json")
    damage(document := json.loads(path.read_text()))
    path.write_text(json.dumps(document))
    with pytest.raises(ValueError, match=cause):
        load_calibration(plan_for(), calibration=path)


def test_weights_are_never_overwritten(tmp_path):
    save_file({"weight": torch.ones(2)}, path := tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="holds other tensors"):
        written(path)
    assert list(load_file(path)) == ["weight"]


def test_an_interrupted_write_leaves_the_old_file(tmp_path, monkeypatch):
    def interrupted(tensors, path, metadata):
        path.write_bytes(b"half")
        raise KeyboardInterrupt

    written(path := tmp_path / "mine.safetensors")
    before = path.read_bytes()
    monkeypatch.setattr("kvpack.calibration.file.save_file", interrupted)
    with pytest.raises(KeyboardInterrupt):
        written(path)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]
