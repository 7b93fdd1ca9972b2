"""All the memory of one batch of sequences, and its form as a kernel call."""

from __future__ import annotations

import copy
import struct

import numpy as np
import torch
from torch import Tensor

from kvpack.backends.call import Kernels, PagedKV, Pool, Span
from kvpack.backends.page_io import PAGES_AT_ONCE, SequenceRows
from kvpack.backends.selection import Backend
from kvpack.cache.blocks import BlockPool
from kvpack.cache.config import LayerConfig
from kvpack.cache.slots import Slots
from kvpack.cache.table import PageTable
from kvpack.pages import PAGE_TOKENS, Side, pages_for

SPAN = struct.Struct(f"{len(Span._fields)}i")  # writes a row in a third of numpy's time


class Storage:
    """Hold `pool.lock` around every use."""

    # Set by `_bind`.
    kv: PagedKV
    _kernels: Kernels
    _revision: int  # of the page table, when it was last uploaded
    _uploaded: list[Span]

    def __init__(self, config: LayerConfig, backend: Backend, batch: int, device: torch.device) -> None:
        self.config, self.backend, self.device = config, backend, device
        self._on_device = device.type != "cpu"
        pages = pages_for(config.max_tokens or 0)
        page_bytes = (
            config.format.keys.page_bytes(config.key_dim, "keys"),
            config.format.values.page_bytes(config.value_dim, "values"),
        )
        self.pool = BlockPool(config.kv_heads, page_bytes, device, preallocate=batch * pages)
        self.table = PageTable(self.pool, config.format, batch, max(pages, 16))
        self.slots = Slots(config, batch, device)
        self._scales = [scale.to(device) for scale in config.static_scales()]
        self._bind()

    @property
    def nbytes(self) -> int:
        blocks = self.table.held_blocks() + self.pool.spare_blocks()
        return blocks * self.pool.block_bytes + self.slots.nbytes + self.table.blocks.nbytes

    def kernels_for(self, spans: list[Span]) -> Kernels:
        """Bring `kv` up to date. Binding is rare, and a decode step only rewrites the spans."""
        kv = self.kv
        if kv.keys.pages is not self.pool.keys.blocks or kv.values.pages is not self.pool.values.blocks:
            self._bind()
        elif self._revision != self.table.revision:
            if kv.block_table.shape == self.table.blocks.shape:
                _upload(kv.block_table, self.table.blocks)
                self._revision = self.table.revision
            else:
                self._bind()
        for row, span in enumerate(spans):
            SPAN.pack_into(self._span_bytes, row * SPAN.size, *span)
        if self._on_device and spans != self._uploaded:
            _upload(self.kv.sequences, self._spans)
            self._uploaded = spans
        return self._kernels

    def read(self, side: Side, dtype: torch.dtype) -> Tensor:
        """Every kept token, with shorter sequences padded by zeros on the left."""
        spans = self.table.read_spans(0)
        self.kernels_for(spans)
        longest = max(span.length - span.start for span in spans)
        width = self.config.key_dim if side == "keys" else self.config.value_dim
        rows = torch.zeros(len(spans), self.config.kv_heads, longest, width, dtype=dtype, device=self.device)
        largest = torch.finfo(dtype).max
        for index, span in enumerate(spans):
            stored, shift = SequenceRows(self.kv, index, span, side), longest - span.length
            for first in range(span.start, span.length, PAGES_AT_ONCE * PAGE_TOKENS):
                last = min(first + PAGES_AT_ONCE * PAGE_TOKENS, span.length)
                # Rounding can carry a large value past float16's range.
                rows[index, :, first + shift : last + shift] = stored.read(first, last).clamp(-largest, largest)
        return rows

    def select(self, rows: list[int]) -> None:
        sequences = self.table.sequences
        self.table.select(rows, self.slots.select([sequences[row].slot for row in rows], len(sequences)))
        if len(rows) != len(sequences):
            self._bind()

    def copy(self) -> Storage:
        twin = copy.copy(self)
        twin.slots = copy.copy(self.slots)
        with torch.inference_mode(False):
            twin.slots.tensors = {name: tensor.clone() for name, tensor in self.slots.tensors.items()}
        twin.table = self.table.copy()
        twin._bind()
        return twin

    def _bind(self) -> None:
        config, held = self.config, self.slots.tensors
        key_scale, value_scale = self._scales
        self._span_bytes = bytearray(len(self.table.sequences) * SPAN.size)
        self._spans = np.frombuffer(self._span_bytes, np.int32).reshape(-1, len(Span._fields))
        self._uploaded = []
        with torch.inference_mode(False):
            table = torch.empty(self.table.blocks.shape, dtype=torch.int32, device=self.device)
            _upload(table, self.table.blocks)
            spans = torch.from_numpy(self._spans)  # on a CPU, the kernels read the very same memory
            self.kv = PagedKV(
                keys=Pool(config.format.keys, config.key_dim, self.pool.keys.blocks, key_scale, held.get("keys")),
                values=Pool(
                    config.format.values, config.value_dim, self.pool.values.blocks, value_scale, held.get("values")
                ),
                block_table=table,
                sequences=spans if table.is_cpu else torch.zeros_like(spans, device=self.device),
                balance=held.get("balance"),
                moment=held.get("moment"),
                layer=config.layer,
            )
        self._kernels = self.backend.bind(self.kv)
        self._revision = self.table.revision


def _upload(target: Tensor, numbers: np.ndarray) -> None:
    """The host never waits for a GPU here, and may change `numbers` at once: torch keeps the pinned copy until used."""
    source = torch.from_numpy(numbers)
    if not target.is_cuda:
        target.copy_(source)
    elif torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "A LayerCache counts its tokens and pages on the host, so a CUDA graph would replay this call at today's "
            "length. Capture a repeated attend(), or the backend's own step, as docs/gpu.md shows."
        )
    else:
        target.copy_(source.pin_memory(), non_blocking=True)
