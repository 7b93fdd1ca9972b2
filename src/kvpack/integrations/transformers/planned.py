"""What a model is given when a scheduler owns the pages, and plans each step before the pass."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from torch import Tensor
from transformers import PreTrainedConfig

from kvpack.integrations.transformers.base_cache import FusedCache
from kvpack.integrations.transformers.passes import Caller, Chunk, Layers, Pass, Shown
from kvpack.integrations.transformers.recipe import Recipe


@dataclass
class PlannedBatch:
    current: Pass

    def announce(self, tokens: int, caller: Caller) -> None:
        """The scheduler knew beforehand."""

    def show_mask(self, attention_mask: Tensor | None, rows: int) -> Shown:
        return self.current.shown

    def take(self, layer: int, keys: Tensor, values: Tensor) -> Chunk:
        self.current.pending = Chunk(self.current, layer, keys, values, 0, 0)
        return self.current.pending

    def length(self, layer: int) -> int:
        return 0


class PlannedCache(FusedCache):
    """To the model it is always empty, so a pass needs `position_ids`."""

    def __init__(self, config: PreTrainedConfig, recipe: Recipe, layers: Layers) -> None:
        super().__init__(config, recipe)
        if self.has_recurrent_state or not self.all_plain:
            raise ValueError("Some of this model's layers keep a state of their own, outside kvpack's pages.")
        self.batch = PlannedBatch(Pass(layers, Shown()))

    def graph_step(self, tokens: int = 1) -> AbstractContextManager[None]:
        return nullcontext()
