"""A forward pass as operators, so that torch.compile keeps one graph whatever the cache holds.

The compiler can follow no lazy tensor. So `enable` probes whether a model hands everything on untouched. If it does,
the model is *traceable*: while it is traced, the mask is None, and `update` returns tensors of no tokens that carry a
`Handoff`. Any other model breaks the graph at each layer.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kvpack.backends.call import AttentionOptions
from kvpack.backends.partial import Partial, attend_rows, visibility
from kvpack.cache.operators import define, owner_of, traced_layer
from kvpack.integrations.transformers.padding import Flags, after_tokens, suits_kernels
from kvpack.integrations.transformers.passes import Batch, OwnPass
from kvpack.plumbing.notices import warn_once

UNUSUAL_MASK = (
    "The fused kernels cannot follow this attention mask, so these steps dequantize the cache, which is correct but "
    "slow. The usual causes are padding on the right, and padding inside a sliding window."
)


class Handoff:
    """In traced code, what `update` leaves for attention. It exists only while torch.compile traces."""

    def __init__(self, cache: Any = None, layer: int = 0, keys: Any = None, values: Any = None) -> None:
        self.cache, self.layer = cache, layer
        #: Until a layer has stored them. Later ones that share them only read.
        self.unstored = keys, values
        self.expander: Any = None  # of a module that would project these to every head
        self.width = 0 if values is None else values.shape[3]
        self.lazy: tuple[Tensor, Tensor] | None = None  # if the graph had to break after all

    def attend(self, query: Tensor, options: AttentionOptions) -> Tensor:
        (keys, values), self.unstored = self.unstored, (None, None)
        return traced_layer(self.cache.handle, self.layer, self.width, (query, keys, values), options)


#: Holds the cache from `get_mask_sizes` to the mask function.
TRACING = Handoff()


@torch.compiler.disable
def untraced(function: Any, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def run_layer(batch: Batch, layer: int, q: Tensor, k: Tensor | None, v: Any, options: AttentionOptions) -> Tensor:
    """What a `Handoff` comes to when the graph runs."""
    chunk = None if k is None else batch.take(layer, k, v)
    current = batch.current
    _, past, _, padding, as_stored, plain = current.shown
    if plain or padding is None or (as_stored and suits_kernels(padding, past, options.window, options.chunk)):
        return current.attend_stored(layer, q, options) if chunk is None else current.attend(chunk, q, options)

    # The kernels cannot follow this padding, which a trace cannot foresee.
    assert isinstance(current, OwnPass)
    if past:
        warn_once(UNUSUAL_MASK)
    first = max(past - window + 1, 0) if (window := options.window or options.chunk) else 0
    keys, values = current.read(layer, first, padding.shape[1]) if chunk is None else current.states_of(chunk)
    if current.layers.stores[layer].config.latent:
        keys, values = torch.cat([keys, values], 3), keys
    visible = visible_columns(padding, q.shape[2], keys.shape[2], options, q.device)
    parts = (attend_rows(*row, options) for row in zip(q, keys, values, visible, strict=True))
    sinks = Partial.of_sinks(q[0], values.shape[3], options.sinks)
    return torch.stack([part.merge(sinks).out for part in parts]).to(q.dtype)


def visible_columns(padding: Flags, queries: int, keys: int, options: AttentionOptions, device: Any) -> Tensor:
    """bool [batch, queries, keys] for the last columns. Chunks count from the end of each row's left padding."""
    columns, real = torch.arange(padding.shape[1]), torch.from_numpy(~padding)
    starts = (padding & ~after_tokens(padding)).sum(1).tolist()
    rows = [visibility(columns[-queries:] - start, columns[-keys:] - start, options) for start in starts]
    return (torch.stack(rows) & real[:, None, -keys:]).to(device)


define(
    "announce(Tensor(a!) handle, SymInt rows, SymInt tokens, Tensor? mask) -> ()",
    lambda handle, *arguments: owner_of(handle).announce(*arguments),
    lambda *_: None,
)
define(
    "length(Tensor handle, int layer) -> Tensor",
    lambda handle, layer: torch.tensor(owner_of(handle).batch.length(layer), device="cpu"),
    lambda handle, _: handle.new_empty((), dtype=torch.int64, device="cpu"),
)
