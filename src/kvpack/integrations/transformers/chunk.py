"""What travels from a layer's `update` to attention."""

from __future__ import annotations

from dataclasses import dataclass, field
from sys import getrefcount
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor

from kvpack.cache.checks import RefuseGradients
from kvpack.integrations.transformers.lazy import LazyTensor
from kvpack.integrations.transformers.padding import Flags
from kvpack.notices import warn_once

if TYPE_CHECKING:
    from kvpack.integrations.transformers.layer import PackedLayer

STOCK_ATTENTION = (
    "This model's own attention is reading a PackedCache, which is correct but slow: every step dequantizes the cache. "
    "Call kvpack.enable(model) for the fused kernels."
)

#: The shapes and dtypes of a chunk's keys and values, and their device. Each is read once, as tensors are slow to ask.
Layout = tuple[torch.Size, torch.Size, torch.dtype, torch.dtype, torch.device]
# What `getrefcount` says of an object that only a tuple holds.
_ONLY_IN_TUPLE = (lambda pair: getrefcount(pair[0]))((object(),))


@dataclass(slots=True)
class Pass:
    """What all the layers of a cache learn about a forward pass while its mask is made."""

    past: int
    padding: Flags | None = None  # [batch, tokens] of the new chunk
    padding_counts: list[int] | None = None
    #: A model asked for mask sizes, and has not given them to our mask function.
    stock_model: bool = False
    #: Making a lazy pair is the dearest part of a decode step, so a layer takes over one that the model has let go of.
    spare_pairs: dict[tuple[Layout, int], tuple[LazyStates, LazyStates]] = field(default_factory=dict)
    last_layer: int = -1


class Chunk:
    """New keys and values. They are stored by the fused step or, failing that, by whatever needs them first."""

    __slots__ = ("__weakref__", "announced", "first", "keys", "layer", "layout", "past", "states", "tokens", "values")

    def __init__(
        self, layer: PackedLayer, keys: Tensor, values: Tensor, layout: Layout, first: int, announced: Pass
    ) -> None:
        self.layer, self.keys, self.values = layer, keys, values
        self.layout, self.tokens, self.announced = layout, layout[0][2], announced
        self.first, self.past = first, announced.past  # attention is given the columns from `first` on
        self.states: tuple[Tensor, Tensor] | None = None

    def lazy_states(self) -> tuple[Tensor, Tensor]:
        spares, kind = self.announced.spare_pairs, (self.layout, self.first)
        pair = spares.get(kind)
        if pair is None or getrefcount(pair[0]) != _ONLY_IN_TUPLE or getrefcount(pair[1]) != _ONLY_IN_TUPLE:
            pair = spares[kind] = self._new_pair()
        lazy_keys, lazy_values = pair
        lazy_keys.source = lazy_values.source = self
        if self.tokens != 1 or self.layer.index >= self.announced.last_layer:
            spares.clear()
        if torch.is_grad_enabled() and (self.keys.requires_grad or self.values.requires_grad):
            spares.clear()
            return _RefuseStateGradients.apply(pair, self.keys, self.values)
        return lazy_keys, lazy_values

    def _new_pair(self) -> tuple[LazyStates, LazyStates]:
        (batch, heads, tokens, width), value_shape, key_dtype, value_dtype, device = self.layout
        columns = self.past - self.first + tokens
        return (
            LazyKeys.shaped((batch, heads, columns, width), key_dtype, device),
            LazyValues.shaped((batch, heads, columns, value_shape[3]), value_dtype, device),
        )

    def materialize(self) -> tuple[Tensor, Tensor]:
        """The dequantized past, followed by the exact chunk."""
        if self.states is None:
            keys, values = self.keys.detach(), self.values.detach()
            if self.past > self.first:
                if self.announced.stock_model:
                    warn_once(STOCK_ATTENTION)
                past_keys, past_values = self.layer.read_past(self)
                keys = torch.cat([past_keys.to(keys.dtype), keys], 2)
                values = torch.cat([past_values.to(values.dtype), values], 2)
            self.states = keys.contiguous(), values.contiguous()
            self.layer.store_pending()
        return self.states


class LazyStates(LazyTensor):
    side: int
    source: Chunk

    def materialize(self) -> Tensor:
        return self.source.materialize()[self.side].to(self.device)

    def on(self, device: torch.device) -> LazyStates:
        moved = self.shaped(self.shape, self.dtype, device)
        moved.source = self.source
        return moved


class LazyKeys(LazyStates):
    side = 0


class LazyValues(LazyStates):
    side = 1


class _RefuseStateGradients(torch.autograd.Function):
    """Ties the lazy pair to the graph. Otherwise the gradients of keys and values would silently be zero."""

    @staticmethod
    def forward(ctx: Any, states: tuple[Tensor, Tensor], keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        return states

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        RefuseGradients.backward(ctx, *gradients)
