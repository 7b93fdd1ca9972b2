"""What travels through a forward pass: its tokens and mask, and each layer's chunk from `update` to attention."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from kvpack.backends.call import AttentionOptions
from kvpack.cache.checks import RefuseGradients
from kvpack.cache.layer import LayerView
from kvpack.integrations.transformers.padding import Flags
from kvpack.integrations.transformers.protocol import LazyKeys, LazyValues, make_lazy


class LayerCall(NamedTuple):
    """One fused attention, as an observer is shown it. Tensors are [batch, heads, tokens, width]."""

    layer: int
    cache: LayerView  # the chunk is in it already
    q: Tensor
    k: Tensor | None  # None where a layer attends to what an earlier one stored
    v: Tensor | None
    options: AttentionOptions
    out: Tensor
    selected: Tensor | None = None  # the positions that a sparse layer attended to


#: May return a tensor to use in place of `out`.
Observer = Callable[[LayerCall], Tensor | None]


@dataclass(slots=True)
class Pass:
    """What is known about the forward pass that is under way."""

    tokens: int
    #: A model asked for its mask, so all layers are to come. Otherwise somebody updates layers of their choice.
    announced: bool = False
    #: And that model has not called our mask function.
    stock_model: bool | None = None
    padding: Flags | None = None  # of the new columns
    begun: bool = False
    fused: bool = True  # so far
    #: `graph_step` commits it, since the layers may run any number of times, or only in a replay.
    held: bool = False


class ShownMask(NamedTuple):
    """What the last pass's mask said. Layers that share an earlier one's keys ask after that pass has ended."""

    padding: Flags | None = None  # of all columns
    as_stored: bool = True  # it hides no token that is stored
    plain: bool = True  # and its padding is only on the left


class Chunk:
    """New keys and values. They are stored by the fused step or, failing that, by whatever needs them first."""

    __slots__ = ("__weakref__", "batch", "epoch", "first", "keys", "layer", "past", "states", "values")

    def __init__(self, batch: Any, layer: int, keys: Tensor, values: Tensor, first: int, past: int) -> None:
        self.batch, self.epoch, self.layer, self.keys, self.values = batch, batch.epoch, layer, keys, values
        self.first, self.past = first, past  # attention is given the columns from `first` on
        self.states: tuple[Tensor, Tensor] | None = None
        batch.lent.append(weakref.ref(self))

    def lazy_pair(self) -> tuple[Tensor, Tensor]:
        keys, values = self.keys, self.values
        (rows, heads, tokens, width), device = keys.shape, keys.device
        columns = self.past - self.first + tokens
        lazy_keys = make_lazy(LazyKeys, (rows, heads, columns, width), dtype=keys.dtype, device=device)
        lazy_values = make_lazy(LazyValues, (rows, heads, columns, values.shape[3]), dtype=values.dtype, device=device)
        lazy_keys.source = lazy_values.source = self
        if torch.is_grad_enabled() and (keys.requires_grad or values.requires_grad):
            return RefuseStateGradients.apply((lazy_keys, lazy_values), keys, values)
        return lazy_keys, lazy_values

    def materialize(self) -> tuple[Tensor, Tensor]:
        """The dequantized past, followed by the exact chunk."""
        if self.states is None:
            batch, keys, values = self.batch, self.keys.detach(), self.values.detach()
            if self.past > self.first:
                if self.epoch != batch.epoch or not batch.holds(self.layer, self.first):
                    raise RuntimeError("These keys and values have left the cache. Use them before it changes again.")
                past_keys, past_values = batch.read(self.layer, self.first, self.past)
                keys = torch.cat([past_keys.to(keys.dtype), keys], 2)
                values = torch.cat([past_values.to(values.dtype), values], 2)
            self.states = keys.contiguous(), values.contiguous()
            if self is batch.pending:
                batch.store_pending()
        return self.states


class RefuseStateGradients(torch.autograd.Function):
    """Ties the lazy pair to the graph. Otherwise the gradients of keys and values would silently be zero."""

    @staticmethod
    def forward(ctx: Any, states: tuple[Tensor, Tensor], keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        return states

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        RefuseGradients.backward(ctx, *gradients)
