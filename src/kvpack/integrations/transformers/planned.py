"""What a model is given when a scheduler owns the pages, and plans each step before the pass."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

from transformers import PreTrainedConfig

from kvpack.integrations.transformers.base_cache import FusedCache
from kvpack.integrations.transformers.passes import Batch, Layers
from kvpack.integrations.transformers.recipe import Recipe


class PlannedCache(FusedCache):
    """To the model it is always empty, so a pass needs `position_ids`."""

    def __init__(self, config: PreTrainedConfig, recipe: Recipe, layers: Layers) -> None:
        super().__init__(config, recipe)
        if self.has_recurrent_state or not self.all_plain:
            raise ValueError("Some of this model's layers keep a state of their own, outside kvpack's pages.")
        self.batch = Batch(layers)

    def graph_step(self, tokens: int = 1) -> AbstractContextManager[None]:
        return nullcontext()
