"""Quality on a pretrained model. Run with -s to see the figures."""

import pytest
import torch
from engines import SMOL, TEXT, distributions, divergences, engine, exact_distributions
from transformers import AutoModelForCausalLM, AutoTokenizer
from vllm import SamplingParams

from kvpack.evaluation.evaluate import Candidate, compare
from kvpack.methods import CacheSpec
from kvpack.mixes.tasks import TASKS, joint_trial
from kvpack.mixes.text import encoder_of

pytestmark = pytest.mark.real_model


def test_a_prefix_hit_continues_the_text_alike():
    prompt = "My name is Ilsabet Quorn. " + "The river ran past the mill and on to the sea. " * 12 + "My name is"
    with engine(SMOL, "pack4") as llm:
        first, again = (
            llm.generate(prompt, SamplingParams(max_tokens=6, temperature=0), use_tqdm=False)[0] for _ in range(2)
        )
    assert (first.num_cached_tokens, again.num_cached_tokens) == (0, 128)
    assert "Ilsabet Quorn" in first.outputs[0].text and again.outputs[0].text == first.outputs[0].text


@pytest.fixture(scope="module")
def passages():
    """Prompts one token longer than 16 pages: after a hit, none of the tokens before it has an exact row."""
    tokens = torch.tensor(AutoTokenizer.from_pretrained(SMOL).encode(TEXT.read_text(encoding="utf-8")))
    return [(window[:1025], window[1025:]) for window in tokens.unfold(0, 1057, 1153).tolist()[:4]]


def serve(name, passages, repeats=1):
    with engine(SMOL, name, max_model_len=2048, kv_cache_memory_bytes=2**28) as llm:
        return [distributions(llm, passages) for _ in range(repeats)]


@pytest.mark.slow
def test_pack4_is_three_times_closer_than_fp8(passages):
    [(exact, _)], [(rows, _)] = serve("auto", passages), serve("fp8", passages)
    fp8 = divergences(exact, rows).mean()
    for (rows, hits), expected in zip(serve("pack4", passages, 2), (0, 1024), strict=True):
        error = divergences(exact, rows).mean()
        print(f"with hits of {expected} tokens: pack4 {error:.6f}, fp8 {fp8:.6f}")
        assert hits == [expected] * len(passages) and error < fp8 / 3


@pytest.mark.slow
def test_mix4_recalls_as_under_transformers():
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    encode = encoder_of(AutoTokenizer.from_pretrained(SMOL))
    text = encode(TEXT.read_text(encoding="utf-8"))
    trials = [joint_trial(text[2000 * seed :][: 1025 + 96], 96, encode, seed) for seed in range(2)]
    [expected] = compare(model, trials, [Candidate(CacheSpec.parse("mix4"))])[1]
    tails = [tail for trial in trials for tail in trial.tails]
    cases = [(trial.prompt, [*tail.tokens, 0]) for trial in trials for tail in trial.tails]
    exact = exact_distributions(model, cases)
    with engine(SMOL, "mix4", max_model_len=2048, max_num_seqs=len(cases), kv_cache_memory_bytes=2**28) as llm:
        runs = [distributions(llm, cases, skip_reading_prefix_cache=alone) for alone in (True, False)]
    assert [set(hits) for _, hits in runs] == [{0}, {1024}]
    ratios = {}
    for rows, hits in runs:
        errors = [divergences([one], [other])[1:] for one, other in zip(exact, rows, strict=True)]
        for task in TASKS:
            own = [error[tail.scored] for error, tail in zip(errors, tails, strict=True) if tail.task == task]
            served, plain = torch.cat(own).mean().item(), expected.tasks[task].kl_mean.value
            print(f"{task}, with hits of {hits[0]} tokens: {served:.5f} in vLLM, {plain:.5f} under transformers")
            ratios[task, hits[0]] = served / plain
    assert max(ratios.values()) < 1.5
