"""A `LayerCache` in the shape of a transformers cache layer."""

from __future__ import annotations

import contextlib
import copy
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicLayer

from kvpack.backends.call import AttentionOptions
from kvpack.cache.config import LayerCalibration
from kvpack.cache.layer import LayerCache
from kvpack.cache.snapshot import moved
from kvpack.calibration import RuinCheck
from kvpack.integrations.transformers import columns
from kvpack.integrations.transformers.chunk import Chunk, Layout, Pass
from kvpack.integrations.transformers.padding import Gaps, padding_first, with_chunk
from kvpack.methods import LayerFormat

INTERRUPTED = (
    "This cache was interrupted in the middle of a change, so it is incomplete. Call reset() or make a new one."
)
# A window frees whole pages, so it need not look for them at every step.
TRIM_EVERY = 16


class PackedLayer(DynamicLayer):
    """Lengths here count the columns of the batch, padding included. The first chunk fixes the shapes and the dtype."""

    def __init__(self, index: int, layer_format: LayerFormat | None, window: int | None, shared: bool) -> None:
        """A format of None is the dtype of whatever arrives. `shared` says that later layers may read this one."""
        self.index, self.format, self.sliding_window, self.shared = index, layer_format, window, shared
        self.is_sliding = window is not None
        self.calibration: LayerCalibration | None = None
        self.ruin_check: RuinCheck | None = None
        self.record_past = False
        self._clear()

    def reset(self) -> None:
        with contextlib.suppress(RuntimeError):  # an interrupted layer can be reset too
            self.settle()
        self._clear()

    def _clear(self) -> None:
        self.store: LayerCache | None = None
        self.length = self._trimmed_at = 0
        self.gaps: Gaps | None = None
        self.announced: Pass | None = None
        self.pending: Chunk | None = None
        self._latest: weakref.ref[Chunk] | None = None
        self._checked: Layout | None = None
        self._writing = False

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.store = LayerCache(
            self.format or "auto",
            key_states.shape[1],
            key_states.shape[3],
            torch.promote_types(key_states.dtype, value_states.dtype),  # they differ under autocast
            device=key_states.device,
            value_dim=value_states.shape[3],
            layer=self.index,
            calibration=self.calibration,
        )

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        latest = self._latest
        if self._writing or self.is_sliding or (latest is not None and latest() is not None):
            self.settle()
        announced, self.announced = self.announced or Pass(self.length), None
        if announced.past != self.length:
            raise RuntimeError(INTERRUPTED)
        layout = key_states.shape, value_states.shape, key_states.dtype, value_states.dtype, key_states.device
        if layout != self._checked or not self.length:
            self._admit(key_states, value_states)
            self._checked = layout
        first = self.first_column() if self.is_sliding else 0
        chunk = Chunk(self, key_states, value_states, layout, first, announced)
        states = chunk.lazy_states()
        self.pending, self._latest = chunk, weakref.ref(chunk)
        return states

    def attend(self, chunk: Chunk, query: Tensor, options: AttentionOptions, mask: Tensor | None) -> Tensor:
        """Fused attention for the newest chunk, which is stored on the way unless an earlier layer did that."""
        store = self.store
        assert store is not None
        keys, values, dtype, given = chunk.keys, chunk.values, store.config.dtype, query.dtype
        if not given is chunk.layout[2] is chunk.layout[3] is dtype:
            query, keys, values = query.to(dtype), keys.to(dtype), values.to(dtype)
        if chunk is self.pending:
            padding = chunk.announced.padding_counts
            self._writing, self.pending = True, None
            out = store.step(query, keys, values, options, padding=padding, mask=mask)
            self._advance(chunk)
            if chunk.tokens > 1 and self.ruin_check is not None and mask is None:
                self.ruin_check.observe(store, query, keys, values, options, padding)
            if self.is_sliding and not self.shared:
                self._trim()
        else:
            if options.sinks is not None:
                options = options._replace(sinks=options.sinks.to(store.device))
            out = store.attend(query.to(store.device), options).to(query.device)
        return out if given is dtype else out.to(given)

    def store_pending(self) -> None:
        """Store a chunk that no fused step came for."""
        if (chunk := self.pending) is not None and self.store is not None:
            keys, values = chunk.keys.to(self.store.config.dtype), chunk.values.to(self.store.config.dtype)
            if (padding := chunk.announced.padding) is not None:
                keys, values = padding_first(keys, padding), padding_first(values, padding)
            self._writing, self.pending = True, None
            with torch.autocast(keys.device.type, enabled=False):
                self.store.append(keys, values, padding=chunk.announced.padding_counts)
            self._advance(chunk)

    def settle(self) -> None:
        """Come before every change: whoever still holds the last lazy pair gets its values as they are now."""
        if self._writing:
            raise RuntimeError(INTERRUPTED)
        if self._latest is not None:
            self.store_pending()
            if (chunk := self._latest()) is not None:
                spares, chunk = chunk.announced.spare_pairs, None
                spares.clear()  # they may be all that still holds it
            if (chunk := self._latest()) is not None and self.holds(chunk.first):
                chunk.materialize()
            self._latest = None
            if self.is_sliding:
                self._trim()

    def is_latest(self, chunk: Chunk) -> bool:
        return self._latest is not None and self._latest() is chunk

    def read_past(self, chunk: Chunk) -> tuple[Tensor, Tensor]:
        if not self.is_latest(chunk) or not self.holds(chunk.first):
            raise RuntimeError("These keys and values have left the cache. Use them before it changes again.")
        assert self.store is not None
        keys, values = columns.read(self.store, self.gaps, chunk.first, self.length)
        return keys[:, :, : chunk.past - chunk.first], values[:, :, : chunk.past - chunk.first]

    def holds(self, column: int) -> bool:
        return not self.store or not self.length or columns.are_held(self.store, self.gaps, column, self.length)

    def first_column(self) -> int:
        """The oldest one that the next token can see."""
        return max(self.length - self.sliding_window + 1, 0) if self.sliding_window else 0

    def get_seq_length(self) -> int:
        return self.length if self.pending is None else self.length + self.pending.tokens

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        self.settle()
        first = self.first_column()
        return self.length - first + query_length, first

    def get_max_length(self) -> int:
        return self.sliding_window or -1

    @property
    def is_initialized(self) -> bool:
        return self.store is not None

    @property
    def keys(self) -> Tensor | None:  # type: ignore[override]
        return self._stored_states()[0]

    @property
    def values(self) -> Tensor | None:  # type: ignore[override]
        return self._stored_states()[1]

    @property
    def rows(self) -> int:
        return len(self.store.lengths) if self.store and self.length else 0

    def activate_past_recording(self, **kwargs: Any) -> None:
        self.record_past = True

    def can_cut_to(self, length: int) -> bool:
        self.settle()
        if not self.sliding_window or not self.store or not 0 < length < self.length:
            return True
        return columns.keeps_window(self.store, self.gaps, length, self.length, self.sliding_window)

    def crop(self, tokens_to_remove: int) -> None:
        self.settle()
        if self.store and self.length:
            length = max(self.length - abs(tokens_to_remove), 0)
            self.store.drop_last(columns.token_counts(self.store, self.gaps, length, self.length))
            self.length, self.gaps, self.announced = length, self.gaps and self.gaps.cut(length), None
            if self.sliding_window:
                self.store.keep_last(self.sliding_window)
                self._trimmed_at = length

    def select(self, rows: Sequence[int]) -> None:
        self.settle()
        if self.store and self.length:
            self._checked = None
            self.store.select(rows)
            self.gaps, self.announced = self.gaps and self.gaps.select(rows), None

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.select(beam_idx.tolist())

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.settle()
        self.select([row for row in range(self.rows) for _ in range(repeats)])

    def batch_select_indices(self, indices: Tensor) -> None:
        self.settle()
        if self.rows:
            self.select(torch.arange(self.rows)[torch.as_tensor(indices).cpu()].tolist())

    def offload(self) -> None:
        raise ValueError("A packed cache stays on its layer's device. Use a smaller format instead of offloading.")

    def prefetch(self) -> None:
        """Nothing is ever offloaded."""

    def __deepcopy__(self, memo: dict[int, Any]) -> PackedLayer:
        self.settle()
        twin = copy.copy(self)
        common = ("format", "calibration", "ruin_check", "gaps")
        vars(twin).update({k: copy.deepcopy(v, memo) for k, v in vars(self).items() if k not in common})
        return twin

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.format.name if self.format else 'auto'}, {self.get_seq_length()} tokens)"

    def _stored_states(self) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """Lazy like any other pair, since some models look at the size of each layer's keys in every step."""
        self.settle()
        if self.store is None or not self.length:
            return None, None
        keys, values = columns.no_rows(self.store)
        layout = keys.shape, values.shape, keys.dtype, values.dtype, keys.device
        chunk = Chunk(self, keys, values, layout, self.first_column(), Pass(self.length))
        self._latest = weakref.ref(chunk)
        return chunk.lazy_states()

    def _admit(self, key_states: Tensor, value_states: Tensor) -> None:
        keys, values = key_states.shape, value_states.shape
        if len(keys) != 4 or len(values) != 4 or keys[:3] != values[:3]:
            raise ValueError(
                f"Keys and values must be [batch, heads, tokens, head_dim], not {list(keys)} and {list(values)}."
            )
        if self.store is None or not self.length:
            self.lazy_initialization(key_states, value_states)
            return
        config = self.store.config
        held = (self.rows, config.kv_heads, config.key_dim, config.value_dim)
        if (given := (keys[0], keys[1], keys[3], values[3])) != held:
            shape = "a batch of {} with {} heads, keys of {} and values of {}"
            raise ValueError(f"Layer {self.index} holds {shape.format(*held)}, but got {shape.format(*given)}.")
        if key_states.device != self.store.device:
            self.store = moved(self.store, key_states.device)

    def _advance(self, chunk: Chunk) -> None:
        if chunk.announced.padding is not None:
            self.gaps = with_chunk(self.gaps, self.length, chunk.announced.padding)
        self.length += chunk.tokens
        self._writing = False

    def _trim(self) -> None:
        if self.length >= self._trimmed_at + TRIM_EVERY and not self.record_past and self.store and self.sliding_window:
            self.store.keep_last(self.sliding_window)
            self._trimmed_at = self.length
