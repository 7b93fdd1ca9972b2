"""Capacity and quality with a real model. `make test-sglang` prints the figures."""

import os
import re
import subprocess
from pathlib import Path

import pytest
import torch
from support.load import assert_each_keeps_to_its_context, assert_the_pool_is_whole, kvpack_serve
from support.measuring import SMOL
from support.sglang_server import loopback, serve
from transformers import AutoTokenizer

pytestmark = [pytest.mark.real_model, pytest.mark.slow]

ROOT = Path(__file__).parents[3]
BUDGET = 2**30
PASSAGES, PROMPT, NEW, TOP = 3, 448, 64, 40


def elsewhere(*words):
    script = [ROOT / ".venv/bin/python", "-m", "support.mix_elsewhere", *map(str, words)]
    subprocess.run(script, check=True, env=os.environ | {"PYTHONPATH": f"{ROOT / 'src'}{os.pathsep}{ROOT / 'tests'}"})


def with_a_fixed_budget():
    from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator

    KVCacheConfigurator._profile_available_bytes = lambda *_: BUDGET


def test_pack4_holds_more_than_3_2_times_the_tokens_under_default_flags():
    defaults = dict.fromkeys(("dtype", "max_total_tokens", "context_length", "max_running_requests"))
    tokens = {}
    for name, backend in (("auto", "torch_native"), ("pack4", None)):
        with serve(SMOL, name, prepare=with_a_fixed_budget, attention_backend=backend, **defaults) as server:
            tokens[name] = int(re.search(r"max_total_num_tokens=(\d+)", server.log)[1])
            if name == "pack4":
                assert float(re.search(r"KV size: ([\d.]+) GB", server.log)[1]) == BUDGET / 2**30
                question = {"role": "user", "content": "What is the capital of France?"}
                body = {"model": SMOL, "messages": [question], "max_tokens": 10, "temperature": 0}
                assert "Paris" in server.call("/v1/chat/completions", body).text
                print(re.search(r"kvpack: pack4 holds.*", server.log)[0])
    print(f"\nTokens in 1 GiB: {tokens}, {tokens['pack4'] / tokens['auto']:.2f}x")
    assert tokens["pack4"] > 3.2 * tokens["auto"]


def test_kvpack_serve_with_a_plan_file_under_two_hundred_requests(tmp_path):
    elsewhere("measure", SMOL, plan := tmp_path / "plan.json")
    flags = f"--engine sglang --devices cpu --kv-cache-dtype {plan} --dtype float32 --host 127.0.0.1 --sleep-on-idle"
    flags += " --max-total-tokens 1280 --max-running-requests 16 --grammar-backend none --watchdog-timeout 900"
    with kvpack_serve(SMOL, flags.split(), log := tmp_path / "log", "ready to roll", loopback(tmp_path)) as (url, _):
        assert_each_keeps_to_its_context(url)
        assert_the_pool_is_whole(url, 1280 - 140)
    assert "#cached-token: 64" in log.read_text() and "leak" not in log.read_text()


def divergence(exact, other):
    """The mean KL over the likeliest tokens and all the others as one. Both are [..., TOP] log-probabilities."""
    exact, other = (x.double().exp() for x in (exact, other))
    exact, other = (torch.cat([x, (1 - x.sum(-1, keepdim=True)).clamp_min(1e-6)], -1) for x in (exact, other))
    return (exact * (exact / other).log()).sum(-1).mean().item()


def test_mix4_is_as_close_as_under_enable_with_and_without_hits(tmp_path):
    elsewhere("measure", SMOL)
    text = (ROOT / "src/kvpack/evaluation/texts/held_out.txt").read_text(encoding="utf-8")
    ids = AutoTokenizer.from_pretrained(SMOL)(text)["input_ids"]
    prompts = [ids[index * len(ids) // PASSAGES :][: PROMPT + 1] for index in range(PASSAGES)]
    asked = {"top_logprobs_num": TOP, "sampling_params": {"max_new_tokens": NEW, "temperature": 1, "ignore_eos": True}}
    with serve(SMOL, "mix4", random_seed=0) as server:
        answers = [answer for _ in range(2) for answer in server.generate(prompts, **asked)]
    assert [answer["cached_tokens"] for answer in answers] == [0] * PASSAGES + [PROMPT - 64] * PASSAGES

    written = [[token for _, token, _ in answer["output_token_logprobs"]] for answer in answers]
    torch.save(torch.cat([torch.tensor(prompts * 2), torch.tensor(written)[:, :-1]], 1), path := tmp_path / "ids.pt")
    elsewhere("score", SMOL, path, NEW)
    top = torch.tensor([[[entry[:2] for entry in step] for step in one["output_top_logprobs"]] for one in answers])
    exact, enabled = (scores.gather(-1, top[..., 1].long()) for scores in torch.load(path))
    for label, rows in (("without hits", slice(PASSAGES)), ("with hits", slice(PASSAGES, None))):
        served, alone = divergence(exact[rows], top[rows, ..., 0]), divergence(exact[rows], enabled[rows])
        print(f"\nKL of mix4 {label}: {served:.5f} in SGLang, {alone:.5f} under enable, {served / alone:.2f}x")
        assert served < 1.5 * alone
