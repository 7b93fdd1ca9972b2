"""The plan is made once: the layers of a running model store what it says."""

import json
import shlex

import pytest
from support.configs import compressed, run_command
from support.generation import generate, letter_tokenizer
from support.tiny_models import tiny_model, token_ids

import kvpack
from kvpack.backends import isa
from kvpack.planning.hardware import rig


@pytest.mark.parametrize("kernels", ["portable", "best"])
def test_a_compressed_tensors_directive_down_to_the_layers(monkeypatch, kernels):
    monkeypatch.delenv("KVPACK_CPU_ISA", raising=False)
    if kernels == "portable":
        monkeypatch.setenv("KVPACK_CPU_ISA", "portable")
    elif isa.instruction_set() == "portable":
        pytest.skip("this CPU has no vector kernels")
    model = tiny_model("llama")
    model.config.quantization_config = compressed()["quantization_config"]
    plan = kvpack.enable(model)
    output = generate(model, token_ids(1, 10), new=2)
    expected = "float32" if kernels == "portable" else "fp8_e4m3"
    assert (plan.kv_cache_dtype, plan.checkpoint_directive) == (expected, "fp8_e4m3")
    assert {(layer.store.config.format.name, layer.store.backend) for layer in output.cache.layers} == {
        (expected, plan.backend)
    }


def test_the_printed_command_runs_the_plan(tmp_path, capsys):
    tiny_model("llama").save_pretrained(tmp_path)
    letter_tokenizer().save_pretrained(tmp_path)
    flags = ("--devices", "cpu", "--kv-cache-dtype", "pack4,0:int8", "--context", 64, "--json")
    _, *words = shlex.split(json.loads(run_command(capsys, "plan", tmp_path, *flags)[1])["command"])
    code, out, _ = run_command(capsys, *words, "--max-new-tokens", 2, "--json")
    assert code == 0 and json.loads(out)["kv_cache_dtype"] == "pack4,0:int8"


def test_enable_takes_the_format_that_fits(monkeypatch):
    model = tiny_model("llama")
    assert kvpack.enable(model, "fit", context=1000).kv_cache_dtype == "float32"
    needed = kvpack.plan(model, context=10**5).comparison.row("pack8").cache_bytes + 4 * model.num_parameters()
    monkeypatch.setattr(rig, "host_memory", lambda: int(1.01 * needed / 0.9))
    assert kvpack.enable(model, "fit", context=10**5).kv_cache_dtype == "pack8"
    assert generate(model, token_ids(1, 10), new=2).cache.layers[0].store.config.format.name == "pack8"
