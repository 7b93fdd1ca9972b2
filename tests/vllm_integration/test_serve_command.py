import json
import os
import sysconfig

import pytest
from support.configs import LLAMA, modelopt, run_command, write_checkpoint

from kvpack.cli.serving import vllm as serve_vllm


@pytest.fixture
def command(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_checkpoint(tmp_path / "plain", LLAMA)
    write_checkpoint(tmp_path / "fp8", modelopt())
    return lambda line: run_command(capsys, "serve", *line.split())


@pytest.fixture
def started(tmp_path, monkeypatch):
    """The calls that would have replaced the process, with a `vllm` in tmp_path/bin as the only one."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/vllm").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path / "scripts"))
    calls = []
    monkeypatch.setattr(os, "execv", lambda *call: calls.append(call))
    return calls


def test_it_gives_the_reasons_and_becomes_vllm(command, started, tmp_path):
    code, out, err = command("fp8 --devices A100,T4 --port 8001 -tp 2 --api-key a_b -dpl 1 --device-id x")
    assert (code, out) == (0, "") and err.count("Ignoring the checkpoint's fp8_e4m3") == 1 and "a_b" not in err
    [(program, words)] = started
    assert program == str(tmp_path / "bin/vllm")
    assert " ".join(words) == (
        "vllm serve fp8 --kv-cache-dtype float16 --attention-backend TRITON_ATTN --dtype float16 "
        "--tensor-parallel-size 2 --port 8001 --api-key a_b -dpl 1 --device-id x"
    )


@pytest.mark.parametrize(
    ("given", "passed"),
    [
        ("--kv_cache_dtype=PACK4 --tensor_parallel_size 2", "--kv-cache-dtype pack4 --tensor-parallel-size 2"),
        (
            "-tp 1 --attention-backend FLASHINFER",
            "--kv-cache-dtype bfloat16 --tensor-parallel-size 1 --attention-backend FLASHINFER",
        ),
        ("--kv-cache-dtype pack4 -pp 2 -- -cc.mode=3", "--kv-cache-dtype pack4 --pipeline-parallel-size 2 -cc.mode=3"),
        ("--config flags.yaml", "--kv-cache-dtype pack3 --pipeline-parallel-size 2 --config flags.yaml"),
    ],
)
def test_vllms_spellings_reach_the_plan(command, tmp_path, given, passed):
    (tmp_path / "flags.yaml").write_text("kv-cache-dtype: pack3\npipeline_parallel_size: 2\nport: 1\n")
    assert command(f"plain --devices 4xH100 --dry-run {given}")[:2] == (0, f"vllm serve plain {passed}\n")


def test_fit_holds_what_vllms_own_flags_ask_for(command):
    lines = [
        command(f"plain --devices 4090 --kv-cache-dtype fit --dry-run --max-model-len 32k --max-num-seqs {count}")[1]
        for count in (1, 64)
    ]
    assert "--kv-cache-dtype bfloat16 " in lines[0] and "--kv-cache-dtype bfloat16 " not in lines[1]
    assert lines[1].count("--max-num-seqs") == 1 and lines[1].endswith("--max-model-len 32k --max-num-seqs 64\n")


def test_a_calibration_travels_in_vllms_config(command, tmp_path):
    (tmp_path / "heads.json").touch()
    report = json.loads(command("plain --devices cpu --kv-cache-dtype pack4 --calibration heads.json --json")[1])
    assert report["backend"] == "CUSTOM"
    assert report["command"].endswith(f"--additional-config.kvpack_calibration={tmp_path / 'heads.json'}")


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("--devices T4 --kv-cache-dtype fp8", "would work: float16"),
        ("--devices H100 --calibration heads.json", "not bfloat16"),
        ("--devices H100 --kv-cache-dtype pack4 --calibration absent.json", "absent.json"),
        ("--nnodes 2 -tp 2", "whole cluster"),
        ("--devices H100 --config list.yaml", "not a YAML mapping"),
    ],
)
def test_a_refusal_starts_nothing(command, started, tmp_path, given, cause):
    (tmp_path / "list.yaml").write_text("- port\n")
    code, out, err = command(f"plain {given}")
    assert (code, out, started) == (2, "", []) and cause in err


def test_a_missing_or_untested_vllm_is_named(command, started, tmp_path, monkeypatch):
    (tmp_path / "bin").rename(tmp_path / "scripts")
    monkeypatch.setattr(serve_vllm, "why_not_vllm", lambda: "vLLM 0.1 is too old")
    assert "0.1 is too old" in command("plain --devices H100 --kv-cache-dtype pack4")[2]
    (tmp_path / "scripts/vllm").unlink()
    assert "pip install 'vllm>=0.35.0,<0.36'" in command("plain --devices H100")[2]
    assert not started


def test_a_mix_is_measured_before_vllm_starts_and_on_one_machine_only(command, started, monkeypatch):
    monkeypatch.setattr("kvpack.mixes.checkpoints.measure_mix", lambda plan: started.append(plan.kv_cache_dtype))
    assert command("plain --devices H100 --kv-cache-dtype mix4 --dry-run")[0] == 0 and not started
    code, _, err = command("plain --devices 2xH100 --kv-cache-dtype mix4 --nnodes 2")
    assert code == 2 and "kvpack tune" in err and not started
    command("plain --devices H100 --kv-cache-dtype mix4")
    assert started[0] == "mix4" and started[1][1][3:] == ["--kv-cache-dtype", "mix4"]
