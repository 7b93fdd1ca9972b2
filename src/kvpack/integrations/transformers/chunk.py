"""What travels from a layer's `update` to attention."""

from __future__ import annotations

from dataclasses import dataclass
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


@dataclass(slots=True)
class Pass:
    """What all the layers of a cache learn about a forward pass while its mask is made."""

    past: int
    padding: Flags | None = None  # [batch, tokens] of the new chunk
    padding_counts: list[int] | None = None
    #: A model asked for mask sizes, and has not given them to our mask function.
    stock_model: bool = False


class Chunk:
    """New keys and values. They are stored by the fused step or, failing that, by whatever needs them first."""

    __slots__ = ("__weakref__", "announced", "first", "keys", "layer", "past", "states", "values")

    def __init__(self, layer: PackedLayer, keys: Tensor, values: Tensor, first: int, announced: Pass) -> None:
        self.layer, self.keys, self.values, self.announced = layer, keys, values, announced
        self.first, self.past = first, announced.past  # attention is given the columns from `first` on
        self.states: tuple[Tensor, Tensor] | None = None

    def lazy_states(self) -> tuple[Tensor, Tensor]:
        keys, values = self.keys, self.values
        batch, heads, tokens, width = keys.shape
        columns, device = self.past - self.first + tokens, keys.device
        lazy_keys = LazyKeys.shaped((batch, heads, columns, width), keys.dtype, device)
        lazy_values = LazyValues.shaped((batch, heads, columns, values.shape[3]), values.dtype, device)
        lazy_keys.chunk = lazy_values.chunk = self
        if (keys.requires_grad or values.requires_grad) and torch.is_grad_enabled():
            return _RefuseStateGradients.apply((lazy_keys, lazy_values), keys, values)
        return lazy_keys, lazy_values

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


class LazyKeys(LazyTensor):
    chunk: Chunk

    def materialize(self) -> Tensor:
        return self.chunk.materialize()[0]


class LazyValues(LazyTensor):
    chunk: Chunk

    def materialize(self) -> Tensor:
        return self.chunk.materialize()[1]


class _RefuseStateGradients(torch.autograd.Function):
    """Ties the lazy pair to the graph. Otherwise the gradients of keys and values would silently be zero."""

    @staticmethod
    def forward(ctx: Any, states: tuple[Tensor, Tensor], keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        return states

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        RefuseGradients.backward(ctx, *gradients)
