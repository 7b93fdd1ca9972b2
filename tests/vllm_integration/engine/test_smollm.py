"""Quality on a pretrained model. Run with -s to see the figures."""

import copy
from functools import partial

import pytest
import torch
from engines import SMOL, TEXT, distributions, divergences, engine
from transformers import AutoModelForCausalLM, AutoTokenizer
from vllm import SamplingParams

import kvpack
from kvpack.measuring.tasks import TASKS, joint_trial
from kvpack.measuring.tokens import Tokenizer

pytestmark = pytest.mark.real_model


def test_a_prefix_hit_continues_the_text_alike():
    prompt = "My name is Ilsabet Quorn. " + "The river ran past the mill and on to the sea. " * 12 + "My name is"
    with engine(SMOL, "pack4") as llm:
        first, again = (
            llm.generate(prompt, SamplingParams(max_tokens=6, temperature=0), use_tqdm=False)[0] for _ in range(2)
        )
    assert (first.num_cached_tokens, again.num_cached_tokens) == (0, 64)
    assert "Ilsabet Quorn" in first.outputs[0].text and again.outputs[0].text == first.outputs[0].text


@pytest.fixture(scope="module")
def passages():
    """Prompts one token longer than 16 pages, so that a hit would leave the fewest exact rows if it could."""
    tokens = torch.tensor(AutoTokenizer.from_pretrained(SMOL).encode(TEXT.read_text(encoding="utf-8")))
    return [(window[:1025], window[1025:]) for window in tokens.unfold(0, 1057, 1153).tolist()[:4]]


def serve(name, passages, repeats=1):
    with engine(SMOL, name, max_model_len=2048, kv_cache_memory_bytes=2**28) as llm:
        return [distributions(llm, passages) for _ in range(repeats)]


@pytest.mark.slow
def test_pack4_is_three_times_closer_than_fp8(passages):
    [(exact, _)], [(rows, _)] = serve("auto", passages), serve("fp8", passages)
    fp8 = divergences(exact, rows).mean()
    for (rows, hits), expected in zip(serve("pack4", passages, 2), (0, 960), strict=True):
        error = divergences(exact, rows).mean()
        print(f"with hits of {expected} tokens: pack4 {error:.6f}, fp8 {fp8:.6f}")
        assert hits == [expected] * len(passages) and error < fp8 / 3


@torch.no_grad()
def after_prompts(model, trials, new_cache):
    """A tail stays within one page, so a single pass over it reads the cache as decoding would."""
    rows = []
    for trial in trials:
        model(torch.tensor([trial.prompt]), cache=(cache := new_cache(model.config)), logits_to_keep=1)
        for tail in trial.tails:
            rows.append(model(torch.tensor([tail.tokens]), cache=copy.deepcopy(cache)).logits[0].log_softmax(-1))
    return rows


@pytest.mark.slow
def test_mix4_recalls_as_under_transformers():
    """Each prompt ends one token into a page, so its hit leaves it the fewest recent exact rows that any does."""
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    encode = Tokenizer.of_transformers(AutoTokenizer.from_pretrained(SMOL)).encode
    text = encode(TEXT.read_text(encoding="utf-8"))
    trials = [joint_trial(text[2000 * seed :][: 576 + 64 * seed], 63, encode, seed) for seed in range(2)]
    tails = [tail for trial in trials for tail in trial.tails]
    kvpack.enable(model, "mix4")
    exact, plain = (
        after_prompts(model, trials, partial(kvpack.PackedCache, kv_cache_dtype=name)) for name in ("float32", "mix4")
    )

    def mean_error(rows, task):
        errors = [divergences([one], [other[-len(one) :]]) for one, other in zip(exact, rows, strict=True)]
        return torch.cat(
            [own[tail.scored] for own, tail in zip(errors, tails, strict=True) if tail.task == task]
        ).mean()

    cases, ratios = [(trial.prompt, [*tail.tokens, 0]) for trial in trials for tail in trial.tails], {}
    with engine(SMOL, "mix4", block_size=64, max_num_seqs=len(cases), kv_cache_memory_bytes=2**28) as llm:
        for hit in (False, True):
            rows, hits = distributions(llm, cases, skip_reading_prefix_cache=not hit)
            assert set(hits) == ({448, 512} if hit else {0})
            for task in TASKS:
                served, expected = mean_error(rows, task), mean_error(plain, task)
                print(
                    f"{task}, with hits of {max(hits)} tokens: {served:.5f} in vLLM, {expected:.5f} under transformers"
                )
                ratios[task, hit] = served / expected
    assert max(ratios.values()) < 1.5
