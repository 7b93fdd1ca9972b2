"""One forward pass: what its model has shown of it, and each layer's way from its new keys to the kernels."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from kvpack.backends.call import AttentionOptions
from kvpack.cache.checks import RefuseGradients, check_options
from kvpack.cache.layer import LayerView
from kvpack.cache.model import ModelCache
from kvpack.cache.store import LayerStore
from kvpack.integrations.transformers.padding import Columns, Flags, padding_first, spread
from kvpack.integrations.transformers.recipe import Recipe
from kvpack.plumbing.notices import warn_once

STOCK_ATTENTION = (
    "This model's own attention is reading a PackedCache, which is correct but slow: every step dequantizes the cache. "
    "Call kvpack.enable(model) for the fused kernels."
)
UNFUSED_LAYER = "Layer {} left the fused attention, which continuous batching cannot follow."
#: Among the layers that a pass waits for, this stands for whoever planned it, and will end it.
PLANNER = -1


class Caller(IntEnum):
    """Only a model is sure to reach its last layer, and only an enabled one shows its padding."""

    ANYONE, STOCK_MODEL, ENABLED_MODEL = range(3)


class Shown(NamedTuple):
    """What is known about a pass before its first layer."""

    caller: Caller = Caller.ANYONE
    past: int = 0  # columns
    tokens: int = 0
    padding: Flags | None = None  # of all columns
    as_stored: bool = True  # the mask hides no token that is stored
    plain: bool = True  # and its padding is only on the left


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


@dataclass(eq=False)
class Chunk:
    """A layer's new keys and values. They are stored by the fused step or, failing that, by whatever needs them."""

    of: Pass
    layer: int
    keys: Tensor
    values: Tensor
    first: int  # attention is given the columns from this one on
    past: int
    states: tuple[Tensor, Tensor] | None = None  # all those columns, once somebody has looked


class Layers(Protocol):
    """A cache's layers, once a step has been planned for them: a `ModelCache`, or a scheduler's pages."""

    @property
    def stores(self) -> Mapping[int, LayerStore]: ...

    def run(
        self,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        options: AttentionOptions,
        mask: Tensor | None = None,
        selected: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor: ...


class Batch:
    """All that a model's pass asks of a cache. This kind looks empty, since a scheduler has planned the pass."""

    def __init__(self, layers: Layers) -> None:
        #: The pass under way, or else the last: layers that share an earlier one's keys come after its end.
        self.current = Pass(layers, Shown())

    def announce(self, tokens: int, caller: Caller) -> None:
        """The scheduler knew beforehand."""

    def show_mask(self, attention_mask: Tensor | None, rows: int) -> Shown:
        return self.current.shown

    def take(self, layer: int, keys: Tensor, values: Tensor) -> Chunk:
        self.current.pending = Chunk(self.current, layer, keys, values, 0, 0)
        return self.current.pending

    def length(self, layer: int) -> int:
        return 0


class Pass:
    """This kind only launches kernels, since a scheduler keeps its books."""

    def __init__(self, layers: Layers, shown: Shown) -> None:
        self.layers, self.shown = layers, shown
        #: The chunk that waits for its queries.
        self.pending: Chunk | None = None
        #: The layers whose chunks are still to come.
        self.waiting = {PLANNER}
        self.observer: Observer | None = None

    def attend(
        self,
        chunk: Chunk,
        query: Tensor,
        options: AttentionOptions,
        within: Tensor | None = None,
        selected: Tensor | None = None,
    ) -> Tensor:
        """Fused attention for the newest chunk, which is stored on the way unless an earlier layer did that."""
        if torch.is_autocast_enabled(device_type := "cpu" if query.is_cpu else query.device.type):
            with torch.autocast(device_type, enabled=False):
                return self.attend(chunk, query, options, within, selected)
        if chunk is not self.pending:
            return self.attend_stored(chunk.layer, query, options, selected)
        q, k, v, dtype = query, chunk.keys, chunk.values, self.layers.stores[chunk.layer].config.dtype
        differentiated = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
        alike = q.dtype is k.dtype is v.dtype is dtype and q.stride(3) == k.stride(3) == v.stride(3) == 1
        if differentiated or not alike:
            q, k, v = (x.detach().to(dtype).contiguous() for x in (q, k, v))
        self.pending = None
        run = self._run_many if self.shown.tokens > 1 else self.layers.run
        out = run(chunk.layer, q, k, v, options, within, selected)
        if differentiated:
            out = RefuseGradients.apply(out, query, chunk.keys, chunk.values)
        if self.observer is not None or not self.waiting:
            out = self._attended(chunk, query, options, out, selected)
        return out if alike else out.to(query.dtype)

    def attend_stored(self, layer: int, q: Tensor, options: AttentionOptions, selected: Tensor | None = None) -> Tensor:
        raise RuntimeError(UNFUSED_LAYER.format(layer))

    def states_of(self, chunk: Chunk) -> tuple[Tensor, Tensor]:
        raise RuntimeError(UNFUSED_LAYER.format(chunk.layer))

    def _attended(
        self, chunk: Chunk, query: Tensor, options: AttentionOptions, out: Tensor, selected: Tensor | None
    ) -> Tensor:
        return out

    def _run_many(self, *call: Any) -> Tensor:
        return self.layers.run(*call)


class OwnPass(Pass):
    """On a cache that keeps its own books. It can be watched and read, and commits itself once it waits for nobody."""

    layers: ModelCache

    def __init__(
        self, layers: ModelCache, shown: Shown, columns: Columns, recipe: Recipe, observer: Observer | None = None
    ) -> None:
        super().__init__(layers, shown)
        self.columns, self.recipe, self.observer, self.waiting = columns, recipe, observer, set()
        #: The chunks whose lazy tensors can be computed until the cache changes again.
        self.lent: list[weakref.ref[Chunk]] = []
        new = None if shown.padding is None else shown.padding[:, shown.past :]
        self.padding = new if new is not None and new.any() else None

    def attend_stored(self, layer: int, q: Tensor, options: AttentionOptions, selected: Tensor | None = None) -> Tensor:
        view = LayerView(self.layers, layer)
        if options.sinks is not None:
            options = options._replace(sinks=options.sinks.to(view.device))
        out = self.layers.attend(layer, q.detach().to(view.device, view.config.dtype).contiguous(), options, selected)
        if torch.is_grad_enabled() and q.requires_grad:
            out = RefuseGradients.apply(out, q)
        if self.observer is not None:
            out = _either(self.observer(LayerCall(layer, view, q, None, None, options, out, selected)), out)
        return out.to(q.device, q.dtype)

    def states_of(self, chunk: Chunk) -> tuple[Tensor, Tensor]:
        """The dequantized past, followed by the exact chunk."""
        if chunk.states is None:
            keys, values = chunk.keys.detach(), chunk.values.detach()
            if chunk.past > chunk.first:
                if chunk is self.pending and self.shown.caller is Caller.STOCK_MODEL:
                    warn_once(STOCK_ATTENTION)
                old_keys, old_values = self.read(chunk.layer, chunk.first, chunk.past)
                keys, values = torch.cat([old_keys.to(keys), keys], 2), torch.cat([old_values.to(values), values], 2)
            chunk.states = keys.contiguous(), values.contiguous()
            if chunk is self.pending:
                self.store_pending()
        return chunk.states

    def read(self, layer: int, first: int, last: int) -> tuple[Tensor, Tensor]:
        """The keys and values of these columns, with zeros for padding."""
        view, columns = LayerView(self.layers, layer), self.columns
        if layer in self.layers.written:
            columns = columns.extended(self.shown.tokens, self.padding)
        with torch.autocast(view.device.type, enabled=False):
            keys, values = view.dequantize() if any(view.lengths) else no_rows(view)
        padding = columns.flags(len(keys), first, columns.count)
        return spread(keys, padding)[:, :, : last - first], spread(values, padding)[:, :, : last - first]

    def store_pending(self, queries: Tensor | None = None) -> None:
        """Store a chunk that no fused step came for."""
        if (chunk := self.pending) is None:
            return
        dtype = self.layers.stores[chunk.layer].config.dtype
        keys, values = (x.detach().to(dtype).contiguous() for x in (chunk.keys, chunk.values))
        if self.padding is not None:
            keys, values = padding_first(keys, self.padding), padding_first(values, self.padding)
        self.pending = None
        with torch.autocast(keys.device.type, enabled=False):
            self.layers.append(chunk.layer, keys, values, queries)
        if not self.waiting:
            self.commit()

    def commit(self) -> None:
        """Until its last line has run, the layers count as written, and so an interrupted cache refuses."""
        self.waiting.clear()
        longer = self.columns.extended(self.shown.tokens, self.padding)
        self.columns.count, self.columns.padding = longer.count, longer.padding
        self.layers.commit()

    def _attended(
        self, chunk: Chunk, query: Tensor, options: AttentionOptions, out: Tensor, selected: Tensor | None
    ) -> Tensor:
        if self.observer is not None:
            view = LayerView(self.layers, chunk.layer)
            call = LayerCall(chunk.layer, view, query, chunk.keys, chunk.values, options, out, selected)
            out = _either(self.observer(call), out)
        if not self.waiting:
            self.commit()
        return out

    def _run_many(self, *call: Any) -> Tensor:
        layer, q, k, v, options, within, selected = call
        check_options(options, q)
        if self.recipe.by_token and within is None:
            out = self.layers.run_by_token(layer, q, k, v, options, selected)
        else:
            out = self.layers.run(*call)
        if self.recipe.ruin_check is not None and within is None and not self.layers.stores[layer].config.latent:
            padding = None if self.padding is None else self.padding.sum(1).tolist()
            self.recipe.ruin_check.observe(LayerView(self.layers, layer), q, k, v, options, padding)
        return out


def no_rows(view: LayerView) -> tuple[Tensor, Tensor]:
    config = view.config
    keys = torch.zeros(len(view.lengths), config.kv_heads, 0, config.key_dim, dtype=config.dtype, device=view.device)
    return keys, keys.new_zeros(*keys.shape[:3], config.value_dim)


def _either(replaced: Tensor | None, out: Tensor) -> Tensor:
    return out if replaced is None else replaced
