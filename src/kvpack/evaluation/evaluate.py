"""Compares cache formats with the exact model, through decode steps."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from kvpack.cache.config import LayerCalibration
from kvpack.cache.layer import LayerCache
from kvpack.evaluation.baselines import Baseline
from kvpack.evaluation.estimates import Estimate, divergence, estimate
from kvpack.evaluation.replay import Replay, stores_of, unquantized
from kvpack.evaluation.stores import PromptCache, Rows, SimulatedCache, SteppedCache, attention_error
from kvpack.methods import CacheSpec
from kvpack.pages import PAGE_TOKENS

# Recall repeats this part of the prompt, which is clear of the sinks, and scores what follows the cue.
RECALL_START, RECALL_TOKENS, RECALL_CUE = 8, 64, 8
WARM_STEPS, TIMED_STEPS = 2, 8


@dataclass(frozen=True)
class Candidate:
    spec: CacheSpec
    calibration: Sequence[LayerCalibration] = ()  # by layer
    #: False stores the prompt as an engine does that hides its queries.
    sees_queries: bool = True

    def store(self, prompt: Rows, kind: type[PromptCache] = SteppedCache) -> LayerCache:
        known = self.calibration[prompt.layer] if self.calibration else None
        seen = prompt if self.sees_queries else replace(prompt, queries=None)
        return kind(seen, self.spec.for_layer(prompt.layer), known)


@dataclass(frozen=True)
class Result:
    kv_cache_dtype: str
    backend: str  # "simulated" for a baseline
    #: All memory that the layers hold at the end of a passage: codes, scales, exact rows, statistics, unused room.
    bits_per_value: float
    #: Codes and scales alone, which the former approaches as the context grows.
    page_bits_per_value: float
    kl_mean: Estimate
    kl_p99: Estimate
    top_token_agreement: Estimate
    perplexity: Estimate
    #: Over the exact model's, minus one. Both see the same tokens, so this is far more certain than either.
    perplexity_change: Estimate
    recall: Estimate
    tokens_per_second: Estimate | None
    #: Relative error of each layer's attention output. Empty for models that need real forward passes for each step.
    layer_errors: dict[int, float]


@dataclass
class _Samples:
    """One entry for each passage, unless the name says otherwise."""

    by_token: dict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))
    layer_errors: dict[int, list[float]] = field(default_factory=lambda: defaultdict(list))
    backend: str = "simulated"
    bits: tuple[float, float] = (0, 0)


@torch.no_grad()
def evaluate(
    model: Any,
    passages: Sequence[Sequence[int]],
    steps: int,
    candidates: Sequence[Candidate | Baseline],
    advance: Callable[[int], None] = lambda _: None,
) -> tuple[Result, list[Result]]:
    """The exact model's figures, and each candidate's. The last `steps` tokens of each passage are decode steps.

    `advance` is called once for each passage and each of these.
    """
    exact, samples = _Samples(), [_Samples() for _ in candidates]
    with unquantized(model) as plan:
        for passage in passages:
            replay, tail = Replay(model, passage[:-steps]), passage[-steps:]
            recalled = passage[:-steps][RECALL_START : RECALL_START + RECALL_TOKENS]
            reference = _measure(exact, replay, None, tail, recalled, None)
            exact.by_token["seconds"].append(_time(replay, Candidate(plan.spec), tail))
            advance(1)
            for candidate, found in zip(candidates, samples, strict=True):
                _measure(found, replay, candidate, tail, recalled, reference)
                if isinstance(candidate, Candidate):
                    found.by_token["seconds"].append(_time(replay, candidate, tail))
                advance(1)
    exact.backend, exact.bits = "torch", (8.0 * model.dtype.itemsize,) * 2
    names = [candidate.name if isinstance(candidate, Baseline) else candidate.spec.name for candidate in candidates]
    return _summarize(plan.kv_cache_dtype, exact), list(map(_summarize, names, samples))


def _measure(
    samples: _Samples,
    replay: Replay,
    candidate: Candidate | Baseline | None,
    tail: Sequence[int],
    recalled: Sequence[int],
    reference: Tensor | None,
) -> Tensor:
    def make_store(rows: Rows) -> LayerCache:
        return candidate.store(rows) if isinstance(candidate, Candidate) else SimulatedCache(rows, candidate)

    cache = replay.fork(make_store)
    repeated = replay.logits(copy.deepcopy(cache), recalled[:-1]).argmax(-1).cpu() == torch.tensor(recalled[1:])
    logits = replay.logits(cache, tail).cpu()
    reference = logits if reference is None else reference
    samples.by_token["recalled"].append(repeated[RECALL_CUE - 1 :])
    samples.by_token["kl"].append(divergence(reference, logits))
    samples.by_token["agrees"].append(logits.argmax(-1) == reference.argmax(-1))
    loss, exact_loss = (cross_entropy(x[:-1], torch.tensor(tail[1:]), reduction="none") for x in (logits, reference))
    samples.by_token["loss"].append(loss)
    samples.by_token["extra loss"].append(loss - exact_loss)

    stores = stores_of(cache)
    if replay.in_one_pass and candidate is not None:
        for index, store in stores.items():
            samples.layer_errors[index].append(attention_error(replay.rows[index], *store.latest))
    if isinstance(candidate, Baseline):
        samples.bits = candidate.bits, candidate.bits
    else:
        samples.backend = "+".join(sorted({store.backend for store in stores.values()}))
        samples.bits = _bits(list(stores.values()))
    return logits


def _bits(stores: list[LayerCache]) -> tuple[float, float]:
    held_values = token_values = page_bytes = 0
    for store in stores:
        config = store.config
        values = config.kv_heads * (config.key_dim + config.value_dim)
        held_values += values * (store.lengths[0] - store.starts[0])
        token_values += values
        page_bytes += config.kv_heads * config.format.keys.page_bytes(config.key_dim, "keys")
        page_bytes += config.kv_heads * config.format.values.page_bytes(config.value_dim, "values")
    return 8 * sum(store.nbytes for store in stores) / held_values, 8 * page_bytes / (PAGE_TOKENS * token_values)


def _time(replay: Replay, candidate: Candidate, tail: Sequence[int]) -> list[float]:
    cache = replay.fork(lambda rows: candidate.store(rows, PromptCache))
    return replay.step_seconds(cache, tail[: WARM_STEPS + TIMED_STEPS])[-TIMED_STEPS:]


def _summarize(name: str, samples: _Samples) -> Result:
    by_token = samples.by_token
    return Result(
        name,
        samples.backend,
        *samples.bits,
        kl_mean=estimate(by_token["kl"]),
        kl_p99=estimate(by_token["kl"], lambda kl: np.quantile(kl, 0.99)),
        top_token_agreement=estimate(by_token["agrees"]),
        perplexity=estimate(by_token["loss"], lambda loss: np.exp(loss.mean())),
        perplexity_change=estimate(by_token["extra loss"], lambda loss: np.expm1(loss.mean())),
        recall=estimate(by_token["recalled"]),
        tokens_per_second=estimate(by_token["seconds"], lambda s: 1 / np.median(s)) if by_token["seconds"] else None,
        layer_errors={index: float(np.mean(errors)) for index, errors in samples.layer_errors.items()},
    )
