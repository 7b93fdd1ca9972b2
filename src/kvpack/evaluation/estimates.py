"""Figures with 95% confidence intervals."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

RESAMPLES = 1000
#: Neighbouring tokens err together, so they are drawn together.
BLOCK_TOKENS = 16

Statistic = Callable[[NDArray[np.float64]], Any]  # reduces the last axis


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def mean(samples: NDArray[np.float64]) -> Any:
    return samples.mean(-1)


def estimate(by_passage: Sequence[Any], statistic: Statistic = mean) -> Estimate:
    """A seeded bootstrap that draws passages, and then runs of tokens within each. Passages have equal lengths."""
    samples = np.stack([np.asarray(passage, np.float64) for passage in by_passage])
    passages, tokens = samples.shape
    block = max(min(BLOCK_TOKENS, tokens // 8), 1)
    random, results = np.random.default_rng(0), []
    with np.errstate(all="ignore"):  # a ruined model may have no finite figure
        for _ in range(RESAMPLES):
            rows = random.integers(passages, size=(passages, 1, 1))
            starts = random.integers(tokens, size=(passages, tokens // block, 1))
            results.append(statistic(samples[rows, (starts + np.arange(block)) % tokens].ravel()))
        value, (low, high) = float(statistic(samples.ravel())), np.quantile(results, [0.025, 0.975])
    return Estimate(value, min(float(low), value), max(float(high), value))


def divergence(exact_logits: Tensor, logits: Tensor) -> Tensor:
    """KL(exact || other) for each token, in nats. Rounding in float32 sums would drown the 8-bit formats."""
    parts = []
    for exact, other in zip(exact_logits.cpu().split(32), logits.cpu().split(32), strict=True):
        exact, other = exact.double().log_softmax(-1), other.double().log_softmax(-1)
        parts.append(torch.where(exact == -torch.inf, 0, exact.exp() * (exact - other)).sum(-1))
    return torch.cat(parts).clamp_min(0)
