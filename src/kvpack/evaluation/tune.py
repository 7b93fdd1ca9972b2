"""Finds the smallest mix of formats within a KL budget, or the best within a size.

Estimates only order the mixes. Every figure that decides or is reported comes from running a whole mix.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from kvpack.cache.config import LayerCalibration
from kvpack.evaluation.estimates import Estimate, divergence, estimate
from kvpack.evaluation.evaluate import Candidate
from kvpack.evaluation.frontier import Frontier
from kvpack.evaluation.replay import Replay, unquantized
from kvpack.evaluation.sensitivity import assumed_harm, measured_harm
from kvpack.evaluation.space import SearchSpace
from kvpack.methods import CacheSpec
from kvpack.notices import logger

SEARCH_TRIALS = 5
CONFIRMATIONS = 4
#: A retry aims this far under the budget, so that it does not miss again by a hair.
RETRY_MARGIN = 0.93
#: Estimating every slot on a passage takes about as long as running this many mixes on it.
ESTIMATE_WORK = 8


@dataclass(frozen=True)
class Mix:
    spec: CacheSpec
    bits: float
    kl: Estimate  # on the held-out text


@dataclass(frozen=True)
class Tuned:
    chosen: Mix
    search_kl: Estimate
    #: The format for all layers that is nearest in size, to compare with.
    uniform: Mix | None
    #: How many mixes were tried on the held-out text before one met the budget.
    confirmations: int


class _Judge:
    """Some passages whose prompts have been read."""

    def __init__(self, tuner: Tuner, passages: Sequence[Sequence[int]]) -> None:
        self._tuner = tuner
        self._measured: dict[str, Estimate] = {}
        self.passages = []
        for passage in passages:
            replay, tail = Replay(tuner.model, passage[: -tuner.steps]), passage[-tuner.steps :]
            self.passages.append((replay, tail, replay.logits(replay.fork(), tail).cpu()))
            tuner.advance(2)

    def kl(self, spec: CacheSpec) -> Estimate:
        if spec.name not in self._measured:
            candidate, by_passage = Candidate(spec, self._tuner.calibration), []
            for replay, tail, exact in self.passages:
                kl = divergence(exact, replay.logits(replay.fork(candidate.store), tail))
                by_passage.append(kl.nan_to_num(1e6, 1e6))
                self._tuner.advance(1)
            self._measured[spec.name] = estimate(by_passage)
            logger.debug("KL %.3g for %s", self._measured[spec.name].value, spec.name)
        return self._measured[spec.name]


@dataclass
class Tuner:
    model: Any
    space: SearchSpace
    calibration: Sequence[LayerCalibration]
    steps: int
    advance: Callable[[int], None] = lambda _: None

    @staticmethod
    def work(search_passages: int, held_out_passages: int, max_kl: float | None) -> int:
        """What `advance` is told in all, in a usual run."""
        return search_passages * (2 + ESTIMATE_WORK + (2 if max_kl is None else SEARCH_TRIALS)) + held_out_passages * 4

    @torch.no_grad()
    def run(
        self,
        search_passages: Sequence[Sequence[int]],
        held_out_passages: Sequence[Sequence[int]],
        max_kl: float | None = None,
        bits: float | None = None,
    ) -> Tuned:
        """Give `max_kl` or `bits`. Raises ValueError if no mix meets the budget."""
        with unquantized(self.model):
            search = _Judge(self, search_passages)
            frontier = Frontier(self.space.sizes, self._harms(search))
            held_out, confirmations = _Judge(self, held_out_passages), 1
            if max_kl is not None:
                point = self._search(search, frontier, max_kl)
                spec, confirmations = self._confirm(held_out, frontier, point, max_kl)
            else:
                assert bits is not None
                spec = self._spec(frontier, frontier.largest_within(self.space.size_of_bits(bits)))
                plain = [entry for entry in self.space.uniform_specs() if self.space.bits(entry) <= bits]
                spec = min([spec, *plain[-1:]], key=lambda entry: search.kl(entry).value)

            size = self.space.bits(spec)
            uniform = min(self.space.uniform_specs(), key=lambda s: abs(self.space.bits(s) - size), default=None)
            return Tuned(
                Mix(spec, size, held_out.kl(spec)),
                search.kl(spec),
                Mix(uniform, self.space.bits(uniform), held_out.kl(uniform)) if uniform else None,
                confirmations,
            )

    def _harms(self, search: _Judge) -> list[Any]:
        methods = self.space.methods
        why = "its layers cannot be replayed in one pass"
        if all(replay.in_one_pass and replay.rows.keys() == self.space.layers for replay, _, _ in search.passages):
            harms = {slot: np.zeros(len(choices)) for slot, choices in methods.items()}
            try:
                for replay, tail, _ in search.passages:
                    for done, (slot, found) in enumerate(measured_harm(replay, tail, methods, self.calibration)):
                        harms[slot] += np.array(found) / len(search.passages)
                        self.advance(ESTIMATE_WORK * (done + 1) // len(methods) - ESTIMATE_WORK * done // len(methods))
                return list(harms.values())
            except RuntimeError:  # some quantized weights have no backward pass
                logger.debug("The gradients failed here:", exc_info=True)
                why = "it gives no gradients"
        logger.warning("Treating this model's layers as equally sensitive, because %s.", why)
        return [[assumed_harm(method, side) for method in choices] for (_, side), choices in methods.items()]

    def _spec(self, frontier: Frontier, point: int) -> CacheSpec:
        return self.space.spec(frontier.choices(point))

    def _search(self, search: _Judge, frontier: Frontier, max_kl: float) -> int:
        """The smallest point found whose whole confidence interval is within the budget, or else the largest."""
        failed, passed = -1, len(frontier) - 1
        point = frontier.smallest_within(max_kl)
        for _ in range(SEARCH_TRIALS):
            high = search.kl(self._spec(frontier, point)).high
            failed, passed = (failed, point) if high <= max_kl else (point, passed)
            if passed - failed <= 1:
                break
            # Aim a little across the budget, so that the trials close in from both sides.
            aim = max_kl * (1.01 if high <= max_kl else 0.97)
            point = frontier.smallest_within(frontier.harms[point] * aim / max(high, 1e-30))
            point = min(max(point, failed + 1), passed - 1)
        if passed == len(frontier) - 1 and failed < passed - 1:
            return self._grow(search, frontier, point, max_kl, lambda kl: kl.high)[0]
        return passed

    def _confirm(self, held_out: _Judge, frontier: Frontier, point: int, max_kl: float) -> tuple[CacheSpec, int]:
        point, trials = self._grow(held_out, frontier, point, max_kl, lambda kl: kl.value)
        spec = self._spec(frontier, point)
        if (kl := held_out.kl(spec).value) > max_kl:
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
        while (kl := figure(judge.kl(self._spec(frontier, point)))) > max_kl and point < last:
            better = frontier.smallest_within(frontier.harms[point] * RETRY_MARGIN**trials * max_kl / kl)
            point, trials = max(better, point + 1) if trials < CONFIRMATIONS else last, trials + 1
        return point, trials
