"""transformers' cache layers, as views of one batch. What a layer keeps beside its keys and values stays stock."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicLayer, cache_utils
from transformers.cache_utils import (
    DynamicSlidingWindowLayer,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionAndSlidingWindowAttentionLayer,
    LinearAttentionLayer,
)

from kvpack.cache.checks import checked_rows
from kvpack.cache.layer import LayerView
from kvpack.integrations.transformers.batch import Batch
from kvpack.integrations.transformers.passes import Chunk
from kvpack.integrations.transformers.protocol import Pattern

# Its name changed within the supported range.
IndexedLayer: Any = getattr(cache_utils, "DynamicCompressedLayer", None) or vars(cache_utils)["DynamicIndexedLayer"]


class SharedChanges:
    """transformers changes a cache layer by layer. Here the first call changes all layers, and the rest follow."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        #: Set while the whole cache makes a change itself, and its layers only tend their own states.
        self.made_already = False
        self._last: tuple[object, int] | None = None
        self._followed: set[int] = set()

    def make(self, layer: int, name: object, change: Callable[[], None]) -> None:
        if self.made_already:
            return
        if self._last != (name, self.batch.epoch) or layer in self._followed:
            with self.batch.changing():
                change()
            self._last, self._followed = (name, self.batch.epoch), set()
        self._followed.add(layer)

    def cropped_ahead(self, layer: int) -> int:
        """The tokens that another layer's `crop` has taken, whose call to this one is still to come."""
        name, epoch = self._last or (None, None)
        return name if type(name) is int and epoch == self.batch.epoch and layer not in self._followed else 0


class PackedLayer(DynamicLayer):
    """Lengths here count the columns of the batch, padding included."""

    def __init__(self, changes: SharedChanges, index: int, stock: Any) -> None:
        self.changes, self.batch, self.index = changes, changes.batch, index
        self.sliding_window = self.batch.windows[index]
        self.is_sliding = self.sliding_window is not None
        chunked = self.batch.recipe.plan.layers[index].geometry.kind == "chunked"
        #: What this layer's mask is in a traceable model.
        self.pattern = Pattern(chunk=self.sliding_window) if chunked else Pattern(window=self.sliding_window)

    @property
    def store(self) -> LayerView | None:
        self.batch.store_pending()
        return self.batch.view(self.index) if self.is_initialized else None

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
        return self.batch.take(self.index, key_states, value_states).lazy_pair()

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
        self.changes.make(self.index, count, lambda: self.batch.crop(count))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._select(beam_idx.tolist(), lambda rows: beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._select(f"{repeats} times", lambda rows: torch.arange(rows).repeat_interleave(repeats))

    def batch_select_indices(self, indices: Tensor) -> None:
        chosen = torch.as_tensor(indices).cpu()
        self._select(chosen.tolist(), lambda rows: torch.arange(rows)[chosen])

    def offload(self) -> None:
        raise ValueError("A packed cache stays on its layer's device. Use a smaller format instead of offloading.")

    def prefetch(self) -> None:
        """Nothing is ever offloaded."""

    def __deepcopy__(self, memo: dict[int, Any]) -> PackedLayer:
        twin = copy.copy(self)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __repr__(self) -> str:
        stored = self.batch.recipe.format_of(self.index)
        return f"{type(self).__name__}({stored.name if stored else 'auto'}, {self.get_seq_length()} tokens)"

    def _select(self, name: object, rows_of: Callable[[int], Tensor]) -> None:
        def select() -> None:
            if rows := self.batch.rows:
                self.batch.select([row for row in checked_rows(rows_of(rows), rows) if row is not None])

        self.changes.make(self.index, name, select)

    def _stored_states(self) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """Lazy like any other pair, since some models look at the size of each layer's keys in every step."""
        self.batch.store_pending()
        if not (length := self.get_seq_length()):
            return None, None
        return Chunk(self.batch, self.index, *self.batch.no_rows(self.index), self.first_column(), length).lazy_pair()


class PackedHybridLayer(PackedLayer, LinearAttentionLayer):  # type: ignore[misc]
    """Attention and a recurrence side by side, as in Falcon-H1 and Zamba."""

    is_compileable = False
    supports_early_init = False

    def __init__(self, changes: SharedChanges, index: int, stock: Any) -> None:
        PackedLayer.__init__(self, changes, index, stock)
        LinearAttentionLayer.__init__(self, number_of_states=stock.number_of_states)

    def lazy_initialization(self, *keys_and_values: Any, **states: Any) -> None:
        if not keys_and_values:
            LinearAttentionLayer.lazy_initialization(self, **states)

    def reset(self) -> None:
        LinearAttentionLayer.reset(self)
        PackedLayer.reset(self)

    def activate_past_recording(self, *args: Any, **kwargs: Any) -> None:
        LinearAttentionLayer.activate_past_recording(self, *args, **kwargs)

    def crop(self, tokens_to_remove: int) -> None:
        LinearAttentionLayer.crop(self, tokens_to_remove)
        PackedLayer.crop(self, tokens_to_remove)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        LinearAttentionLayer.reorder_cache(self, beam_idx)  # type: ignore[arg-type]
        PackedLayer.reorder_cache(self, beam_idx)


class PackedIndexedLayer(IndexedLayer, PackedLayer):
    """Sparse attention with an index, as in DeepSeek-V3.2. The stock class's `super()` calls reach `PackedLayer`."""

    def __init__(self, changes: SharedChanges, index: int, stock: Any) -> None:
        self.__dict__.update({name: value for name, value in vars(stock).items() if not hasattr(PackedLayer, name)})
        PackedLayer.__init__(self, changes, index, stock)

    def get_seq_length(self) -> int:
        """The stock `crop` cuts the index by this."""
        return self.batch.length(self.index) + self.changes.cropped_ahead(self.index)


#: Exactly these classes are packed: a subclass keeps some state of its own, which a packed layer would lose.
PACKED_KINDS: dict[type, type[PackedLayer]] = {
    DynamicLayer: PackedLayer,
    DynamicSlidingWindowLayer: PackedLayer,
    LinearAttentionAndFullAttentionLayer: PackedHybridLayer,
    LinearAttentionAndSlidingWindowAttentionLayer: PackedHybridLayer,
    IndexedLayer: PackedIndexedLayer,
}
_OURS = ("changes", "batch", "index", "sliding_window", "is_sliding", "pattern")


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
