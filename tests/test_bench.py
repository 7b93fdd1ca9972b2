"""The benchmark's arithmetic and its reports. No test here depends on how long anything takes."""

import json

import numpy as np
import pytest
import torch

from kvpack.backends.cpu import read_memory
from kvpack.backends.isa import runnable_instruction_sets
from kvpack.bench import attention, machine, timing
from kvpack.cli.main import main

SMALL = ["bench", "--shape", "4/2x64", "--context", "512", "--rounds", "1", "--threads", "1"]


@pytest.fixture(autouse=True)
def small_processor_cache(monkeypatch):
    for module in (attention, machine):
        monkeypatch.setattr(module, "cold_bytes", lambda device: 2**21)


@pytest.mark.parametrize("isa", runnable_instruction_sets())
@pytest.mark.parametrize("streams", machine.STREAM_COUNTS)
def test_the_memory_test_reads_every_byte(isa, streams, monkeypatch):
    monkeypatch.setenv("KVPACK_CPU_ISA", isa)
    parts = torch.randint(256, (3, 4096), dtype=torch.uint8)
    assert read_memory(parts, streams) == np.bitwise_xor.reduce(parts.numpy().view(np.uint32), None)


def test_candidates_take_turns_and_the_first_round_is_not_counted(monkeypatch):
    order, clock = [], iter([0, 100, 0, 100, 0, 1, 0, 5, 0, 3, 0, 7])
    monkeypatch.setattr(timing, "_now", lambda device: next(clock))
    candidates = {name: lambda name=name: order.append(name) for name in "ab"}
    assert timing.median_seconds(candidates, 2, torch.device("cpu")) == {"a": 2, "b": 6}
    assert order == list("ababab")


def test_speeds_are_ratios_to_the_fastest_peer(capsys, tmp_path):
    plot = tmp_path / "speed.png"
    assert main([*SMALL, "--kv-cache-dtype", "pack4", "--kv-cache-dtype", "FP8", "--json", "--plot", str(plot)]) == 0
    (result,) = json.loads(capsys.readouterr().out)["cases"]
    fastest = min(peer["ms_per_layer"] for peer in result["peers"])
    pack4, fp8 = result["formats"]
    assert pack4["speedup"] == pytest.approx(fastest / pack4["ms_per_layer"])
    assert (fp8["name"], round(fp8["bits_per_value"], 1)) == ("fp8_e4m3", 8.0)
    assert fp8["payload_gb_per_s"] == pytest.approx(2 * 2 * 512 * 64 / fp8["ms_per_layer"] / 1e6)
    assert 0 < pack4["error"] < 0.025
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_the_table_has_a_row_for_each_cache(capsys):
    assert main(SMALL) == 0
    rows = [line.split()[0] for line in capsys.readouterr().out.splitlines()[5:]]
    assert rows == ["torch", "torch", "torch", "bfloat16", "pack8", "pack4"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--kv-cache-dtype", "pack7"], "Unknown KV cache quantization method: 'pack7'"),
        (["--shape", "4/2x72"], "not 72"),
        (["--context", "4000m"], "GiB are free"),
        (["--kv-cache-dtype", "fit"], "needs a MODEL"),
        (["--beams", "2"], "only with a MODEL"),
        (["some/model", "--batch", "2"], "only without a MODEL"),
        (["--plot", "no/such/folder/speed.png"], "does not exist"),
        (["--device", "abacus"], "'abacus'"),
        (["--dtype", "int3"], "'int3'"),
    ],
)
def test_refusals(capsys, words, message):
    assert main(["bench", *words]) == 2
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out


def test_a_model_runs_beside_the_stock_cache(capsys, tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    shape = {"hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=100, **shape)).save_pretrained(tmp_path)
    words = ["bench", str(tmp_path), "--rounds", "1", "--beams", "2", "--threads", "1"]
    assert main([*words, "--context", "5000"]) == 2
    assert "2048 positions" in capsys.readouterr().err
    assert main([*words, "--context", "1000", "--json", "--plot", str(tmp_path / "model.svg")]) == 0
    stock, pack4 = json.loads(capsys.readouterr().out)["caches"]
    assert stock["cache_bytes"] == 2 * 1009 * 2 * 2 * 128 * 4  # beams, tokens, layers, sides, channels, bytes
    assert pack4["cache_bytes"] < stock["cache_bytes"] / 4
    assert pack4["speedup"] == pytest.approx(pack4["tokens_per_second"] / stock["tokens_per_second"])
