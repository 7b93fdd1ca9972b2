"""The commands load a model in the dtype that `kvpack plan` names, or say why not."""

import pytest

import kvpack
from kvpack.planning import loading_dtype as module
from kvpack.planning.devices import CPU, parse_devices
from kvpack.planning.loading_dtype import loading_dtype

LLAMA = {"num_hidden_layers": 4, "num_attention_heads": 4, "hidden_size": 256, "vocab_size": 1000}


@pytest.mark.parametrize("saved", [None, "float32", "float16", "bfloat16"])
@pytest.mark.parametrize("name", ["cpu", "V100", "H100", "gfx942"])
def test_it_is_the_plans_dtype(monkeypatch, name, saved):
    monkeypatch.setattr(module, "_cpu_flags", lambda: {"avx512_bf16", "avx512_fp16"})
    config = LLAMA | {"dtype": saved}
    assert loading_dtype(config, parse_devices(name)[0]) == kvpack.plan(config, name).model_dtype


@pytest.mark.parametrize(
    ("layers", "expected", "notice"), [(4, "float32", "no bfloat16 arithmetic"), (400, "bfloat16", "may not fit")]
)
def test_a_processor_without_that_arithmetic_gets_float32_if_it_fits(monkeypatch, caplog, layers, expected, notice):
    monkeypatch.setattr(module, "_cpu_flags", set)
    monkeypatch.setattr(module.psutil, "virtual_memory", lambda: type("Memory", (), {"available": 2**28}))
    with caplog.at_level("INFO", "kvpack"):
        assert loading_dtype(LLAMA | {"dtype": "bfloat16", "num_hidden_layers": layers}, CPU) == expected
    assert notice in caplog.text
