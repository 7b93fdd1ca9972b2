"""`kvpack serve MODEL.gguf` and the real llama-server, through the openai client."""

import json
import os
import random
import shlex
import signal
import subprocess
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import openai
import psutil
import pytest
from support.gguf_twins import FAMILIES, WINDOWED
from support.load import assert_each_keeps_to_its_context, client_for, kvpack_serve

from kvpack.cli.main import main
from kvpack.integrations.llama_cpp.installation import Installation

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # of the client's plain completions
OPEN = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
#: The twins' tokens are bytes, and the server reports only whole characters.
LETTERS = [[token, False] for token in range(259) if not 97 + 3 <= token <= 122 + 3]


@contextmanager
def serving(model, log, *flags, environment=()):
    with kvpack_serve(str(model), ["--threads", "1", *flags], log, "model loaded", environment) as (address, process):
        yield address, process


def post(address, path, body):
    return json.load(OPEN(f"{address}{path}", json.dumps(body).encode()))


def words(count, seed=0):
    return "".join(random.Random(seed).choices("abcdefghijklmnopqrstuvwxyz", k=count))


def ask(address, prompt, tokens=1, key="none", **extra):
    """The answer, the log-probabilities of its first token, and how many tokens of the prompt were cached."""
    with client_for(address) as client:
        options = {
            "max_tokens": tokens,
            "temperature": 0,
            "logprobs": 259,
            "extra_body": {"logit_bias": LETTERS} | extra,
        }
        reply = client.with_options(api_key=key).completions.create(model="any", prompt=prompt, **options)
    best = sorted(reply.choices[0].logprobs.content[0]["top_logprobs"], key=lambda entry: entry["id"])
    return (
        reply.choices[0].text,
        np.array([entry["logprob"] for entry in best]),
        reply.usage.prompt_tokens_details.cached_tokens,
    )


def distance(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected - expected.mean())


def visit(address, at_once):
    """Prompts at once, a shared prefix, an edit far back, a return to a parked one, and a slot through a file."""
    prompts = [words(700, seed) for seed in range(4)]
    with ThreadPoolExecutor(at_once) as pool:
        answers = list(pool.map(lambda prompt: ask(address, prompt, 12), prompts))
    later = [prompts[0] + "and", prompts[0][:300] + words(300, 9), words(600, 8), prompts[1] + "again"]
    answers += [ask(address, prompt, id_slot=1 if index == 3 else -1) for index, prompt in enumerate(later)]
    assert post(address, "/slots/1?action=save", {"filename": "kept"})["n_saved"] > 700
    post(address, "/slots/1?action=erase", {})
    post(address, "/slots/2?action=restore", {"filename": "kept"})
    return [*answers, ask(address, later[3] + "more", id_slot=2)]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_answers_as_on_its_f16_cache(twin, family, tmp_path):
    found = {}
    for name in ("f16", "pack8"):
        flags = ["--kv-cache-dtype", name, "--slot-save-path", str(tmp_path)]
        with serving(twin(family), log := tmp_path / "log", *flags) as (address, _):
            # With a sliding window, llama.cpp's own answers depend on how the prompts fall into batches.
            found[name] = visit(address, 1 if family in WINDOWED else 4)
        assert ("Layers packed" in log.read_text()) == (name == "pack8") and "NOT packed" not in log.read_text()
    distances = [distance(ours[1], own[1]) for ours, own in zip(found["pack8"], found["f16"], strict=True)]
    assert 1e-3 < max(distances) < 0.06
    assert found["pack8"][4][2] > 600 and found["pack8"][-1][2] > 600


@pytest.mark.parametrize(
    "flags",
    [
        "--spec-type ngram-simple --spec-ngram-simple-size-n 2",
        "--spec-type draft-simple --model-draft DRAFT",
        "--no-kv-unified -np 2 -c 2048",
        "--context-shift --cache-reuse 16 -np 1 -c 512",
    ],
)
def test_the_server_s_options(twin, flags, tmp_path):
    """In float16, whose answers can be held to llama.cpp's own, and then packed."""
    flags, found = flags.replace("DRAFT", str(twin("qwen3", seed=1))).split(), []
    for name in ("f16", "float16,0:float32", "pack4"):
        with serving(twin("qwen3"), tmp_path / "log", "--kv-cache-dtype", name, *flags) as (address, _):
            prompt = words(400)
            first, second = ask(address, prompt, 150), ask(address, prompt[:50] + prompt[120:] + "then", 20)
            with client_for(address) as client:
                twice = client.completions.create(model="any", prompt=prompt, max_tokens=9, n=1 + ("1" not in flags))
            assert len(first[0]) == 150 and len(second[0]) == 20 and twice.usage.completion_tokens
            found.append((first[0][:40], first[1]))
    assert found[1][0] == found[0][0] and distance(found[2][1], found[0][1]) < 0.5


def test_it_listens_on_loopback_and_keeps_its_key(twin, tmp_path):
    flags = ["--kv-cache-dtype", "pack4", "--api-key", "sesame-42", "--served-model-name", "tiny", "--context", "512"]
    with serving(twin("llama"), log := tmp_path / "log", *flags) as (address, process):
        server = psutil.Process(process.pid)
        assert {each.laddr.ip for each in server.net_connections() if each.status == "LISTEN"} == {"127.0.0.1"}
        assert "sesame" not in " ".join(server.cmdline())
        with pytest.raises(openai.AuthenticationError):
            ask(address, "abc")
        with pytest.raises(openai.BadRequestError):
            ask(address, words(600), key="sesame-42")
        with client_for(address) as client:
            assert [model.id for model in client.with_options(api_key="sesame-42").models.list()] == ["tiny"]
    assert "sesame" not in log.read_text()


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("family", ["llama", "gemma2", "lfm2"])
def test_prompts_outlive_the_server(twin, family, tmp_path):
    folder, log, prompts = tmp_path / "prompts", tmp_path / "log", [words(3000, seed) for seed in range(3)]
    flags = ["--kv-cache-dtype", "pack4", "--prompt-cache", str(folder), "--api-key", "none"]
    with serving(twin(family), log, *flags) as (address, process):
        assert [ask(address, prompt, 5)[2] < 5 for prompt in prompts] == [True] * 3
        in_memory = ask(address, prompts[2] + "more", 5)
        wait_for(lambda: len(list(folder.glob("*.prefix"))) == 3)
        with pytest.raises(openai.AuthenticationError):
            ask(address, prompts[0], key="wrong")
        with pytest.raises(urllib.error.HTTPError, match="501"):
            post(address, "/slots/0?action=save", {"filename": "x"})
        (relay,) = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGKILL)
        wait_for(lambda: not relay.is_running() or relay.status() == psutil.STATUS_ZOMBIE)
    assert folder.stat().st_mode & 0o077 == 0

    damaged = min(folder.iterdir(), key=os.path.getmtime)
    damaged.write_bytes(damaged.read_bytes()[:-9000] + bytes(range(250)) * 36)
    with serving(twin(family), log, *flags) as (address, _):
        text, logits, cached = ask(address, prompts[2] + "more", 5)
        assert text == in_memory[0] and cached > 2900
        assert np.array_equal(logits, in_memory[1]) or family in WINDOWED
        assert ask(address, prompts[1])[2] > 2900 and ask(address, prompts[0])[2] < 5
    # With a sliding window, llama.cpp goes back to a checkpoint, and the twin's is too small to hold its pages.
    with serving(twin(family), log) as (address, _):
        exact = ask(address, prompts[2] + "more")[1]
        assert distance(logits, exact) < 1.5 * distance(in_memory[1], exact)
    with serving(twin(family, seed=1), log, *flags) as (address, _):
        assert ask(address, prompts[1])[2] == 0


def test_the_relay_passes_on_streams_chats_and_errors(twin, tmp_path):
    flags = ["--kv-cache-dtype", "pack4", "--prompt-cache", str(tmp_path / "prompts"), "-c", "2048"]
    with serving(twin("llama"), log := tmp_path / "log", *flags) as (address, _), client_for(address) as client:

        def chat(seed, **options):
            messages, body = [{"role": "user", "content": words(1500, seed)}], {"logit_bias": LETTERS}
            return client.chat.completions.create(model="any", messages=messages, extra_body=body, **options)

        assert len("".join(part.choices[0].delta.content or "" for part in chat(0, max_tokens=30, stream=True))) == 30
        with chat(1, max_tokens=400, stream=True) as abandoned:
            next(abandoned)
        # The cells hold one of these at a time.
        assert [chat(seed, max_tokens=1).usage.prompt_tokens_details.cached_tokens > 1400 for seed in (2, 0, 1, 2)] == [
            *(False, True, True, True)
        ]
        for body in ([], {}, {"prompt": 5}, {"prompt": [2**30]}, {"prompt": "a" * 9000}):
            with pytest.raises(urllib.error.HTTPError):
                post(address, "/v1/completions", body)
        assert json.load(OPEN(f"{address}/health")) == {"status": "ok"}
    assert "Traceback" not in log.read_text()


@pytest.mark.parametrize("isa", ["portable", "avx2", "avx512", "neon"])
def test_the_printed_line_serves_the_other_programs(twin, isa, capsys):
    assert main(["serve", str(twin("llama")), "--kv-cache-dtype", "pack4/pack3", "--json"]) == 0
    printed, installed = json.loads(capsys.readouterr().out), Installation.find()
    assert shlex.split(printed["command"])[2] == installed.program("llama-server")
    environment = os.environ | printed["environment"] | {"KVPACK_CPU_ISA": isa}
    for program, own in (
        ("llama-bench", "-p 200 -n 4 -r 1"),
        ("llama-cli", "-p abc -n 4 --single-turn -l 3+100 -l 100+200"),
    ):
        command = [installed.program(program), "-m", twin("llama"), "-t", "1", *printed["flags"], *own.split()]
        done = subprocess.run(command, env=environment, capture_output=True, stdin=subprocess.DEVNULL, check=True)
        assert b"Layers packed: 4" in done.stderr


@pytest.mark.parametrize("value", ["mix4", "pack7", "pack4,x:int8", "pack4,3-1:int8", ""])
def test_a_program_stops_at_a_format_that_the_backend_lacks(twin, value):
    installed = Installation.find()
    environment = os.environ | {"GGML_BACKEND_PATH": installed.backend, "KVPACK_KV_CACHE_DTYPE": value}
    command = [installed.program("llama-cli"), "-m", twin("llama"), "--device", "KVPACK"]
    done = subprocess.run(command, env=environment, capture_output=True, stdin=subprocess.DEVNULL)
    assert done.returncode and b"takes formats such as pack4" in done.stderr


def test_another_ggml_is_refused_by_name(tmp_path):
    (tmp_path / "other.c").write_text('const char* ggml_commit(void) { return "0ther11"; }')
    subprocess.run(["cc", "-shared", "-fPIC", "other.c", "-o", "other.so"], cwd=tmp_path, check=True)
    installed = Installation.find()
    environment = os.environ | {"GGML_BACKEND_PATH": installed.backend, "LD_PRELOAD": str(tmp_path / "other.so")}
    done = subprocess.run([installed.program("llama-server"), "--list-devices"], env=environment, capture_output=True)
    assert b"(0ther11). Build it for this one" in done.stderr and b"KVPACK" not in done.stdout


@pytest.mark.parametrize("family", ["llama", "gpt-oss", "lfm2", "deepseek2", "gemma4"])
def test_eval_measures_a_mix_and_llama_cpp_s_own_caches(twin, family, capsys):
    words = ["eval", str(twin(family)), "--context", "512", "--passages", "1", "--steps", "64", "--json", "-t", "1"]
    assert main([*words, "--kv-cache-dtype", "mix4", "--kv-cache-dtype", "pack8", "--tasks", "prose"]) == 0
    results = {each["kv_cache_dtype"]: each for each in json.loads(capsys.readouterr().out)["results"]}
    assert [results[name]["backend"] for name in ("mix4", "q8_0", "q4_0")] == ["cpu", "llama.cpp", "llama.cpp"]
    assert 0 < results["pack8"]["kl_mean"] < results["mix4"]["kl_mean"] < results["q4_0"]["kl_mean"]

    assert main(["serve", str(twin(family)), "--kv-cache-dtype", "mix4", "--json"]) == 0
    printed = capsys.readouterr()
    assert "Measuring" not in printed.err and "pack" in json.loads(printed.out)["environment"]["KVPACK_KV_CACHE_DTYPE"]


@pytest.mark.slow
@pytest.mark.real_model
def test_200_requests_keep_to_their_own_contexts(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    from gguf_models import converted

    model = converted("HuggingFaceTB/SmolLM2-135M-Instruct", "f16")
    with serving(model, tmp_path / "log", "--kv-cache-dtype", "pack4", "--threads", "2") as (address, _):
        assert_each_keeps_to_its_context(address)
