"""The shortcuts of evaluation must give what a user's own decoding gives."""

import pytest
import torch
from support.measuring import evaluate, small_model
from support.tiny_models import tiny_model, token_ids
from transformers import DynamicCache

import kvpack
from kvpack.inference.measuring import reading
from kvpack.measuring.baselines import BASELINES, WITH_EXACT_ROWS
from kvpack.measuring.divergence import divergence
from kvpack.measuring.reader import Candidate
from kvpack.methods import CacheSpec, LayerFormat

PROMPT, STEPS = 170, 40  # a page is sealed during the steps
IDS = token_ids(1, PROMPT + STEPS)
TOKENS = IDS[0].tolist()


@torch.no_grad()
def decoded(model, cache):
    model(IDS[:, :PROMPT], cache=cache)
    return torch.cat([model(token, cache=cache).logits[0] for token in IDS[:, PROMPT:].split(1, 1)])


def check_replay_equals_decoding(model, name, in_one_pass):
    exact = decoded(model, DynamicCache(config=model.config))
    plan = kvpack.enable(model, name)
    real = decoded(model, kvpack.PackedCache(model.config, plan))
    passes = []
    with torch.no_grad(), reading(model) as reader:
        replayed_exact = reader.read(TOKENS[:PROMPT]).feed(TOKENS[PROMPT:])
        context = reader.read(TOKENS[:PROMPT], Candidate(plan.spec))
        context.feed(TOKENS[:STEPS])
        context.rewind()
        model.register_forward_hook(lambda *_: passes.append(1))
        replayed = context.feed(TOKENS[PROMPT:])
    assert len(passes) == (1 if in_one_pass else STEPS)
    torch.testing.assert_close(replayed_exact, exact, atol=1e-3, rtol=0)
    # A matrix product sums in another order for one row than for many, which flips a rounding here and there.
    assert divergence(real, replayed).mean() < 0.01 * divergence(exact, real).mean()


@pytest.mark.parametrize("name", ["fp8", "nvfp4", "pack4", "mix3", "pack3,1:int8/pack2"])
def test_one_pass_equals_decoding_through_enable(name):
    check_replay_equals_decoding(small_model(), name, in_one_pass=True)


@pytest.mark.parametrize(
    ("model_type", "in_one_pass"),
    [
        *((model_type, True) for model_type in ("gpt2", "gemma2", "gpt_oss", "llama4_text", "deepseek_v3")),
        *((model_type, False) for model_type in ("qwen3_next", "gemma3n_text", "bloom")),
    ],
)
def test_other_architectures(model_type, in_one_pass):
    check_replay_equals_decoding(tiny_model(model_type), "nvfp4", in_one_pass)


@torch.no_grad()
def test_the_figures_are_those_of_plain_decoding():
    model = small_model()
    exact = model(IDS).logits[0, PROMPT:].log_softmax(-1)
    reference, [result] = evaluate(model, [TOKENS], STEPS, ["pack2"])
    kvpack.enable(model, "pack2")
    real = decoded(model, cache := kvpack.PackedCache(model.config, "pack2")).log_softmax(-1)

    kl = (exact.exp() * (exact - real)).sum(-1)
    perplexity, exact_perplexity = (
        x[range(STEPS - 1), TOKENS[PROMPT + 1 :]].mean().neg().exp().item() for x in (real, exact)
    )
    assert result.kl_mean.value == pytest.approx(kl.mean().item(), rel=0.02)
    assert result.kl_p99.value == pytest.approx(kl.quantile(0.99).item(), rel=0.05)
    assert result.top_token_agreement.value == pytest.approx(
        (real.argmax(-1) == exact.argmax(-1)).float().mean().item()
    )
    assert reference.perplexity.value == pytest.approx(exact_perplexity, rel=1e-4)
    assert result.perplexity.value == pytest.approx(perplexity, rel=2e-3)
    assert result.perplexity_change.value == pytest.approx(perplexity / exact_perplexity - 1, abs=2e-3)
    assert result.bits_per_value == pytest.approx(8 * cache.nbytes / (len(TOKENS) * 3 * 2 * 2 * 32))


@torch.no_grad()
def test_a_baseline_equals_a_stock_cache_that_rounds():
    model, q4_0 = small_model(), BASELINES[1]
    exact, cache = model(IDS).logits[0, PROMPT:], model(IDS[:, :PROMPT]).cache
    for layer in cache.layers:
        layer.keys, layer.values = q4_0(layer.keys), q4_0(layer.values)
    cache.update = lambda k, v, index, **_: DynamicCache.update(cache, q4_0(k), q4_0(v), index)
    expected = divergence(exact, model(IDS[:, PROMPT:], cache=cache).logits[0]).mean().item()
    assert evaluate(model, [TOKENS], STEPS, [q4_0.candidate()])[1][0].kl_mean.value == pytest.approx(expected, rel=0.01)


def test_simulated_exact_rows_are_those_of_a_real_cache():
    plain, baseline = BASELINES[1], WITH_EXACT_ROWS[2]
    stored = CacheSpec(LayerFormat.parse("float32"), tuple((i, LayerFormat(baseline, baseline)) for i in range(3)))
    results = evaluate(small_model(), [TOKENS], STEPS, [baseline.candidate(), stored, plain.candidate()])[1]
    simulated, stored, without = (result.kl_mean.value for result in results)
    assert simulated == pytest.approx(stored, rel=0.01) and simulated < 0.7 * without


def test_baselines_also_run_where_attention_is_not_fused():
    q8_0, q4_0 = evaluate(tiny_model("bloom", hidden_size=128), [TOKENS[:100]], 8, [b.candidate() for b in BASELINES])[
        1
    ]
    assert 0 < q8_0.kl_mean.value < q4_0.kl_mean.value / 20
