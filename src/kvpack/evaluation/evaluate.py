"""Compares cache formats with the exact model, through decode steps."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kvpack.calibration.exact import exact_attention, relative_error
from kvpack.evaluation.baselines import Baseline
from kvpack.evaluation.replay import Candidate, Replay, unquantized
from kvpack.evaluation.results import Result, Tally
from kvpack.integrations.transformers import PackedCache
from kvpack.integrations.transformers.recipe import Recipe
from kvpack.methods.pages import EXACT_ROWS, PAGE_TOKENS
from kvpack.mixes.reader import Attention, Rows, attend_as_decoding
from kvpack.mixes.tasks import Trial, separate_trials

__all__ = ["Candidate", "Result", "compare", "evaluate"]

WARM_STEPS, TIMED_STEPS = 2, 8
#: A layer's error is judged on every fourth query.
ERROR_STRIDE = 4

Advance = Callable[[int], None]


def evaluate(
    model: Any,
    passages: Sequence[Sequence[int]],
    steps: int,
    candidates: Sequence[Candidate | Baseline],
    advance: Advance = lambda _: None,
) -> tuple[Result, list[Result]]:
    """`compare` on the tasks that need no tokenizer. The last `steps` tokens of each passage are its prose."""
    trials = [trial for seed, passage in enumerate(passages) for trial in separate_trials(passage, steps, None, seed)]
    return compare(model, trials, candidates, advance)


@torch.no_grad()
def compare(
    model: Any, trials: Sequence[Trial], candidates: Sequence[Candidate | Baseline], advance: Advance = lambda _: None
) -> tuple[Result, list[Result]]:
    """The exact model's figures, and each candidate's. `advance` is called once for each trial and each of these."""
    exact, tallies = Tally(), [Tally() for _ in candidates]
    with unquantized(model) as plan:
        recipes = [each.recipe(model) if isinstance(each, Candidate) else None for each in candidates]
        for trial in trials:
            replay = Replay(model, trial.prompt)
            references = [replay.logits(replay.fork(), tail.tokens)[tail.scored].cpu() for tail in trial.tails]
            for tail, reference in zip(trial.tails, references, strict=True):
                exact.add(tail, reference, reference)
            _time(exact, replay, replay.fork(), trial)
            advance(1)
            for candidate, recipe, tally in zip(candidates, recipes, tallies, strict=True):
                if isinstance(candidate, Baseline):
                    _simulate(tally, replay, candidate, trial, references)
                else:
                    assert recipe is not None
                    _run(tally, replay, recipe, candidate.sees_queries, trial, references)
                advance(1)
    exact.backend, exact.bits = "torch", (8.0 * model.dtype.itemsize,) * 2
    names = [each.name if isinstance(each, Baseline) else each.spec.name for each in candidates]
    return replace(exact.result(plan.kv_cache_dtype), worst_tokens=[]), list(map(Tally.result, tallies, names))


def _run(
    tally: Tally, replay: Replay, recipe: Recipe, sees_queries: bool, trial: Trial, references: Sequence[Tensor]
) -> None:
    start = replay.fork(recipe, sees_queries)
    for tail, reference in zip(trial.tails, references, strict=True):
        watch = partial(_note_error, tally, replay) if replay.in_one_pass and tail is trial.tails[0] else None
        tally.add(tail, reference, replay.logits(copy.deepcopy(start), tail.tokens, watch)[tail.scored].cpu())
    _time(tally, replay, copy.deepcopy(start), trial)
    if not any(tally.bits):
        tally.backend, tally.bits = _footprint(replay, start, trial.tails[0].tokens)


def _simulate(tally: Tally, replay: Replay, baseline: Baseline, trial: Trial, references: Sequence[Tensor]) -> None:
    def attend(call: Attention) -> Tensor:
        rows = replay.rows[call.layer].followed_by(call)
        out = attend_as_decoding(
            call.q, Rows(*map(baseline, rows)), rows if baseline.exact_rows else None, call.options
        )
        tally.layer_errors[call.layer].append(relative_error(out, call.out))
        return out

    recipe = None if replay.in_one_pass else Candidate(baseline.spec).recipe(replay.model)
    for tail, reference in zip(trial.tails, references, strict=True):
        logits = replay.logits(replay.fork(recipe), tail.tokens, None if recipe else attend)
        tally.add(tail, reference, logits[tail.scored].cpu())
    if not any(tally.bits):
        exact_share = min(EXACT_ROWS / (len(trial.prompt) + len(trial.tails[0].tokens)), 1) * baseline.exact_rows
        tally.bits = baseline.bits + exact_share * 8 * replay.model.dtype.itemsize, baseline.bits


def _note_error(tally: Tally, replay: Replay, call: Attention) -> None:
    """How far a layer's output is from exact attention on the same inputs."""
    exact = exact_attention(call.q, *replay.rows[call.layer].followed_by(call), call.options, ERROR_STRIDE)
    tally.layer_errors[call.layer].append(relative_error(call.out[:, :, ::ERROR_STRIDE], exact))


def _footprint(replay: Replay, cache: PackedCache, tokens: Sequence[int]) -> tuple[str, tuple[float, float]]:
    """The backends, and the bits per value in all and in pages, once `cache` alone holds these tokens too."""
    replay.logits(cache, tokens)
    stores = [layer.store for layer in cache.packed_layers if layer.store is not None]
    held_values = token_values = page_bytes = 0
    for store in stores:
        config = store.config
        values = config.kv_heads * (config.key_dim + config.value_dim)
        held_values += values * (store.lengths[0] - store.starts[0])
        token_values += values
        page_bytes += config.format.block_bytes(config.kv_heads, config.key_dim, config.value_dim)
    bits = 8 * cache.batch.model.nbytes() / held_values, 8 * page_bytes / (PAGE_TOKENS * token_values)
    return "+".join(sorted({store.backend for store in stores})), bits


def _time(tally: Tally, replay: Replay, cache: PackedCache, trial: Trial) -> None:
    if (tail := trial.tails[0]).task == "prose":
        tally.seconds.append(replay.step_seconds(cache, tail.tokens[: WARM_STEPS + TIMED_STEPS])[-TIMED_STEPS:])
