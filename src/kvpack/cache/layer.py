"""The KV cache of one attention layer, in plain torch terms."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from kvpack.backends.call import AttentionOptions, Kernels, Span
from kvpack.backends.prompt import attend_prompt, is_plain_prompt
from kvpack.backends.selection import MODEL_DTYPES
from kvpack.cache import operators
from kvpack.cache.checks import (
    MAX_TOKENS,
    RefuseGradients,
    check_chunk,
    check_options,
    check_queries,
    checked_counts,
    checked_tensor,
    layout_of,
)
from kvpack.cache.config import LayerCalibration, LayerConfig
from kvpack.cache.memory import release_heap_holes
from kvpack.cache.placement import place
from kvpack.cache.storage import Storage
from kvpack.methods import KVCacheQuantMethodBase, LayerFormat

PLAIN_ATTENTION = AttentionOptions()
LARGE_CHUNK_BYTES = 2**22


class LayerCache:
    """Paged keys and values with fused attention. All tensors are [batch, heads, tokens, head_dim].

    `kv_cache_dtype` is a format's name, or `KEYS/VALUES`. The first chunk fixes the batch size and, unless `device` is
    given, the device. `max_tokens` allocates that many tokens per sequence at once, and refuses more.
    """

    def __init__(
        self,
        kv_cache_dtype: str | KVCacheQuantMethodBase | LayerFormat,
        kv_heads: int,
        head_dim: int,
        dtype: torch.dtype = torch.float32,
        *,
        backend: str = "auto",
        device: torch.device | str | None = None,
        max_tokens: int | None = None,
        value_dim: int | None = None,
        layer: int = 0,
        calibration: LayerCalibration | None = None,
    ) -> None:
        if not isinstance(dtype, torch.dtype) or str(dtype).removeprefix("torch.") not in MODEL_DTYPES:
            raise ValueError(f"dtype must be torch.float32, torch.float16 or torch.bfloat16, not {dtype!r}.")
        self.config = LayerConfig(
            format=_layer_format(kv_cache_dtype, dtype),
            kv_heads=kv_heads,
            key_dim=head_dim,
            value_dim=head_dim if value_dim is None else value_dim,
            dtype=dtype,
            layer=layer,
            max_tokens=max_tokens,
            calibration=calibration or LayerCalibration(),
        )
        self._requested_backend, self._follows_input = backend, device is None
        self._storage: Storage | None = None
        self._window = 0  # tokens that `keep_last` was last asked for
        self._torn = False
        self._step_layouts: object = None  # of the last step's tensors, which passed the checks
        self._handle = operators.handle_of(self)
        self._place(torch.device(device or "cpu"))

    @property
    def backend(self) -> str:
        return self._backend.name

    @property
    def lengths(self) -> list[int]:
        """Each sequence's tokens so far, without padding."""
        return [s.length for s in self._storage.table.sequences] if self._storage else []

    @property
    def starts(self) -> list[int]:
        """How many of each sequence's first tokens `keep_last` has freed."""
        return [s.start for s in self._storage.table.sequences] if self._storage else []

    @property
    def nbytes(self) -> int:
        """All memory held: codes, scales, exact rows, statistics and unused room. Shared pages count once."""
        if self._storage is None:
            return 0
        with self._storage.pool.lock:
            return self._storage.nbytes

    def step(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        options: AttentionOptions = PLAIN_ATTENTION,
        *,
        padding: Sequence[int] | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        """Attend to the stored past and to this exact chunk, then store the chunk.

        `padding` counts each row's leading tokens that belong to no sequence: they are not stored, and get zeros.
        `mask`, bool [batch, tokens, tokens], replaces causality within the chunk.
        """
        if is_dynamo_compiling():
            return operators.step(self._handle, q, k, v, padding, mask, *options)
        if (layout_of(q), layout_of(k), layout_of(v)) != self._step_layouts:
            k, v = self._checked_chunk(k, v)
            q = self._checked_queries(q, k)
            self._step_layouts = layout_of(q), layout_of(k), layout_of(v)
        if options is not PLAIN_ATTENTION:
            check_options(options, q)
        if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
            with torch.no_grad():
                out = self.step(q, k, v, options, padding=padding, mask=mask)
            return RefuseGradients.apply(out, q, k, v)
        batch, heads, tokens, _ = q.shape
        if mask is not None and (mask.dtype != torch.bool or mask.shape != (batch, tokens, tokens)):
            raise ValueError(f"mask must be bool {[batch, tokens, tokens]}, not {mask.dtype} {list(mask.shape)}.")

        storage = self._storage_for(batch)
        if not tokens:
            return self._new_output(q, batch, heads, tokens, padded=False)
        with storage.pool.lock:
            spans, kernels = self._begin_write(storage, tokens, padding)
            if mask is not None or is_plain_prompt(q, v, spans, options):
                out = attend_prompt(kernels, spans, q, k, v, options, mask)
                self._torn = True
                kernels.store(k, v, q)
                if q.is_cpu and q.nbytes >= LARGE_CHUNK_BYTES and not spans[0].length:
                    release_heap_holes()
            else:
                out = self._new_output(q, batch, heads, tokens, padded=padding is not None)
                self._torn = True
                kernels.step(q, k, v, out, options)
            storage.table.commit(spans)
            self._torn = False
        return out

    @torch.no_grad()
    def append(
        self, k: Tensor, v: Tensor, *, queries: Tensor | None = None, padding: Sequence[int] | None = None
    ) -> None:
        """Store a chunk without attending. With its `queries`, the stored bytes are those that `step` would leave."""
        if is_dynamo_compiling():
            return operators.append(self._handle, k, v, queries, padding)
        k, v = self._checked_chunk(k, v)
        q = None if queries is None else self._checked_queries(queries, k)
        storage = self._storage_for(k.shape[0])
        if not k.shape[2]:
            return
        with storage.pool.lock:
            spans, kernels = self._begin_write(storage, k.shape[2], padding)
            self._torn = True
            kernels.store(k, v, q)
            storage.table.commit(spans)
            self._torn = False

    def attend(self, q: Tensor, options: AttentionOptions = PLAIN_ATTENTION) -> Tensor:
        """Causal attention of queries that are the last stored tokens. Changes nothing."""
        if is_dynamo_compiling():
            return operators.attend(self._handle, q, self.config.value_dim, *options)
        storage = self._filled_storage()
        q = self._checked_queries(q, None)
        if options is not PLAIN_ATTENTION:
            check_options(options, q)
        if q.requires_grad and torch.is_grad_enabled():
            return RefuseGradients.apply(self.attend(q.detach(), options), q)
        lengths, (batch, heads, tokens, _) = self.lengths, q.shape
        self._storage_for(batch)
        if not 0 < tokens <= max(lengths):
            raise ValueError(f"q has {tokens} tokens, but must have from 1 to the {max(lengths)} that the cache holds.")
        out = self._new_output(q, batch, heads, tokens, padded=tokens > min(lengths))
        with storage.pool.lock:
            storage.kernels_for(storage.table.read_spans(tokens)).attend(q, out, None, options, False)
        return out

    def dequantize(self, dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
        """The keys and values that `attend` sees, in the cache's dtype unless another is given.

        Sequences end together: shorter ones get zeros on the left.
        """
        storage = self._filled_storage()
        with storage.pool.lock:
            return storage.read("keys", dtype or self.config.dtype), storage.read("values", dtype or self.config.dtype)

    def drop_last(self, tokens: int | Sequence[int]) -> None:
        """Remove the newest tokens of every sequence, or a number for each. What is kept is not rounded again."""
        counts = checked_counts("The tokens to drop", tokens, self.lengths)
        if not any(counts):
            return
        storage = self._filled_storage()
        for s, count in zip(storage.table.sequences, counts, strict=True):
            if s.start and 0 < s.length - count < s.start + self._window:
                raise ValueError(
                    f"Cannot drop {count} tokens: the window would need older ones, which were freed. "
                    f"At most {s.length - s.start - self._window} can go."
                )
        with storage.pool.lock:
            self._torn = True
            for row, (s, count) in enumerate(zip(storage.table.sequences, counts, strict=True)):
                storage.table.cut(row, s.length - count)
                if not s.length:
                    storage.slots.reset_statistics(s.slot)
            self._torn = False

    def keep_last(self, tokens: int) -> None:
        """Free the pages that hold none of each sequence's last `tokens` tokens, for windowed attention."""
        if tokens < 0:
            raise ValueError(f"The tokens to keep must be 0 or more, not {tokens}.")
        if self._storage is not None:
            self._window = tokens
            with self._storage.pool.lock:
                for row, s in enumerate(self._storage.table.sequences):
                    self._storage.table.forget(row, s.length - tokens)

    def select(self, rows: Sequence[int]) -> None:
        """Make the batch these rows of the present one, in any order and with repeats, which share their pages."""
        storage, batch = self._usable_storage(), len(self.lengths)
        if storage is None:
            return
        if not len(rows) or not all(0 <= row < batch for row in rows):
            raise ValueError(f"The rows to select must be one or more of 0 to {batch - 1}, not {list(rows)}.")
        with storage.pool.lock:
            self._torn = True
            storage.select([int(row) for row in rows])
            self._torn = False

    def __deepcopy__(self, memo: dict[int, Any]) -> LayerCache:
        """The copy shares the pages, until either side writes to one."""
        twin = copy.copy(self)
        twin._handle = operators.handle_of(twin)
        if storage := self._usable_storage():
            with storage.pool.lock:
                twin._storage = storage.copy()
        return twin

    def _place(self, device: torch.device) -> None:
        self.device, self._backend = place(self.config, device, self._requested_backend)
        self._step_layouts = None

    def _checked_chunk(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if self._storage is None and self._follows_input and isinstance(k, Tensor) and k.device != self.device:
            self._place(k.device)
        k = checked_tensor("k", k, self.config.key_dim, self.config, self.device)
        v = checked_tensor("v", v, self.config.value_dim, self.config, self.device)
        check_chunk(k, v, self.config)
        return k, v

    def _checked_queries(self, q: Tensor, k: Tensor | None) -> Tensor:
        q = checked_tensor("q", q, self.config.key_dim, self.config, self.device)
        check_queries(q, k, self.config)
        return q

    def _usable_storage(self) -> Storage | None:
        if self._torn:
            raise RuntimeError(
                "This cache was interrupted in the middle of a write, so it is incomplete. Make a new one."
            )
        return self._storage

    def _filled_storage(self) -> Storage:
        storage = self._usable_storage()
        if storage is None or not any(self.lengths):
            raise ValueError("The cache is empty. Store tokens with append() or step() first.")
        return storage

    def _storage_for(self, batch: int) -> Storage:
        storage = self._usable_storage()
        if storage is not None and batch == len(storage.table.sequences):
            return storage
        if any(self.lengths):
            raise ValueError(f"The batch has {batch} sequences, but this cache holds {len(self.lengths)}.")
        self._storage = Storage(self.config, self._backend, batch, self.device)
        return self._storage

    def _begin_write(self, storage: Storage, tokens: int, padding: Sequence[int] | None) -> tuple[list[Span], Kernels]:
        sequences, limit = storage.table.sequences, self.config.max_tokens or MAX_TOKENS
        pads = None if padding is None else checked_counts("padding", padding, [tokens] * len(sequences))
        for row, s in enumerate(sequences):
            if (length := s.length + tokens - (pads[row] if pads else 0)) > limit:
                raise ValueError(f"This chunk would make a sequence {length} tokens long, but max_tokens is {limit}.")
        spans = storage.table.write_spans(tokens, pads)
        return spans, storage.kernels_for(spans)

    def _new_output(self, q: Tensor, batch: int, heads: int, tokens: int, padded: bool) -> Tensor:
        out = q.new_empty(batch, heads, tokens, self.config.value_dim)
        return out.zero_() if padded else out


def _layer_format(given: str | KVCacheQuantMethodBase | LayerFormat, dtype: torch.dtype) -> LayerFormat:
    if isinstance(given, LayerFormat):
        return given
    if isinstance(given, KVCacheQuantMethodBase):
        return LayerFormat(given, given)
    if not isinstance(given, str):
        raise TypeError(f"kv_cache_dtype must be a name such as 'pack4', not {given!r}.")
    return LayerFormat.parse(str(dtype).removeprefix("torch.") if given.strip().lower() == "auto" else given)
