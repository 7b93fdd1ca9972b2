"""The best mixes at every size: a knapsack in which each slot takes exactly one of its options."""

import heapq
import math
from collections.abc import Sequence

import numpy as np

RUINOUS_HARM = 1e6


class Frontier:
    """Begins with each slot's smallest option, and always takes the step that removes the most harm for each byte.

    `sizes` rise and `harms` fall. Each point is the best of its size, until a step has to be passed over for `budget`.
    The smaller steps that follow then use up what is left.
    """

    def __init__(
        self, sizes: Sequence[Sequence[int]], harms: Sequence[Sequence[float]], budget: float = math.inf
    ) -> None:
        """Both are indexed by slot and option."""
        options = [
            list(zip(map(int, own), np.nan_to_num(costs, nan=RUINOUS_HARM, posinf=RUINOUS_HARM).tolist(), strict=True))
            for own, costs in zip(sizes, harms, strict=True)
        ]
        self._first = [own.index(min(own)) for own in options]
        self._steps: list[tuple[int, int]] = []  # a slot, and its next option
        held = [min(own) for own in options]
        self.sizes, gains = [sum(size for size, _ in held)], []
        queue: list[tuple[float, int, int]] = []

        def offer(slot: int) -> None:
            size, harm = held[slot]
            steps = [
                ((lower - harm) / (larger - size), larger, option)
                for option, (larger, lower) in enumerate(options[slot])
                if lower < harm and 0 < larger - size <= budget - self.sizes[-1]
            ]
            if steps:
                heapq.heappush(queue, (min(steps)[0], slot, min(steps)[2]))

        for slot in range(len(options)):
            offer(slot)
        while queue:
            _, slot, option = heapq.heappop(queue)
            size, harm = options[slot][option]
            if (total := self.sizes[-1] + size - held[slot][0]) <= budget:
                self.sizes.append(total)
                gains.append(held[slot][1] - harm)
                self._steps.append((slot, option))
                held[slot] = size, harm
            offer(slot)
        self.harms = np.cumsum([sum(harm for _, harm in held), *reversed(gains)])[::-1]

    def __len__(self) -> int:
        return len(self.sizes)

    def choices(self, point: int) -> list[int]:
        """The option that each slot takes at one point."""
        options = list(self._first)
        for slot, option in self._steps[:point]:
            options[slot] = option
        return options

    def smallest_within(self, harm: float) -> int:
        """The last point, if none is."""
        return min(int((self.harms > harm).sum()), len(self) - 1)
