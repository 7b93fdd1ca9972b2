"""transformers' cache layers, as views of one batch. What a layer keeps beside its keys and values stays stock."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicLayer

from kvpack.cache.checks import checked_rows
from kvpack.cache.layer import LayerView
from kvpack.integrations.transformers.attention.lazy import lazy_pair
from kvpack.integrations.transformers.batch import PaddedBatch
from kvpack.integrations.transformers.passes import Chunk, no_rows
from kvpack.plumbing.private_transformers import (
    HybridLayer,
    HybridSlidingLayer,
    IndexedLayer,
    RecurrentLayer,
    SlidingLayer,
)


class PackedLayer(DynamicLayer):
    """Lengths here count the columns of the batch, padding included."""

    def __init__(self, batch: PaddedBatch, index: int, stock: Any) -> None:
        self.batch, self.index, self.sliding_window = batch, index, batch.windows[index]
        self.is_sliding = self.sliding_window is not None

    @property
    def store(self) -> LayerView | None:
        self.batch.current.store_pending()
        return LayerView(self.batch.model, self.index) if self.is_initialized else None

    @property
    def is_initialized(self) -> bool:
        return self.index in self.batch.model.stores

    @property
    def record_past(self) -> bool:
        return self.batch.recording

    @record_past.setter
    def record_past(self, recording: bool) -> None:
        self.batch.recording = recording

    @property
    def keys(self) -> Tensor | None:  # type: ignore[override]
        return self._stored_states()[0]

    @property
    def values(self) -> Tensor | None:  # type: ignore[override]
        return self._stored_states()[1]

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """The first chunk does this."""

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return lazy_pair(self.batch.take(self.index, key_states, value_states))

    def first_column(self) -> int:
        """The oldest one that the next token can see."""
        return max(self.get_seq_length() - self.sliding_window + 1, 0) if self.sliding_window else 0

    def get_seq_length(self) -> int:
        return self.batch.length(self.index)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        first = self.first_column()
        return self.get_seq_length() - first + query_length, first

    def get_max_length(self) -> int:
        return self.sliding_window or -1

    def activate_past_recording(self, **kwargs: Any) -> None:
        self.record_past = True

    def reset(self) -> None:
        self.batch.reset()

    def crop(self, tokens_to_remove: int) -> None:
        count = abs(int(tokens_to_remove))
        self.batch.change_once(self.index, count, lambda: self.batch.crop(count))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._select(beam_idx.tolist(), lambda rows: beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._select(f"{repeats} times", lambda rows: torch.arange(rows).repeat_interleave(repeats))

    def batch_select_indices(self, indices: Tensor) -> None:
        chosen = torch.as_tensor(indices).cpu()
        self._select(chosen.tolist(), lambda rows: torch.arange(rows)[chosen])

    def __repr__(self) -> str:
        stored = self.batch.recipe.format_of(self.index)
        return f"{type(self).__name__}({stored.name if stored else 'auto'}, {self.get_seq_length()} tokens)"

    def _select(self, name: object, rows_of: Callable[[int], Tensor]) -> None:
        def select() -> None:
            if rows := self.batch.rows:
                self.batch.select([row for row in checked_rows(rows_of(rows), rows) if row is not None])

        self.batch.change_once(self.index, name, select)

    def _stored_states(self) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """Lazy like any other pair, since some models look at the size of each layer's keys in every step."""
        if (view := self.store) is None or not (length := self.get_seq_length()):
            return None, None
        chunk = Chunk(self.batch.current, self.index, *no_rows(view), self.first_column(), length)
        self.batch.current.lent.append(weakref.ref(chunk))
        return lazy_pair(chunk)


class PackedHybridLayer(PackedLayer, RecurrentLayer):
    """Attention and a recurrence side by side, as in Falcon-H1 and Zamba."""

    is_compileable = False
    supports_early_init = False

    def __init__(self, batch: PaddedBatch, index: int, stock: Any) -> None:
        PackedLayer.__init__(self, batch, index, stock)
        RecurrentLayer.__init__(self, number_of_states=stock.number_of_states)

    def lazy_initialization(self, *keys_and_values: Any, **states: Any) -> None:
        if not keys_and_values:
            RecurrentLayer.lazy_initialization(self, **states)

    def reset(self) -> None:
        RecurrentLayer.reset(self)
        PackedLayer.reset(self)

    def activate_past_recording(self, *args: Any, **kwargs: Any) -> None:
        RecurrentLayer.activate_past_recording(self, *args, **kwargs)

    def crop(self, tokens_to_remove: int) -> None:
        RecurrentLayer.crop(self, tokens_to_remove)
        PackedLayer.crop(self, tokens_to_remove)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        RecurrentLayer.reorder_cache(self, beam_idx)
        PackedLayer.reorder_cache(self, beam_idx)


class PackedIndexedLayer(IndexedLayer, PackedLayer):
    """Sparse attention with an index, as in DeepSeek-V3.2. The stock class's `super()` calls reach `PackedLayer`."""

    def __init__(self, batch: PaddedBatch, index: int, stock: Any) -> None:
        self.__dict__.update({name: value for name, value in vars(stock).items() if not hasattr(PackedLayer, name)})
        PackedLayer.__init__(self, batch, index, stock)

    def get_seq_length(self) -> int:
        """The stock `crop` cuts the index by this."""
        cropped_ahead = self.batch.owed_to(self.index)
        return self.batch.length(self.index) + (cropped_ahead if type(cropped_ahead) is int else 0)


#: Exactly these classes are packed: a subclass keeps some state of its own, which a packed layer would lose.
PACKED_KINDS: dict[type, type[PackedLayer]] = {
    DynamicLayer: PackedLayer,
    SlidingLayer: PackedLayer,
    HybridLayer: PackedHybridLayer,
    HybridSlidingLayer: PackedHybridLayer,
    IndexedLayer: PackedIndexedLayer,
}
_OURS = ("batch", "index", "sliding_window", "is_sliding")


def own_state(layer: Any) -> dict[str, Any]:
    """The attributes of any cache layer that transformers' own code looks after."""
    return {
        name: value for name, value in vars(layer).items() if name not in _OURS or not isinstance(layer, PackedLayer)
    }


def stock_tensors(state: Any) -> Iterator[Tensor]:
    """Those with a batch axis, anywhere in a layer's attributes."""
    if isinstance(state, Tensor) and state.ndim > 1:
        yield state
    elif isinstance(state, dict | list | tuple):
        for part in state.values() if isinstance(state, dict) else state:
            yield from stock_tensors(part)


def stock_nbytes(layer: Any) -> int:
    storages = [tensor.untyped_storage() for tensor in stock_tensors(vars(layer))]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
