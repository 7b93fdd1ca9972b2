"""The plan is made once: the layers of a running model store what it says."""

import pytest
from support.configs import compressed
from support.generation import generate
from support.tiny_models import tiny_model, token_ids

import kvpack
from kvpack.backends import isa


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
    assert {(layer.format.name, layer.store.backend) for layer in output.cache.layers} == {(expected, plan.backend)}
