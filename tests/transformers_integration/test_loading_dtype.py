"""The commands load a model in the dtype that `kvpack plan` names, or say why not."""

import pytest

import kvpack
from kvpack.planning import loading_dtype as module
from kvpack.planning.hardware.devices import CPU, parse_devices
from kvpack.planning.loading_dtype import loading_dtype

LLAMA = {"model_type": "llama", "num_hidden_layers": 4, "num_attention_heads": 4, "vocab_size": 1000}
LLAMA |= {"hidden_size": 256, "intermediate_size": 1024}


@pytest.mark.parametrize("saved", [None, "float32", "float16", "bfloat16"])
@pytest.mark.parametrize("name", ["V100", "H100", "gfx942"])
def test_it_is_the_plans_dtype(name, saved):
    config = LLAMA | {"dtype": saved}
    assert loading_dtype(config, parse_devices(name)[0]) == kvpack.plan(config, name).model_dtype


@pytest.mark.parametrize(
    ("layers", "narrow_share", "expected"),
    [(4, 0, "float32"), (50, 0, "bfloat16"), (50, 0.8, "float32"), (400, 0.8, "bfloat16"), (400, 0.99, "float32")],
)
def test_a_cpu_gets_float32_unless_16_bits_would_fit_better(monkeypatch, caplog, layers, narrow_share, expected):
    monkeypatch.setattr(module.psutil, "virtual_memory", lambda: type("Memory", (), {"available": 2**28}))
    config = LLAMA | {"dtype": "bfloat16", "num_hidden_layers": layers}
    assert loading_dtype(config, CPU, lambda: narrow_share) == expected
    assert ("may not fit" in caplog.text) == (expected == "bfloat16")
