"""What `kvpack serve` and `kvpack install` do for llama.cpp before any of its code runs."""

import json
import shlex

import pytest
from support.gguf_twins import write_twin

from kvpack.cli.main import main
from kvpack.integrations.llama_cpp.installation import Installation


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(write_twin(tmp_path_factory.mktemp("a folder") / "tiny.gguf", "qwen3"))


@pytest.fixture
def installed(monkeypatch):
    monkeypatch.setattr(Installation, "find", lambda: Installation("/source", "/bin", "/backend.so", "/driver.so"))


@pytest.mark.parametrize(
    ("given", "present", "absent"),
    [
        ("--kv-cache-dtype pack4", "KVPACK_KV_CACHE_DTYPE=pack4|--device KVPACK|--host 127.0.0.1", "--ctx-size"),
        ("--kv-cache-dtype FP8/pack3,1:int8", "KVPACK_KV_CACHE_DTYPE=fp8_e4m3/pack3,1:int8", "--cache-type-k q"),
        ("--kv-cache-dtype q8_0 -fa off -ngl 0", "--cache-type-v q8_0|--flash-attn off|-ngl 0", "KVPACK"),
        ("", "--cache-type-k f16", "KVPACK"),
        (
            "--kv-cache-dtype pack4 -c 16384 -np 4 -t 3",
            "--ctx-size 16384 --parallel 4|--threads 3",
            "--kv-unified",
        ),
        ("--kv-cache-dtype pack4 --context 2k --batch 3", "--ctx-size 6144|-per-slot 2048 --parallel 3", "--batch"),
        ("--kv-cache-dtype pack4 -tb 2 -cb -ub 64 --temp 0 -to 9", "-tb 2 -cb -ub 64 --temp 0 -to 9", "--threads"),
        ("--kv-cache-dtype pack4 --api-key secret --port 81", "--port 81", "secret"),
    ],
)
def test_the_command(model, installed, given, present, absent, capsys):
    assert main(["serve", model, *given.split(), "--json"]) == 0
    words = shlex.split(json.loads(capsys.readouterr().out)["command"])
    assert words[words.index("--model") + 1] == model
    assert [part for part in present.split("|") if part not in " ".join(words)] == [] and absent not in " ".join(words)


@pytest.mark.parametrize(
    ("given", "named"),
    [
        *(
            (f"--kv-cache-dtype pack4 {flag}", flag.split()[0])
            for flag in ("-nkvo", "-ngl 3", "--device none", "-dev none")
        ),
        ("--kv-cache-dtype pack4 -fa off", "--flash-attn off"),
        ("-ctk q8_0", "--kv-cache-dtype q8_0"),
        ("--prompt-cache folder --lora adapter.gguf", "--lora"),
        ("--context 100000", "8,192"),
        ("--calibration file.json", "--calibration"),
    ],
)
def test_what_would_not_be_packed_or_served_is_refused(model, installed, given, named, capsys):
    assert main(["serve", model, *given.split()]) == 2
    assert named in capsys.readouterr().err.rpartition("error:")[2]


@pytest.mark.parametrize("command", ["serve", "eval"])
def test_the_missing_installation_is_named(model, command, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("KVPACK_CACHE_DIR", str(tmp_path))
    assert main([command, model, "--kv-cache-dtype", "pack4"]) == 2
    assert "kvpack install llama.cpp" in capsys.readouterr().err


def test_a_folder_that_is_not_llama_cpp_is_refused(tmp_path, capsys):
    assert main(["install", "llama.cpp", "--source", str(tmp_path)]) == 2
    assert "is not llama.cpp's source" in capsys.readouterr().err
