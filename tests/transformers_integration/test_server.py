"""`kvpack serve` on transformers' own server, through the openai client."""

import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from support.configs import run_command
from support.generation import generate, letter_tokenizer
from support.tiny_models import tiny_model

openai = pytest.importorskip("openai")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny_model("llama", num_hidden_layers=2).save_pretrained(folder)
    letter_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module", params=[[], pytest.param(["--compile"], marks=pytest.mark.slow)])
def server(folder, request, tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--kv-cache-dtype", "float32", "--port", str(port), "--max-total-tokens", "640", "--max-num-seqs", "4"]
    log = tmp_path_factory.mktemp("server") / "log"
    with open(log, "w") as file:
        command = [sys.executable, "-m", "kvpack", "serve", folder, *flags, *request.param]
        process = subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True)
    try:
        deadline = time.monotonic() + 600
        while "Uvicorn running" not in log.read_text():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused", timeout=120, max_retries=0)
        yield client, process, log.read_text()
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def test_the_server_answers_many_at_once_and_survives_what_cannot_fit(server, folder):
    client, process, log = server
    assert "vLLM is not installed, so this is transformers' server" in log and "without compiling" not in log
    assert {each.laddr.ip for each in psutil.Process(process.pid).net_connections() if each.status == "LISTEN"} == {
        "127.0.0.1"
    }

    def answer(prompt):
        return client.completions.create(model=folder, prompt=prompt, max_tokens=12, temperature=0).choices[0].text

    with pytest.raises(openai.BadRequestError) as refusal:
        answer("x" * 700)
    assert "holds at most 640" in refusal.value.response.text
    model, tokenizer = tiny_model("llama", num_hidden_layers=2), letter_tokenizer()
    prompts = ["The same opening. " * 8 + f"Question {number}: " * number for number in range(12)]
    alone = (generate(model, torch.tensor([tokenizer(prompt).input_ids]), 12).sequences[0, -12:] for prompt in prompts)
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(answer, prompts)) == [tokenizer.decode(ids, skip_special_tokens=True) for ids in alone]
    chat = client.chat.completions.create(model=folder, messages=[{"role": "user", "content": "Hi"}], max_tokens=5)
    assert chat.usage.completion_tokens == 5


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--api-key secret", "does not take '--api-key'"),
        ("-tp 2", "--tensor-parallel-size is for vLLM"),
        ("--port 70000", "0 to 65535"),
        ("--max-model-len 1M --dry-run", "at most 1024"),
        ("--kv-cache-dtype pack7 --dry-run", "pack7"),
    ],
)
def test_a_refusal_comes_before_the_weights(folder, capsys, flags, cause):
    code, out, err = run_command(capsys, "serve", folder, "--engine", "transformers", *flags.split())
    assert (code, out) == (2, "") and cause in " ".join(err.split()) and "secret" not in err


def test_a_port_that_is_taken(folder, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        code, _, err = run_command(
            capsys, "serve", folder, "--engine", "transformers", "--port", str(taken.getsockname()[1])
        )
    assert code == 2 and "Cannot listen on '127.0.0.1'" in err


def test_a_dry_run_prints_each_engines_command(folder, capsys):
    for engine, start in (("transformers", "kvpack serve "), ("sglang", "python -m sglang"), ("vllm", "vllm serve ")):
        devices = ["--devices", "cpu" if engine == "transformers" else "H100"]
        code, out, _ = run_command(capsys, "serve", folder, "--engine", engine, *devices, "--port", "9", "--dry-run")
        assert code == 0 and out.startswith(start) and out.endswith("--port 9\n")
