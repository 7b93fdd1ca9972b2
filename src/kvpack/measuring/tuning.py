"""Finds the smallest mix within a KL budget, or the best within a size.

Estimates only order the mixes. Every figure that decides or is reported comes from running a whole mix.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

from kvpack.cache.config import LayerCalibration
from kvpack.measuring.divergence import divergence
from kvpack.measuring.evaluation.compare import scored_logits
from kvpack.measuring.evaluation.estimates import Estimate, estimate
from kvpack.measuring.mixes.frontier import Frontier
from kvpack.measuring.mixes.space import SearchSpace, spec_with
from kvpack.measuring.mixes.store import Measurement
from kvpack.measuring.mixes.survey import measure
from kvpack.measuring.reader import Candidate, Reader
from kvpack.measuring.tasks import Trial
from kvpack.methods import CacheSpec
from kvpack.plumbing.notices import logger

CONFIRMATIONS = 4
#: A retry aims this far under the budget, so that it does not miss again by a hair.
RETRY_MARGIN = 0.93
#: Measuring the heads on a prompt takes about as long as running this many mixes on it.
MEASURING_WORK = 4

#: The mean KL of each task.
ByTask = dict[str, Estimate]


@dataclass(frozen=True)
class Mix:
    spec: CacheSpec
    bits: float
    kl: ByTask  # on the held-out text


@dataclass(frozen=True)
class Tuned:
    chosen: Mix
    search_kl: ByTask
    #: The format for all layers that is nearest in size, to compare with.
    uniform: Mix | None
    #: How many mixes were tried on the held-out text before one met the budget.
    confirmations: int


class _Judge:
    """Some trials whose prompts have been read."""

    def __init__(self, tuner: Tuner, trials: Sequence[Trial]) -> None:
        self._tuner = tuner
        self._measured: dict[tuple[str, bool], ByTask] = {}
        self._trials = []
        for trial in trials:
            exact = tuner.reader.read(trial.prompt)
            self._trials.append((trial.prompt, [(tail, scored_logits(exact, tail)) for tail in trial.tails]))
            tuner.advance(2)

    def kl(self, spec: CacheSpec) -> ByTask:
        if (key := (spec.name, spec.statistics is None)) not in self._measured:
            candidate = Candidate(spec, self._tuner.calibration)
            by_tail: dict[str, list[Tensor]] = defaultdict(list)
            for prompt, tails in self._trials:
                context = self._tuner.reader.read(prompt, candidate)
                for tail, exact in tails:
                    by_tail[tail.task].append(divergence(exact, scored_logits(context, tail)).nan_to_num(1e6, 1e6))
                self._tuner.advance(1)
            self._measured[key] = {task: estimate(kl) for task, kl in by_tail.items()}
            logger.debug("KL %s for %s", self._measured[key], spec.name)
        return self._measured[key]

    def worst(self, spec: CacheSpec) -> Estimate:
        return Estimate(*map(max, zip(*self.kl(spec).values(), strict=True)))


@dataclass
class Tuner:
    #: It should remember all the trials' prompts.
    reader: Reader
    space: SearchSpace
    calibration: Sequence[LayerCalibration]
    advance: Callable[[float], None] = lambda _: None

    @staticmethod
    def work(search_trials: int, held_out_trials: int, max_kl: float | None) -> int:
        """What `advance` is told in all, in a usual run."""
        return search_trials * (2 + MEASURING_WORK + (2 if max_kl is None else 3)) + held_out_trials * 4

    @torch.no_grad()
    def run(
        self,
        search_trials: Sequence[Trial],
        held_out_trials: Sequence[Trial],
        max_kl: float | None = None,
        bits: float | None = None,
    ) -> Tuned:
        """Give `max_kl`, which every task must meet, or `bits`. Raises ValueError if no mix meets the budget."""
        work, space = MEASURING_WORK * len(search_trials), self.space
        self._measurement: Measurement = measure(
            self.reader, space.plan, search_trials, space.candidates, self.calibration, lambda x: self.advance(x * work)
        )
        search, held_out, confirmations = _Judge(self, search_trials), _Judge(self, held_out_trials), 1
        if max_kl is not None:
            frontier = space.frontier(self._measurement)
            spec, confirmations = self._confirm(held_out, frontier, self._search(search, frontier, max_kl), max_kl)
        else:
            assert bits is not None
            best = space.chosen(space.best_within(self._measurement, space.size_of_bits(bits)))
            plain = [entry for entry in space.uniform_specs() if space.bits(entry) <= bits]
            rivals = [spec_with(space.plan, best, self._measurement), *plain[-1:]]
            spec = min(rivals, key=lambda entry: prod(kl.value for kl in search.kl(entry).values()))

        size = space.bits(spec)
        uniform = min(space.uniform_specs(), key=lambda entry: abs(space.bits(entry) - size), default=None)
        return Tuned(
            Mix(spec, size, held_out.kl(spec)),
            search.kl(spec),
            Mix(uniform, space.bits(uniform), held_out.kl(uniform)) if uniform else None,
            confirmations,
        )

    def _spec(self, frontier: Frontier, point: int) -> CacheSpec:
        return spec_with(self.space.plan, self.space.chosen(frontier.choices(point)), self._measurement)

    def _search(self, search: _Judge, frontier: Frontier, max_kl: float) -> int:
        """The smallest point found whose whole confidence interval is within the budget, or else the largest."""
        point = frontier.smallest_within(max_kl)
        high = search.worst(self._spec(frontier, point)).high  # one run gives the estimates their scale
        point = frontier.smallest_within(frontier.harms[point] * max_kl / max(high, 1e-30))
        return self._grow(search, frontier, point, max_kl, lambda kl: kl.high)[0]

    def _confirm(self, held_out: _Judge, frontier: Frontier, point: int, max_kl: float) -> tuple[CacheSpec, int]:
        point, trials = self._grow(held_out, frontier, point, max_kl, lambda kl: kl.value)
        spec = self._spec(frontier, point)
        if (kl := held_out.worst(spec).value) > max_kl:
            raise ValueError(
                f"The budget --max-kl {max_kl:g} cannot be met with {self.space.names}: the best mix, at "
                f"{self.space.bits(spec):.3g} bits per value, has a mean KL of {kl:.2g}. No plan was written. "
                "Raise the budget, or keep the cache unquantized."
            )
        return spec, trials

    def _grow(
        self, judge: _Judge, frontier: Frontier, point: int, max_kl: float, figure: Callable[[Estimate], float]
    ) -> tuple[int, int]:
        """Move to larger mixes until one meets the budget, or the largest is reached. Also returns the trials made."""
        last, trials = len(frontier) - 1, 1
        while (kl := figure(judge.worst(self._spec(frontier, point)))) > max_kl and point < last:
            better = frontier.smallest_within(frontier.harms[point] * RETRY_MARGIN**trials * max_kl / kl)
            point, trials = max(better, point + 1) if trials < CONFIRMATIONS else last, trials + 1
        return point, trials
