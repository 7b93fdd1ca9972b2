"""Figures with 95% confidence intervals."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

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


def typical(kl: NDArray[np.float64]) -> Any:
    """The square of the mean root. A plain mean over a few hundred lookups is set by its three worst tokens."""
    return np.sqrt(kl).mean(-1) ** 2


def estimate(by_passage: Sequence[Any], statistic: Statistic = mean) -> Estimate:
    """A seeded bootstrap that draws passages, and then runs of tokens within each."""
    samples = np.concatenate([np.asarray(passage, np.float64) for passage in by_passage])
    lengths = np.array([len(passage) for passage in by_passage])
    offsets, block = lengths.cumsum() - lengths, max(min(BLOCK_TOKENS, lengths.min() // 8), 1)
    random, results = np.random.default_rng(0), []
    with np.errstate(all="ignore"):  # a ruined model may have no finite figure
        for _ in range(RESAMPLES):
            drawn = random.integers(len(lengths), size=len(lengths))
            runs = drawn.repeat(lengths[drawn] // block)[:, None]
            within = (random.integers(lengths[runs]) + np.arange(block)) % lengths[runs]
            results.append(statistic(samples[offsets[runs] + within].ravel()))
        value, (low, high) = float(statistic(samples)), np.quantile(results, [0.025, 0.975])
    return Estimate(value, min(float(low), value), max(float(high), value))
