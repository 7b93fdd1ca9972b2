"""The best mixes at every size: a knapsack in which each slot takes exactly one of its options."""

from collections.abc import Sequence

import numpy as np

#: Layers of one shape give far fewer sizes than this. Past it, the frontier is thinned evenly.
MOST_POINTS = 4096


class Frontier:
    """`sizes` rise and `harms` fall. No other choice is both as small as one of these and less harmful."""

    def __init__(self, sizes: Sequence[Sequence[int]], harms: Sequence[Sequence[float]]) -> None:
        """Both are indexed by slot and option."""
        self.sizes, self.harms = np.zeros(1, np.int64), np.zeros(1)
        self._steps = []
        for slot_sizes, slot_harms in zip(sizes, harms, strict=True):
            size = np.add.outer(self.sizes, slot_sizes).ravel()
            harm = np.add.outer(self.harms, np.nan_to_num(slot_harms, nan=1e6, posinf=1e6)).ravel()
            order = np.lexsort((harm, size))
            kept = order[np.r_[True, harm[order][1:] < np.minimum.accumulate(harm[order])[:-1]]]
            if len(kept) > MOST_POINTS:
                kept = kept[np.linspace(0, len(kept) - 1, MOST_POINTS).round().astype(int)]
            self.sizes, self.harms = size[kept], harm[kept]
            self._steps.append(np.divmod(kept, len(slot_sizes)))

    def __len__(self) -> int:
        return len(self.sizes)

    def choices(self, point: int) -> list[int]:
        """The option that each slot takes at one point."""
        options = []
        for earlier, option in reversed(self._steps):
            options.append(int(option[point]))
            point = earlier[point]
        return options[::-1]

    def smallest_within(self, harm: float) -> int:
        """The last point, if none is."""
        return min(int((self.harms > harm).sum()), len(self) - 1)

    def largest_within(self, size: float) -> int:
        """-1, if none is."""
        return int((self.sizes <= size).sum()) - 1
