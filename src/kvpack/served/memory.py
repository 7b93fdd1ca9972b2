"""Puts the layers' pages and exact rows into memory of our own or of an engine's, and keeps prefixes' sinks."""

from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from kvpack.cache.store import LayerStore
from kvpack.methods.pages import SINK_TOKENS
from kvpack.planning.capacity import KEPT_SINKS


class Place(NamedTuple):
    """Where one layer lies in an engine's own memory. The strides between pages and between slots are free."""

    pages: Tensor  # uint8 [pages, at least the bytes of a page]
    exact: Tensor | None  # uint8 [slots, at least the bytes of a request's exact rows]
    #: Which of a pass's block tables, and which of its lists of slots, are this layer's.
    table: int = 0
    ring: int = 0


def place(store: LayerStore, where: Place) -> None:
    keys, values = _carve(where.pages, store.config.block_shapes)
    store.pages = keys, values
    if where.exact is not None:
        rows = _carve(where.exact.view(store.config.dtype), [rows.shape[1:] for rows in store.slots.values()])
        store.slots = dict(zip(store.slots, rows, strict=True))


def _carve(rows: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    sizes = [prod(shape) for shape in shapes]
    return [part.unflatten(1, shape) for part, shape in zip(rows[:, : sum(sizes)].split(sizes, 1), shapes, strict=True)]


def allocate_pages(stores: Sequence[LayerStore], count: int, device: torch.device) -> Tensor:
    """uint8 [pages, bytes], with one page of each layer in a row, so that one copy moves them. A CPU commits lazily."""
    sizes = [sum(map(prod, store.config.block_shapes)) for store in stores]
    pages = torch.empty(count, sum(sizes), dtype=torch.uint8, device=device)
    for store, own in zip(stores, pages.split(sizes, 1) if sizes else (), strict=True):
        place(store, Place(own, None))
    return pages


def allocate_exact(stores: Iterable[LayerStore], slots: int) -> list[Tensor]:
    """[layers and sides, slots, heads, rows, width] for each shape, so that few copies move a request's sinks."""
    alike = defaultdict(list)
    for store in stores:
        for name, rows in store.slots.items():
            alike[rows.shape[1:], rows.dtype, rows.device].append((store, name))
    exact = []
    for (shape, dtype, device), owners in alike.items():
        exact.append(torch.empty(len(owners), slots, *shape, dtype=dtype, device=device))
        for (store, name), rows in zip(owners, exact[-1], strict=True):
            store.slots[name] = rows
    return exact


class KeptSinks:
    """No page holds a prefix's first exact rows. They depend only on its opening, so the latest are kept by that."""

    def __init__(self, exact: Sequence[Tensor]) -> None:
        self._sinks = [rows[..., :SINK_TOKENS, :] for rows in exact]
        self._kept: OrderedDict[Hashable, list[Tensor]] = OrderedDict()

    def restore(self, opening: Hashable, slot: int) -> bool:
        """False if they are not kept."""
        if opening not in self._kept:
            return not self._sinks
        self._kept.move_to_end(opening)
        for rows, own in zip(self._sinks, self._kept[opening], strict=True):
            rows[:, slot] = own
        return True

    def keep(self, opening: Hashable, slot: int) -> None:
        if opening not in self._kept and len(self._kept) == KEPT_SINKS:
            self._kept.popitem(last=False)
        self._kept[opening] = [rows[:, slot].clone() for rows in self._sinks]

    def clear(self) -> None:
        self._kept.clear()
