"""Load and quality with a real model. `make test-sglang` prints the figures."""

from functools import partial

import pytest
import torch
from support.load import assert_each_keeps_to_its_context, assert_the_pool_is_whole, kvpack_serve
from support.measuring import SMOL
from support.sglang_server import ROOT, in_main_environment, serve
from transformers import AutoTokenizer

pytestmark = [pytest.mark.real_model, pytest.mark.slow]

PASSAGES, PROMPT, NEW, TOP = 3, 448, 64, 40


elsewhere = partial(in_main_environment, "support.mix_elsewhere")


def test_kvpack_serve_with_a_plan_file_under_two_hundred_requests(tmp_path):
    elsewhere("measure", SMOL, plan := tmp_path / "plan.json")
    flags = f"--engine sglang --devices cpu --kv-cache-dtype {plan} --dtype float32 --sleep-on-idle"
    flags += " --max-total-tokens 1280 --max-running-requests 16 --grammar-backend none --watchdog-timeout 900"
    with kvpack_serve(SMOL, flags.split(), log := tmp_path / "log", "ready to roll") as (url, _):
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
    text = (ROOT / "src/kvpack/measuring/texts/held_out.txt").read_text(encoding="utf-8")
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
