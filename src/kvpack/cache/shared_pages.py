"""What a serving engine needs when it owns the blocks and shares them between requests.

A shared page must mean the same to every request. So it is encoded in the step that fills it, with statistics that are
frozen for the whole model. Its owner goes on reading it from the exact rows for one more page.
"""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from kvpack.backends.selection import Backend
from kvpack.cache.config import LayerConfig
from kvpack.cache.store import LayerStore
from kvpack.codecs.statistics import freeze
from kvpack.methods.pages import PAGE_TOKENS, SINK_TOKENS

#: A prefix hit brings no recent exact rows, and the next token leans on the latest ones most. So a hit ends at least
#: this far before its prompt does, and the request then has no fewer such rows than any other is sure of.
TOKENS_AFTER_HIT = PAGE_TOKENS

#: A copy of the first exact rows of one slot, out of each tensor [..., slots, heads, rows, width] of exact rows.
Sinks = list[Tensor]


class KeptSinks:
    """No page holds a prefix's first exact rows. They depend only on its opening, so the latest are kept by that."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._kept: OrderedDict[Hashable, Sinks] = OrderedDict()

    def find(self, opening: Hashable) -> Sinks | None:
        if opening in self._kept:
            self._kept.move_to_end(opening)
        return self._kept.get(opening)

    def keep(self, opening: Hashable, exact: Sequence[Tensor], slot: int) -> None:
        if self.find(opening) is None:
            if len(self._kept) == self.capacity:
                self._kept.popitem(last=False)
            self._kept[opening] = [rows[..., slot, :, :SINK_TOKENS, :].clone() for rows in exact]


def restore_sinks(sinks: Sinks, exact: Sequence[Tensor], slot: int) -> None:
    for rows, own in zip(exact, sinks, strict=True):
        rows[..., slot, :, :SINK_TOKENS, :] = own


def shared_spans(slots: Tensor, first_exact: Tensor, lengths: Tensor, offsets: Tensor, drafts: int) -> Tensor:
    """int32 [..., sequences, 7], a `Span` each, made on the device and without waiting for it.

    `slots` is [..., sequences], and `offsets` is [sequences + 1] into the step's tokens. `first_exact` is where each
    sequence began to fill its ring: the length of its prefix hit. Up to `drafts` rejected tokens may lie in the ring
    beyond a sequence's length, on top of its oldest rows.
    """
    sealed = torch.maximum(((lengths + drafts) & -PAGE_TOKENS) - PAGE_TOKENS, first_exact)
    columns = (slots, torch.zeros_like(lengths), lengths, sealed, sealed, offsets[:-1], offsets.diff())
    return torch.stack(torch.broadcast_tensors(*columns), -1)


def shared_store(config: LayerConfig, backend: Backend, device: torch.device, slots: int = 0) -> LayerStore:
    """Its statistics change nothing until `replace_statistics` puts measured ones in their place."""
    heads, width = config.kv_heads, config.key_dim
    neutral = {"balance": torch.ones(heads, width), "query_moment": torch.zeros(heads, width, width)}
    known = replace(config.calibration, **neutral, frozen=True)
    store = LayerStore(replace(config, calibration=known), backend, device, slots, encodes_when_full=True)
    if store.slots.pop("balance", None) is not None:  # a latent would otherwise keep one for each sequence
        store.frozen = known.frozen_on(device)
    return store


def replace_statistics(store: LayerStore, balance: Tensor, query_moment: Tensor) -> None:
    """In place, because bound kernels and captured graphs hold the addresses."""
    assert store.frozen is not None
    if store.config.latent:  # it serves as the values too, so its rounding is not shaped
        query_moment = torch.zeros_like(query_moment)
    for held, new in zip(store.frozen, freeze(balance, query_moment), strict=True):
        held.copy_(new)


def heads_of_rank(kv_heads: int, rank: int, ranks: int) -> slice:
    """With more ranks than heads, neighbouring ranks hold copies of one head."""
    first = rank * kv_heads // ranks
    return slice(first, first + max(kv_heads // ranks, 1))
