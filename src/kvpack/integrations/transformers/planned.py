"""What a model is given when a scheduler owns the pages, and plans each step before the pass."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, Protocol

from torch import Tensor
from transformers import PreTrainedConfig

from kvpack.backends.call import AttentionOptions
from kvpack.cache.store import LayerStore
from kvpack.integrations.transformers.cache import PackedCache
from kvpack.integrations.transformers.passes import Pass
from kvpack.integrations.transformers.recipe import Recipe


class Layers(Protocol):
    """A cache's layers, once a step has been planned for them."""

    @property
    def stores(self) -> Mapping[int, LayerStore]: ...

    def run(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, /, *, out: Tensor | None = None
    ) -> Tensor:
        """Attend to the past and to this exact chunk, then store the chunk."""


class PlannedCache(PackedCache):
    """To the model it is always empty, so a pass needs `position_ids`."""

    def __init__(self, config: PreTrainedConfig, recipe: Recipe, layers: Layers) -> None:
        super().__init__(config, replace(recipe, ruin_check=None, by_token=False))

        def run(layer: int, q: Tensor, k: Tensor, v: Tensor, options: Any, *_: None, out: Any = None) -> Tensor:
            return layers.run(layer, q, k, v, options, out=out)

        vars(self.batch)["model"] = SimpleNamespace(stores=layers.stores, run=run, written=frozenset())

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        if self.graphs.handle is None:
            self.batch.current, self.batch.lent = Pass(query_length, begun=True, held=True), []
        return super().get_mask_sizes(query_length, layer_idx)

    def graph_step(self, tokens: int = 1) -> AbstractContextManager[None]:
        return nullcontext()
