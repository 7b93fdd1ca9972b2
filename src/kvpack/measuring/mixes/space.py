"""The choices that a mix has, what each costs in bytes and in KL, and the best of them within a size."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import gcd
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvpack.calibration.scales import SIDES
from kvpack.measuring.mixes.frontier import Frontier
from kvpack.measuring.mixes.harms import GAIN_PER_BIT
from kvpack.measuring.mixes.store import Measurement
from kvpack.methods import CacheSpec, KVCacheQuantMethodBase, LayerFormat
from kvpack.methods.builtin import PACK_METHODS
from kvpack.methods.by_head import pack_method
from kvpack.methods.pages import PAGE_TOKENS, Side
from kvpack.methods.spec import name_layers
from kvpack.planning import Plan
from kvpack.plumbing.notices import logger

#: A head that is idle on these tasks may matter on others, so each counts as this much of a mean head more.
IDLE_SHARE = 0.02
REWEIGHTINGS = 4

LayerSide = tuple[int, Side]


class Slot(NamedTuple):
    """Some heads that take one method."""

    layer: int
    side: Side
    heads: list[int]
    #: Values for each token.
    size: int
    methods: list[KVCacheQuantMethodBase]
    #: For each method, the bytes of these heads' pages. Exact rows are left out: they do not grow with the context.
    page_bytes: list[int]


class SearchSpace:
    """Among pack widths each head chooses for itself. With any other candidate, a layer's heads choose together.

    `ties` has the layers and sides that take part, each with the sets of its heads that must be equally wide.
    """

    def __init__(
        self,
        plan: Plan,
        candidates: Sequence[KVCacheQuantMethodBase],
        ties: Mapping[LayerSide, list[list[int]]] | None = None,
    ) -> None:
        self.plan, self.candidates = plan, list(dict.fromkeys(candidates))
        self.names = ", ".join(method.name for method in self.candidates)
        self._by_head = all(type(method) in PACK_METHODS.values() for method in self.candidates)
        self._ties = ties or {(layer, side): self._untied(layer) for layer, side in stored_sides(plan)}
        self.slots = [self._slot(*side, heads) for side, sets in self._ties.items() for heads in sets]
        if not self.slots:
            raise ValueError("No layer of this model stores keys and values that kvpack can pack: nothing to tune.")
        self._page_values = PAGE_TOKENS * sum(slot.size for slot in self.slots)

    def frontier(self, measurement: Measurement) -> Frontier:
        """The tasks' KLs are averaged."""
        return Frontier([slot.page_bytes for slot in self.slots], [harm.mean(0) for harm in self._harms(measurement)])

    def best_within(self, measurement: Measurement, budget: float) -> list[int]:
        """Each slot's choice, for a budget in bytes. On no task is it estimated to be worse than one method for all.

        A task counts by its relative gain, and the more so the smaller that gain is.
        """
        sizes, harms = [slot.page_bytes for slot in self.slots], self._harms(measurement)

        def total(choices: Sequence[int]) -> NDArray[np.float64]:
            return np.maximum(np.sum([harm[:, choice] for harm, choice in zip(harms, choices, strict=True)], 0), 1e-30)

        plain = [own.index(min(own)) for own in sizes]
        for spec in self.uniform_specs():
            if self.size(spec) <= budget:
                plain = [slot.methods.index(spec.default.keys) for slot in self.slots]
        best, limit = plain, total(plain)
        reached, insistence = limit, np.ones_like(limit)
        for _ in range(REWEIGHTINGS):
            weights = insistence / np.sqrt(reached * limit)
            frontier = Frontier(sizes, [weights / weights.sum() @ harm for harm in harms], budget)
            reached = total(choices := frontier.choices(len(frontier) - 1))
            best = choices if (reached <= limit).all() else best
            insistence[reached > limit] *= 4
        return best

    def chosen(self, choices: Sequence[int]) -> dict[LayerSide, KVCacheQuantMethodBase]:
        taken: dict[LayerSide, dict[int, KVCacheQuantMethodBase]] = {side: {} for side in self._ties}
        for slot, choice in zip(self.slots, choices, strict=True):
            taken[slot.layer, slot.side] |= dict.fromkeys(slot.heads, slot.methods[choice])
        return {
            side: pack_method([int(methods[head].bits) for head in sorted(methods)]) if self._by_head else methods[0]
            for side, methods in taken.items()
        }

    def uniform_specs(self) -> list[CacheSpec]:
        """Smallest first."""
        usable = [method for method in self.candidates if all(method in slot.methods for slot in self.slots)]
        return sorted((CacheSpec(LayerFormat(method, method)) for method in usable), key=self.size)

    def size(self, spec: CacheSpec) -> int:
        """The bytes of one page of each head in this space."""
        return sum(
            self._page_bytes(layer, side, sum(map(len, sets)), getattr(spec.for_layer(layer), side))
            for (layer, side), sets in self._ties.items()
        )

    def bits(self, spec: CacheSpec) -> float:
        return 8 * self.size(spec) / self._page_values

    def size_of_bits(self, bits: float) -> float:
        """Refuses a size that no mix fits in."""
        size, smallest = bits * self._page_values / 8, sum(min(slot.page_bytes) for slot in self.slots)
        if size < smallest:
            raise ValueError(
                f"The budget --bits {bits:g} cannot be met with {self.names}: the smallest mix takes "
                f"{8 * smallest / self._page_values:g} bits per value, scales included. No plan was written."
            )
        return size

    def _width(self, layer: int, side: Side) -> int:
        geometry = self.plan.layers[layer].geometry
        return geometry.key_dim if side == "keys" else geometry.value_dim

    def _page_bytes(self, layer: int, side: Side, heads: int, method: KVCacheQuantMethodBase) -> int:
        rows, size = method.block_shape(heads, self._width(layer, side), side)
        return rows * size

    def _untied(self, layer: int) -> list[list[int]]:
        heads = list(range(self.plan.layers[layer].geometry.kv_heads))
        return [[head] for head in heads] if self._by_head else [heads]

    def _slot(self, layer: int, side: Side, heads: list[int]) -> Slot:
        width = self._width(layer, side)
        if not (methods := [method for method in self.candidates if not method.why_not(width)]):
            why = self.candidates[0].why_not(width)[0]
            raise ValueError(f"None of {self.names} can store the {side} of layer {layer}: {why}.")
        sizes = [self._page_bytes(layer, side, len(heads), method) for method in methods]
        return Slot(layer, side, heads, len(heads) * width, methods, sizes)

    def _harms(self, measurement: Measurement) -> list[NDArray[np.float64]]:
        """[tasks, methods] for each slot."""
        if unseen := {slot.layer for slot in self.slots if (slot.layer, slot.side) not in measurement.harms}:
            logger.warning(
                "Treating this model's heads as equally sensitive, because kvpack cannot watch the attention of %s.",
                name_layers(unseen),
            )
            return [slot.size * _assumed_harms(slot)[None] for slot in self.slots]
        harms = []
        for slot in self.slots:
            columns = [measurement.methods.index(method.name) for method in slot.methods]
            harm = measurement.harms[slot.layer, slot.side][:, slot.heads].sum(1)[:, columns]
            harms.append(np.nan_to_num(harm, nan=1, posinf=1))
        assumed = [slot.size * _assumed_harms(slot) for slot in self.slots]
        scale = sum(np.median(harm / guess, 1) for harm, guess in zip(harms, assumed, strict=True)) / len(harms)
        scale = np.maximum(scale, 1e-20)  # a short context leaves nothing but exact rows, and no harm at all
        return [harm + IDLE_SHARE * scale[:, None] * guess for harm, guess in zip(harms, assumed, strict=True)]


def _assumed_harms(slot: Slot) -> NDArray[np.float64]:
    """A rule of thumb in arbitrary units."""
    return np.array([GAIN_PER_BIT**-method.bits for method in slot.methods])


def stored_sides(plan: Plan) -> list[LayerSide]:
    return [(layer.index, side) for layer in plan.layers if layer.format is not None for side in SIDES]


def spec_with(plan: Plan, chosen: dict[LayerSide, KVCacheQuantMethodBase], measurement: Measurement) -> CacheSpec:
    """The plan's formats, but for those chosen, together with the statistics that they were measured with."""
    formats = [
        layer.format and LayerFormat(*(chosen.get((layer.index, side), getattr(layer.format, side)) for side in SIDES))
        for layer in plan.layers
    ]
    return replace(CacheSpec.from_layers(formats), statistics=measurement.statistics)


def allocate(plan: Plan, measurement: Measurement) -> CacheSpec:
    """Gives widths to each `mixB` of a plan. The layers and sides that name the same one share its bytes."""
    groups: dict[str, dict[LayerSide, list[list[int]]]] = {}
    for layer, side in stored_sides(plan):
        if (method := getattr(plan.layers[layer].format, side)).needs_measuring:
            groups.setdefault(method.name, {})[layer, side] = _across_ranks(plan, measurement, layer, side)
    chosen: dict[LayerSide, KVCacheQuantMethodBase] = {}
    for ties in groups.values():
        space = SearchSpace(plan, pack_methods(), ties)
        chosen |= space.chosen(space.best_within(measurement, space.size(plan.spec)))
    return spec_with(plan, chosen, measurement)


def _across_ranks(plan: Plan, measurement: Measurement, layer: int, side: Side) -> list[list[int]]:
    """Engines size a layer by its largest tensor-parallel rank, so the ranks' n-th most sensitive heads are tied."""
    kv_heads = plan.layers[layer].geometry.kv_heads
    ranks, harms = gcd(plan.tensor_parallel_size, kv_heads), measurement.harms.get((layer, side))
    sensitivity = np.zeros(kv_heads) if harms is None else harms.sum((0, 2))
    within_rank = sensitivity.reshape(ranks, -1).argsort(1, kind="stable")
    return (within_rank + np.arange(0, kv_heads, kv_heads // ranks)[:, None]).T.tolist()


def pack_methods() -> list[KVCacheQuantMethodBase]:
    return [method() for method in PACK_METHODS.values()]
