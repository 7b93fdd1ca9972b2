"""The tasks, the estimates and the knapsack."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from support.measuring import small_config, small_model
from support.tiny_models import tiny_model

import kvpack
from kvpack.inference.measuring import reading
from kvpack.measuring.evaluation.compare import compare
from kvpack.measuring.mixes.frontier import Frontier
from kvpack.measuring.mixes.space import allocate, pack_methods, stored_sides
from kvpack.measuring.mixes.store import Measurement
from kvpack.measuring.mixes.survey import measure
from kvpack.measuring.passages import search_passages
from kvpack.measuring.reader import Candidate
from kvpack.measuring.tasks import joint_trial, separate_trials
from kvpack.measuring.tokens import Tokenizer
from kvpack.methods import CacheSpec


def encode(text):
    return list(text.encode())


@pytest.mark.parametrize(("length", "steps"), [(2048, 192), (400, 32), (64, 16), (32, 8)])
def test_each_answer_stands_in_the_prompt_at_its_depth(length, steps):
    [passage] = search_passages(Tokenizer(encode), length, 1)
    trials = [*separate_trials(passage, steps, encode, 1), joint_trial(passage, steps, encode, 2)]
    for trial in trials:
        for tail in trial.tails:
            assert len(trial.prompt) + len(tail.tokens) <= length
            for start, stop, depth in tail.answers:
                place = bytes(trial.prompt).find(bytes(tail.tokens[start - 2 : stop]), round(depth * len(trial.prompt)))
                assert 0 <= place - depth * len(trial.prompt) < 48
    expected = {"lookups", "quotes", "prose"} if length >= 400 else {"prose"}
    assert {tail.task for trial in trials for tail in trial.tails} >= expected


@pytest.mark.parametrize("seed", range(5))
def test_each_point_of_the_frontier_is_the_best_of_its_size(seed):
    random = np.random.default_rng(seed)
    sizes, harms = random.integers(1, 9, (5, 3)), random.random((5, 3))
    mixes = [(sizes[range(5), mix].sum(), harms[range(5), mix].sum()) for mix in product(range(3), repeat=5)]
    frontier = Frontier(sizes, harms)
    assert frontier.harms[-1] == pytest.approx(harms.min(1).sum())
    for point, (size, harm) in enumerate(zip(frontier.sizes, frontier.harms, strict=True)):
        choices = frontier.choices(point)
        assert (sizes[range(5), choices].sum(), harms[range(5), choices].sum()) == (size, pytest.approx(harm))
        assert harm == pytest.approx(min(other for other_size, other in mixes if other_size <= size))


def test_a_budget_is_used_up_and_never_passed():
    bits = np.array([2, 3, 4, 5, 6, 8])
    harms = np.logspace(-3, 3, 20)[:, None] * 3.7**-bits
    for budget in range(40, 155, 7):
        assert Frontier([bits] * 20, harms, budget).sizes[-1] == budget


def test_tensor_parallel_ranks_get_equal_bytes():
    plan = kvpack.plan(small_config(num_key_value_heads=4), "cpu", "mix4")
    harms = np.array([1000, 1, 1, 30])[None, :, None] * 3.7 ** -np.array([2, 3, 4, 5, 6, 8])
    found = Measurement([m.name for m in pack_methods()], dict.fromkeys(stored_sides(plan), harms), (None,) * 3, True)
    free = allocate(plan, found).default.keys.head_bits
    tied = allocate(replace(plan, tensor_parallel_size=2), found).default.keys.head_bits
    assert free[0] > free[3] > free[1] and tied[0] == tied[3] > tied[1] == tied[2]


@pytest.mark.parametrize("seed", range(5))
def test_no_task_pays_for_the_others(seed):
    """Two tasks need the same few heads, and the third all the others."""
    plan, random = kvpack.plan(small_config(num_key_value_heads=4), "cpu", "mix4"), np.random.default_rng(seed)
    widths, needs = np.array([2, 3, 4, 5, 6, 8]), np.array([[1e4, 1, 1, 1], [1e4, 1, 1, 1], [1, 1, 1, 1]])
    harms = {side: (needs * random.lognormal(size=(3, 4)))[..., None] * 3.8**-widths for side in stored_sides(plan)}
    spec = allocate(plan, Measurement([m.name for m in pack_methods()], harms, (None,) * 3, True))
    mix = 0
    for (layer, side), table in harms.items():
        method = getattr(spec.for_layer(layer), side)
        mix += table[:, range(4), np.searchsorted(widths, method.head_bits or [method.bits] * 4)].sum(1)
    assert (mix <= sum(table[:, :, 2].sum(1) for table in harms.values()) * (1 + 1e-9)).all()


@pytest.mark.parametrize("gradients", [True, False])
def test_estimates_are_near_the_kl_of_real_runs(gradients):
    """The estimates take the errors of different rows to be independent, so no token occurs twice here."""
    model = small_model(vocab_size=400)
    methods = [kvpack.get_kv_cache_quant_method(name) for name in ("pack3", "pack5", "int8")]
    trials = separate_trials(torch.randperm(400).tolist(), 96, None, 0, ["prose"])
    with reading(model) as reader:
        reader.why_no_gradients = None if gradients else "this test says so"
        found = measure(reader, kvpack.plan(model), trials, methods)
    cases = [(0, "keys", 0, "pack3/float32"), (1, "keys", 1, "pack5/float32"), (2, "values", 0, "float32/pack3")]
    cases += [(1, "values", 2, "float32/int8")] * gradients
    specs = [CacheSpec.parse(f"float32,{layer}:{name}") for layer, _, _, name in cases]
    candidates = [Candidate(CacheSpec(s.default, s.exceptions, statistics=found.statistics)) for s in specs]
    with reading(model) as reader:
        results = compare(reader, trials, candidates)[1]
    for (layer, side, method, _), result in zip(cases, results, strict=True):
        assert found.harms[layer, side][0, :, method].sum() == pytest.approx(result.kl_mean.value, rel=0.35)
    assert all(parameter.requires_grad and parameter.grad is None for parameter in model.parameters())


@torch.no_grad()
def test_estimates_for_latent_and_shared_layers_are_near_real_runs():
    for model_type, gradients in product(("deepseek_v3", "gemma3n_text"), (True, False)):
        model, pack2 = tiny_model(model_type, vocab_size=400), kvpack.get_kv_cache_quant_method("pack2")
        plan, trials = kvpack.plan(model), separate_trials(torch.randperm(400).tolist(), 48, None, 0, ["prose"])
        with reading(model) as reader:
            reader.why_no_gradients = None if gradients else "this test says so"
            found = measure(reader, plan, trials, [pack2])
            [result] = compare(
                reader, trials, [Candidate(replace(CacheSpec.parse("pack2"), statistics=found.statistics))]
            )[1]
        assert list(found.harms) == stored_sides(plan)
        assert sum(harms.sum() for harms in found.harms.values()) == pytest.approx(result.kl_mean.value, rel=0.5)


@torch.no_grad()
def test_a_layer_that_cuts_the_graph_is_noticed(caplog):
    model = small_model()
    layer = model.model.layers[1].self_attn.o_proj
    layer.forward = lambda x: torch.nn.functional.linear(x.detach(), layer.weight)
    trials = [joint_trial(search_passages(Tokenizer(encode), 200, 1)[0], 16, encode, 0, ["prose"])]
    with reading(model) as reader:
        found = measure(reader, kvpack.plan(model), trials, [kvpack.get_kv_cache_quant_method("pack4")])
    assert "by forward passes" in caplog.text and found.harms[1, "keys"].min() > 0
