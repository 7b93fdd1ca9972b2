import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from support.measuring import refusal, report, save_with_tokenizer, small_model
from support.tiny_models import tiny_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvpack
from kvpack.calibration import load_calibration
from kvpack.cli.main import main
from kvpack.measuring.passages import Text


def test_scales_are_the_peaks_over_448_in_both_engines_forms(folder, capsys, tmp_path):
    text = Text.held_out().sections[0][:400]
    (tmp_path / "text").write_text(text)
    outputs = ["--output", str(tmp_path / "s.json"), "--output", str(tmp_path / "s.safetensors")]
    assert main(["calibrate", folder, "--text", str(tmp_path / "text"), "--tensor-parallel-size", "2", *outputs]) == 0
    assert "Scales for 3 layers and head statistics for 3, from 400 tokens" in capsys.readouterr().out

    ids = AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids
    layers = AutoModelForCausalLM.from_pretrained(folder)(ids).cache.layers
    expected = {
        f"model.layers.{index}.self_attn.{side}_scale": rows.abs().max().item() / 448
        for index, layer in enumerate(layers)
        for side, rows in (("k", layer.keys), ("v", layer.values))
    }
    assert {name: x.item() for name, x in load_file(tmp_path / "s.safetensors").items()} == pytest.approx(
        expected, 1e-5
    )
    sglang = json.loads((tmp_path / "s.json").read_text())
    by_layer = {str(i): max(scale for name, scale in expected.items() if f".{i}." in name) for i in range(3)}
    assert (sglang["model_type"], sglang["kv_cache"]["dtype"]) == ("llama", "float8_e4m3fn")
    assert sglang["kv_cache"]["scaling_factor"] == dict.fromkeys("01", pytest.approx(by_layer, 1e-5))


def test_sglangs_nvfp4_scales_are_six_times_smaller(folder, capsys, tmp_path):
    words = ["calibrate", folder, "--passages", 1, "--output", tmp_path / "s", "--kv-cache-dtype", "nvfp4", "--engine"]
    vllm, sglang = (report(capsys, *words, engine)["layers"][0]["key_scale"] for engine in ("vllm", "sglang"))
    assert vllm == pytest.approx(6 * sglang)


def test_the_tensors_are_found_beside_the_weights(folder, capsys, tmp_path):
    copied = shutil.copytree(folder, tmp_path / "model")
    words = ["--passages", 1, "--scales-only", "--output", copied / "kv_scales.safetensors"]
    measured = report(capsys, "calibrate", copied, *words)
    found = load_calibration(kvpack.plan(copied, "cpu", "fp8"))
    assert [float(layer.value_scale) for layer in found] == [layer["value_scale"] for layer in measured["layers"]]
    assert measured["layers_with_statistics"] == 0


def test_statistics_stand_in_for_the_prompts_queries(capsys, tmp_path):
    model = small_model()
    with torch.no_grad():
        for layer in model.model.layers:  # queries that favour a few channels, which the keys cannot reveal
            layer.self_attn.q_proj.weight.view(4, 2, 16, -1)[:, :, 3:] /= 8
            layer.self_attn.q_proj.weight *= 3
    folder = save_with_tokenizer(model, tmp_path / "model")
    report(capsys, "calibrate", folder, "--passages", 4, "--output", tmp_path / "c.json")

    def kl(*words):
        common = [
            "--kv-cache-dtype",
            "pack3/float32",
            "--no-baselines",
            "--passages",
            2,
            "--steps",
            32,
            "--tasks",
            "prose",
        ]
        return report(capsys, "eval", folder, *common, *words)["results"][0]["kl_mean"]

    calibrated = kl("--without-queries", "--calibration", tmp_path / "c.json")
    assert calibrated < 0.5 * kl("--without-queries") and calibrated < 1.5 * kl()


def test_a_latent_gets_its_balance(capsys, tmp_path):
    model = tiny_model("deepseek_v3", vocab_size=256)
    with torch.no_grad():
        model.model.layers[0].self_attn.kv_a_layernorm.weight[3] = 50
    folder, output = save_with_tokenizer(model, tmp_path / "model"), tmp_path / "c.json"
    found = report(capsys, "calibrate", folder, "--passages", 1, "--context", 256, "--output", output)
    layers = load_calibration(kvpack.plan(folder, "cpu", "pack4"), calibration=output)
    assert found["layers_with_statistics"] == len(layers) and not layers[0].query_moment.any()
    assert layers[0].balance[0, 3] > 2 * layers[0].balance[0, 4]


def test_a_users_method(folder, capsys, tmp_path, user_method):
    words = ["--kv-cache-dtype", user_method, "--passages", 1, "--output", tmp_path / "c.json"]
    assert len(report(capsys, "calibrate", folder, *words)["layers"]) == 3


def test_refusals_come_before_the_weights(folder, capsys, tmp_path, no_weights):
    (tmp_path / "text").write_text("Hello")
    assert "other tensors" in refusal(capsys, "calibrate", folder, "--output", f"{folder}/model.safetensors")
    assert "is a GGUF" in refusal(capsys, "calibrate", "model.gguf", "--output", tmp_path / "c")
    assert "is a folder" in refusal(capsys, "calibrate", folder, "--output", tmp_path)
    assert "are needed" in refusal(capsys, "calibrate", folder, "--output", tmp_path / "c", "--text", tmp_path / "text")
