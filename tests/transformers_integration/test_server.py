"""`kvpack serve` on transformers' own server, through the openai client."""

import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
import torch
from support.configs import run_command
from support.generation import generate, letter_tokenizer
from support.load import assert_each_keeps_to_its_context, assert_the_pool_is_whole, client_for, kvpack_serve
from support.measuring import SMOL
from support.tiny_models import tiny_model

READY = "Uvicorn running"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny_model("llama", num_hidden_layers=2).save_pretrained(folder)
    letter_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module", params=[[], pytest.param(["--compile"], marks=pytest.mark.slow)])
def server(folder, request, tmp_path_factory):
    flags = ["--kv-cache-dtype", "float32", "--max-total-tokens", "640", "--max-num-seqs", "4", *request.param]
    log = tmp_path_factory.mktemp("server") / "log"
    with kvpack_serve(folder, flags, log, READY) as (address, process):
        yield client_for(address), process, log.read_text()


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
    for engine, start in (("transformers", "kvpack serve "), ("vllm", "vllm serve ")):
        devices = ["--devices", "cpu" if engine == "transformers" else "H100"]
        code, out, _ = run_command(capsys, "serve", folder, "--engine", engine, *devices, "--port", "9", "--dry-run")
        assert code == 0 and out.startswith(start) and out.endswith("--port 9\n")
