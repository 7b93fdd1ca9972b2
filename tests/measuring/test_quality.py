"""The quality of the formats on a real model, through the kernels."""

import pytest
from support.measuring import SMOL, evaluate, plant_outlier_channels
from support.shared import shared_path

from kvpack.inference.loading import open_model
from kvpack.inference.measuring import Checkpoint
from kvpack.measuring.baselines import BASELINES
from kvpack.measuring.evaluation.compare import compare
from kvpack.measuring.mixes.survey import widths_for
from kvpack.measuring.passages import Text, cut_passages
from kvpack.measuring.reader import Candidate
from kvpack.measuring.tasks import separate_trials
from kvpack.measuring.tokens import Tokenizer
from kvpack.methods import CacheSpec

pytestmark = pytest.mark.real_model


def mean_kl(model, passages, steps, names, baselines=()):
    candidates = [*names, *(baseline.candidate() for baseline in baselines)]
    return {result.kv_cache_dtype: result.kl_mean.value for result in evaluate(model, passages, steps, candidates)[1]}


def measure(text, context, steps, most):
    source = open_model(SMOL, dtype="float32", device="cpu")
    model, tokenizer = source.load(), Tokenizer.of_transformers(source.tokenizer)
    passages = cut_passages(text, tokenizer, context=context, limit=None, most=most)
    kl = mean_kl(model, passages, steps, ["fp8", "pack8", "pack4", "pack3", "pack2"], BASELINES)
    return kl | {"pack4 with outliers": mean_kl(plant_outlier_channels(model), passages, steps, ["pack4"])["pack4"]}


def test_one_short_passage():
    """So few tokens are noisy, so pack4 gets more room here than in the published protocol."""
    kl = measure(Text.held_out(), context=512, steps=96, most=1)
    assert kl["pack4"] < kl["fp8_e4m3"] / 4
    assert kl["pack3"] < kl["fp8_e4m3"]
    assert kl["pack2"] < kl["q4_0"]
    assert kl["pack8"] < kl["q8_0"] / 4
    assert kl["pack4 with outliers"] < 1.5 * kl["pack4"]


@pytest.mark.slow
def test_the_published_protocol():
    kl = measure(Text.read(shared_path("data/wikitext-2-valid.txt")), context=2048, steps=192, most=6)
    assert kl["pack4"] < kl["fp8_e4m3"] / 9.5  # both move by a few percent with the order of float32 sums
    assert kl["pack3"] < kl["fp8_e4m3"]
    assert kl["pack2"] < kl["q4_0"]
    assert kl["pack8"] < kl["q8_0"] / 4
    assert kl["pack4 with outliers"] < 1.5 * kl["pack4"]


@pytest.mark.slow
def test_a_mix_recalls_far_better_than_fp8():
    source = Checkpoint(open_model(SMOL, dtype="float32", device="cpu"))
    text = Text.read(shared_path("data/wikitext-2-valid.txt"))
    [passage] = cut_passages(text, source.tokenizer, context=4096, limit=None, most=1)
    trials = separate_trials(passage, 192, source.tokenizer.encode, 0)
    with source.reading() as reader:
        specs = CacheSpec.parse("fp8"), widths_for(reader, source.plan("mix4"))
        fp8, mix4 = compare(reader, trials, list(map(Candidate, specs)))[1]
    for task, times in (("lookups", 30), ("quotes", 8), ("prose", 7)):
        assert mix4.tasks[task].kl_typical.value < fp8.tasks[task].kl_typical.value / times
