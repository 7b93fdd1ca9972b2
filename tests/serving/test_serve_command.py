"""`kvpack serve --engine transformers` as a command."""

import socket

import pytest
from support.configs import run_command
from support.load import assert_each_keeps_to_its_context, assert_the_pool_is_whole, kvpack_serve
from support.measuring import SMOL

READY = "Uvicorn running"


@pytest.mark.slow
@pytest.mark.real_model
def test_two_hundred_requests_in_a_pool_that_is_too_small(tmp_path):
    flags = ["--kv-cache-dtype", "pack4", "--max-total-tokens", "1280"]
    with kvpack_serve(SMOL, flags, tmp_path / "log", READY) as (address, _):
        assert_each_keeps_to_its_context(address)
        assert_the_pool_is_whole(address, 1270)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--enforce-eager --api-key secret", "does not take '--enforce-eager'"),
        ("--api-key=", "--api-key is empty"),
        ("--prompt-cache-size 8", "such as 500MB"),
        (f"--port 0 --prompt-cache {__file__}", "Cannot keep prompts"),
        ("-tp 2", "--tensor-parallel-size is for vLLM"),
        ("--port 70000", "0 to 65535"),
        ("--max-model-len 1M --dry-run", "at most 1024"),
        ("--kv-cache-dtype pack7 --dry-run", "pack7"),
    ],
)
def test_a_refusal_comes_before_the_weights(folder, capsys, flags, cause):
    try:
        code, out, err = run_command(capsys, "serve", folder, "--engine", "transformers", *flags.split())
    except SystemExit as refusal:
        code, (out, err) = refusal.code, capsys.readouterr()
    assert (code, out) == (2, "") and cause in " ".join(err.split()) and "secret" not in err


def test_a_port_that_is_taken(folder, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        code, _, err = run_command(
            capsys, "serve", folder, "--engine", "transformers", "--port", str(taken.getsockname()[1])
        )
    assert code == 2 and "Cannot listen on '127.0.0.1'" in err


def test_a_dry_run_prints_each_engines_command(folder, capsys):
    for engine, start in (("transformers", "kvpack serve "), ("vllm", "vllm serve ")):
        devices = ["--devices", "cpu" if engine == "transformers" else "H100"]
        code, out, _ = run_command(capsys, "serve", folder, "--engine", engine, *devices, "--port", "9", "--dry-run")
        assert code == 0 and out.startswith(start) and out.endswith("--port 9\n")
