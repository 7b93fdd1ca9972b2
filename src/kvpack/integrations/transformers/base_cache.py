"""What a model calls in a forward pass, for any cache whose layers are a `Batch`'s."""

from __future__ import annotations

from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from transformers import DynamicCache, PreTrainedConfig
from transformers.cache_utils import CacheLayerMixin

from kvpack.backends.call import AttentionOptions
from kvpack.cache.operators import handle_of
from kvpack.integrations.transformers.attention.lazy import Pattern, lazy_pair
from kvpack.integrations.transformers.attention.masks import KeyCount
from kvpack.integrations.transformers.attention.names import is_traceable
from kvpack.integrations.transformers.attention.tracing import TRACING, Handoff, run_layer, untraced
from kvpack.integrations.transformers.layers import PACKED_KINDS, PackedLayer
from kvpack.integrations.transformers.passes import Batch, Caller
from kvpack.integrations.transformers.recipe import Recipe
from kvpack.plumbing.private_transformers import AnyRecurrentLayer


class FusedCache(DynamicCache):
    batch: Batch

    def __init__(self, config: PreTrainedConfig, recipe: Recipe) -> None:
        super().__init__(config=config)
        self.config, self.handle = config, handle_of(self)
        self.windows: dict[int, int | None] = {}
        #: For the packed layers that hold nothing else: what their mask is in a traceable model.
        self.patterns: dict[int, Pattern] = {}
        for stock, planned in zip(self.layers, recipe.plan.layers, strict=False):
            if planned.format is not None and type(stock) in PACKED_KINDS:
                window = self.windows[planned.index] = getattr(stock, "sliding_window", None)
                if PACKED_KINDS[type(stock)] is PackedLayer:
                    chunked = planned.geometry.kind == "chunked"
                    self.patterns[planned.index] = Pattern(chunk=window) if chunked else Pattern(window=window)
        self.has_recurrent_state = any(isinstance(layer, AnyRecurrentLayer) for layer in self.layers)
        self.all_plain = 0 < len(self.patterns) == sum(isinstance(layer, CacheLayerMixin) for layer in self.layers)
        self._has_images = config.get_text_config(decoder=True) is not config

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        if not is_dynamo_compiling():
            return super().get_seq_length(layer_idx)
        if not self.traces(1):
            return untraced(self.get_seq_length, layer_idx)
        if layer_idx in self.patterns:  # a number would be compiled in
            return torch.ops.kvpack.length(self.handle, layer_idx)
        return super().get_seq_length(layer_idx)

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        """Every forward pass begins here."""
        if is_dynamo_compiling():
            if not self.traces(query_length):
                return untraced(self.get_mask_sizes, query_length, layer_idx)
            TRACING.cache = self
            return -1, 0  # any mask function but ours fails on this
        if not self.windows:
            return super().get_mask_sizes(query_length, layer_idx)
        self.batch.announce(query_length, Caller.STOCK_MODEL)
        length, offset = super().get_mask_sizes(query_length, layer_idx)
        keys = KeyCount(length)
        keys.batch, keys.window = self.batch, self.windows.get(layer_idx, self.windows[min(self.windows)])
        return keys, offset

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if not is_dynamo_compiling():
            if layer_idx in self.patterns:
                return lazy_pair(self.batch.take(layer_idx, key_states, value_states))
            return super().update(key_states, value_states, layer_idx, *args, **kwargs)
        if layer_idx not in self.patterns or not self.traces(key_states.shape[2]):
            return untraced(self.update, key_states, value_states, layer_idx, *args, **kwargs)
        keys, values = key_states[:, :, :0], value_states[:, :, :0]
        keys.handoff = Handoff(self, layer_idx, key_states, value_states)  # type: ignore[attr-defined]
        return keys, values

    def announce(self, rows: int, tokens: int, attention_mask: Tensor | None) -> None:
        """What the mask function comes to when a graph runs."""
        if (model := ENABLED.get(id(self.config))) is not None:
            model._kvpack.equip(self, model)
        self.batch.announce(tokens, Caller.ENABLED_MODEL)
        self.batch.show_mask(attention_mask, rows)

    def operate(self, layer: int, width: int, qkv: tuple[Tensor, Any, Any], options: AttentionOptions, *_: None) -> Any:
        return run_layer(self.batch, layer, *qkv, options)

    def traces(self, tokens: int) -> bool:
        # Image tokens may attend to each other, which a trace cannot look into.
        return self.all_plain and is_traceable(self.config) and (not self._has_images or tokens == 1)


#: Enabled models by the id of their config, since a compiled `forward` runs none of its model's hooks.
ENABLED: WeakValueDictionary[int, Any] = WeakValueDictionary()
