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
    write_checkpoint(tmp_path / "long", LLAMA | {"num_hidden_layers": 32, "max_position_embeddings": 2**17})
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
    monkeypatch.setattr(os, "execve", lambda *call: calls.append(call))
    return calls


def test_it_gives_the_reasons_and_becomes_vllm(command, started, tmp_path):
    code, out, err = command("fp8 --devices A100,T4 --port 8001 -tp 2 --api-key a_b -dpl 1 --device-id x")
    assert (code, out) == (0, "") and err.count("Ignoring the checkpoint's fp8_e4m3") == 1 and "a_b" not in err
    [(program, words, _)] = started
    assert program == str(tmp_path / "bin/vllm")
    assert " ".join(words[1:]) == (
        "serve fp8 --kv-cache-dtype float16 --attention-backend TRITON_ATTN --dtype float16 "
        "--tensor-parallel-size 2 --host 127.0.0.1 --port 8001 --api-key a_b -dpl 1 --device-id x"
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
    code, out, _ = command(f"plain --devices 4xH100 --dry-run {given}")
    assert (code, out.replace(" --host 127.0.0.1", "")) == (0, f"vllm serve plain {passed}\n")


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
    assert f"--additional-config.kvpack_calibration={tmp_path / 'heads.json'} " in report["command"]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("--devices T4 --kv-cache-dtype fp8", "would work: float16"),
        ("--devices H100 --calibration heads.json", "not bfloat16"),
        ("--devices H100 --kv-cache-dtype pack4 --calibration absent.json", "absent.json"),
        ("--nnodes 2 -tp 2", "whole cluster"),
        ("--devices H100 --max-model-len many", "'many'"),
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
    assert not started
    assert "0.1 is too old" in command("plain --devices H100")[2] and started.pop()
    (tmp_path / "scripts/vllm").unlink()
    assert "pip install 'vllm>=0.36.0,<0.37'" in command("plain --devices H100")[2]
    assert not started


def test_a_mix_is_measured_before_vllm_starts_and_on_one_machine_only(command, started, monkeypatch):
    monkeypatch.setattr(
        "kvpack.measuring.mixes.checkpoints.measure_mix", lambda plan: started.append(plan.kv_cache_dtype)
    )
    assert command("plain --devices H100 --kv-cache-dtype mix4 --dry-run")[0] == 0 and not started
    code, _, err = command("plain --devices 2xH100 --kv-cache-dtype mix4 --nnodes 2")
    assert code == 2 and "kvpack tune" in err and not started
    command("plain --devices H100 --kv-cache-dtype mix4")
    assert started[0] == "mix4" and started[1][1][3:] == ["--kv-cache-dtype", "mix4", "--host", "127.0.0.1"]


@pytest.mark.parametrize(
    ("given", "hosts", "inner"),
    [
        ("", ["127.0.0.1"], True),
        ("--host 192.0.2.1", ["192.0.2.1"], True),
        ("--config host.yaml", [], True),
        (
            "--kv-transfer-config.kv_connector OffloadingConnector --kv-transfer-config.kv_role kv_both",
            ["127.0.0.1"],
            True,
        ),
        ("--kv-transfer-config.kv_connector NixlConnector", ["127.0.0.1"], False),
        ("-n 2", ["127.0.0.1"], False),
        ("--distributed_executor_backend=ray", ["127.0.0.1"], False),
    ],
)
def test_sockets_are_on_loopback_unless_a_host_or_other_machines_are_named(
    command, started, tmp_path, monkeypatch, given, hosts, inner
):
    (tmp_path / "host.yaml").write_text("host: 192.0.2.1\n")
    for name in ("VLLM_HOST_IP", "GLOO_SOCKET_IFNAME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "mine")
    command(f"plain --devices 2xH100 {given}")
    [(_, words, variables)] = started
    assert [words[at + 1] for at, word in enumerate(words) if word == "--host"] == hosts
    assert (variables.get("VLLM_HOST_IP") == "127.0.0.1") == ("GLOO_SOCKET_IFNAME" in variables) == inner
    assert variables["NCCL_SOCKET_IFNAME"] == "mine"


def test_a_checkpoints_code_is_trusted_only_by_the_user(command, tmp_path):
    write_checkpoint(tmp_path / "own", LLAMA | {"model_type": "acme", "auto_map": {"AutoConfig": "acme.AcmeConfig"}})
    _, out, err = command("own --devices H100 --dry-run")
    assert "--trust-remote-code" not in out and "--trust-remote-code" in err
    assert command("own --devices H100 --dry-run --trust-remote-code")[1].count("--trust-remote-code") == 1


def test_a_context_that_does_not_fit_is_left_to_vllm_to_shorten(command):
    assert "--max-model-len auto" in command("long --devices 4090 --dry-run")[1]
    assert command("long --devices 4090 --dry-run --max-model-len 4K")[1].count("--max-model-len") == 1
    assert "would not start" in command("long --devices 4090 --dry-run --max-model-len 128K")[2]
    assert command("long --devices 4090 --dry-run --max-model-len 128K --cpu-offload-gb 12")[0] == 0


def test_fit_keeps_to_the_users_share_of_memory(command):
    line = "long --devices H100 --kv-cache-dtype fit --dry-run"
    whole, part = command(line)[1], command(f"{line} --gpu-memory-utilization 0.35")[1]
    assert "bfloat16" in whole and "bfloat16" not in part and part.count("--gpu-memory-utilization") == 1


def test_a_model_in_an_object_store_goes_to_vllm_unplanned(command):
    code, out, err = command("s3://bucket/model --kv-cache-dtype pack4 -tp 2 --dry-run")
    assert out == "vllm serve s3://bucket/model --kv-cache-dtype pack4 --tensor-parallel-size 2 --host 127.0.0.1\n"
    assert code == 0 and "without a plan" in err
    assert command("s3://bucket/model --kv-cache-dtype fit --dry-run")[0] == 2
