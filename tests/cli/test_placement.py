"""Spreading a model, with stand-ins for the GPUs."""

from types import SimpleNamespace

import pytest
import torch
from support.tiny_models import tiny_config
from transformers import AutoModelForCausalLM

from kvpack.inference import placement
from kvpack.inference.loading import open_model


@pytest.fixture
def gpus(monkeypatch):
    """Three cards, of which the last is a V100."""
    machine = SimpleNamespace(free=2**30)

    def properties(gpu):
        return SimpleNamespace(name="card", major=7 if gpu.index == 2 else 8, minor=0, total_memory=2**34)

    monkeypatch.setattr(placement, "choose_device", lambda name: torch.device("cuda:0" if name == "auto" else name))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda gpu: (machine.free, 2**34))
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    return machine


@pytest.fixture
def opened(tmp_path, gpus):
    tiny_config("llama", dtype="bfloat16").save_pretrained(tmp_path)
    return lambda spread=True, **options: open_model(str(tmp_path), tokenizer=False, spread=spread, **options)


def indices(source):
    return [gpu.index for gpu in source.devices]


def test_which_gpus_take_part(opened, gpus):
    assert indices(opened()) == [0]
    assert indices(opened(spread=2)) == [0, 1]
    assert indices(opened(device="1, GPU:2")) == [1, 2]
    gpus.free = 1000
    assert (indices(opened()), indices(opened(device="cuda:1")), indices(opened(spread=False))) == ([0, 1, 2], [1], [0])


def test_the_plan_is_for_all_of_them(opened):
    source = opened(device="cuda:0,cuda:2")
    assert (source.dtype, source.plan("pack4").pipeline_parallel_size) == (torch.float16, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"spread": 4}, "needs 4 GPUs, and torch sees 3"),
        ({"spread": 2, "device": "cpu"}, "needs 2 GPUs"),
        ({"device": "cuda:0,cpu"}, "different GPUs"),
        ({"device": "0,0"}, "different GPUs"),
        ({"device": "0,1", "spread": False}, "runs on one device"),
    ],
)
def test_refusals(opened, options, message):
    with pytest.raises(ValueError, match=message):
        opened(**options)


def test_only_the_named_gpus_get_weights(opened, monkeypatch):
    model, calls = torch.nn.Identity(), []
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda name, **options: calls.append(options) or model)
    model.hf_device_map = {"layers.0": 1, "layers.1": 2}
    assert opened(device="1,2").load() is model
    assert (calls[0]["device_map"], calls[0]["max_memory"]) == ("balanced", {1: 2**30, 2: 2**30})
    model.hf_device_map["layers.2"] = "disk"
    with pytest.raises(ValueError, match="do not fit"):
        opened(device="1,2").load()
