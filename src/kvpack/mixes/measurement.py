"""What measuring finds. One measurement serves a mix of any size."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kvpack.methods.pages import Side
from kvpack.methods.plan_file import Statistics


@dataclass(frozen=True)
class Measurement:
    #: The names of the methods that were tried.
    methods: list[str]
    #: (layer, side) -> [tasks, kv_heads, methods]: the KL that each would add. Layers that are not fused are missing.
    harms: dict[tuple[int, Side], NDArray[np.float64]]
    statistics: Statistics
    #: False if the model was known to give none, which the same weights may do when they are loaded another way.
    tried_gradients: bool
