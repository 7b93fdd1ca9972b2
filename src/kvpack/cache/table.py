"""Which blocks hold each sequence's tokens, for all the layers that fill and free their pages alike."""

from __future__ import annotations

import copy
import struct
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvpack.backends.call import Span
from kvpack.cache.blocks import BlockPool, Blocks
from kvpack.cache.store import Step
from kvpack.methods import LayerFormat
from kvpack.methods.pages import PAGE_TOKENS, pages_for

NO_BLOCK = -1
FIRST_WIDTH = 16  # pages
SPAN = struct.Struct(f"{len(Span._fields)}i")  # writes a row in a third of numpy's time


@dataclass(slots=True)
class SequenceState:
    """The fields of a `Span` that last, and that all layers have in common."""

    slot: int
    length: int = 0
    sealed: int = 0


class Paging(NamedTuple):
    """Layers that agree in this share a table."""

    seals: bool  # a side has exact rows, and gets a page when that leaves them
    writes_at_once: bool  # a side has none, and needs a page for each new token
    window: int | None

    @classmethod
    def of(cls, layer_format: LayerFormat | None, window: int | None = None) -> Paging:
        """A format of None is unquantized."""
        exact = (layer_format.keys.exact_rows, layer_format.values.exact_rows) if layer_format else (False,)
        return cls(any(exact), not all(exact), window)


class TableStep(Step):
    """A step that the host plans. On a CPU the kernels read the host's own arrays; elsewhere changes are uploaded."""

    #: What a reading was planned for, so that the next one like it needs no planning.
    reads: object = None

    def __init__(self, blocks: Blocks, device: torch.device) -> None:
        self._bytes = bytearray(len(blocks) * SPAN.size)
        self._rows = np.frombuffer(self._bytes, np.int32).reshape(-1, len(Span._fields))
        self._uploads, self._revision = device.type != "cpu", -1
        with torch.inference_mode(False):
            shared = torch.from_numpy(blocks), torch.from_numpy(self._rows)
            table, spans = (torch.zeros_like(x, device=device) if self._uploads else x for x in shared)
        super().__init__(table, spans)

    def write(self, spans: list[Span], padded: bool, table: PageTable) -> None:
        for row, span in enumerate(spans):
            SPAN.pack_into(self._bytes, row * SPAN.size, *span)
        if self._uploads:
            if spans != self.host_spans:
                _upload(self.spans, self._rows)
            if self._revision != table.revision:
                _upload(self.block_table, table.blocks)
                self._revision = table.revision
        self.host_spans, self.padded, self.reads = spans, padded, None


class PageTable:
    """A row for each sequence. Hold the pool's lock around every use."""

    def __init__(self, pool: BlockPool, paging: Paging) -> None:
        self.pool, self.paging = pool, paging
        self.blocks: Blocks = np.full((0, FIRST_WIDTH), NO_BLOCK, np.int32)
        self.revision = 0  # rises whenever `blocks` changes
        #: For each sequence, how many of its first tokens have been freed.
        self.starts: list[int] = []
        #: The tokens that freeing was last asked to leave.
        self.kept = 0
        #: The spans of the forward pass that was last planned, and whether it has padding.
        self.planned: tuple[list[Span], bool] = [], False
        #: By device: the step of that pass, and a second one for whatever happens in between.
        self.steps: dict[torch.device, TableStep] = {}
        self.side_steps: dict[torch.device, TableStep] = {}
        self.moves = pool.moves  # when those were made

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_exiting():  # by then the modules' globals may be gone, so the test is held as a default
            self.pool.abandon(self.blocks)

    def plan(self, spans: list[Span], padded: bool) -> None:
        """Make private blocks ready for a pass. The stored tokens stay as they are."""
        seals, writes_at_once, _ = self.paging
        if not seals or any(self.starts):
            spans = self.own_spans(spans)
        for row, (_, _, length, sealed, seal_to, _, tokens) in enumerate(spans):
            if seal_to > sealed:
                self.own(row, sealed, seal_to)
            if writes_at_once and tokens:
                self.own(row, length, length + tokens)
        self.planned = spans, padded
        for step in self.steps.values():
            step.write(spans, padded, self)

    def own_spans(self, spans: list[Span]) -> list[Span]:
        """With this table's starts, and with no sealing if its layers have no exact rows."""
        seals = self.paging.seals
        return [
            Span(slot, start, length, sealed * seals, seal_to * seals, offset, tokens)
            for (slot, _, length, sealed, seal_to, offset, tokens), start in zip(spans, self.starts, strict=True)
        ]

    def forget_steps(self) -> None:
        self.steps, self.side_steps, self.moves = {}, {}, self.pool.moves

    def stored_pages(self, row: int, s: SequenceState) -> slice:
        return slice(self.starts[row] // PAGE_TOKENS, pages_for(s.length if self.paging.writes_at_once else s.sealed))

    def cut(self, row: int, s: SequenceState) -> None:
        """After the sequence has been shortened. A page that is cut back keeps its codes."""
        self.starts[row] = min(self.starts[row], s.length)
        self._free(row, slice(self.stored_pages(row, s).stop, None))

    def keep_last(self, sequences: list[SequenceState], tokens: int, slack: int = 0) -> None:
        """Free the whole pages before each sequence's last tokens, except those that are still to be sealed."""
        self.kept = tokens
        for row, s in enumerate(sequences):
            pages = min(s.length - tokens - slack, s.sealed if self.paging.seals else s.length) // PAGE_TOKENS
            if pages * PAGE_TOKENS > (start := self.starts[row]):
                self.starts[row] = pages * PAGE_TOKENS
                self._free(row, slice(start // PAGE_TOKENS, pages))

    def select(self, rows: Sequence[int | None]) -> None:
        """None is a new row."""
        empty = np.full(self.blocks.shape[1], NO_BLOCK, np.int32)
        chosen = np.array([empty if row is None else self.blocks[row] for row in rows], np.int32)
        dropped = self.blocks.copy()
        self.pool.retain(chosen)
        self.set_blocks(chosen.reshape(len(rows), len(empty)))
        self.pool.release(dropped)
        self.starts = [0 if row is None else self.starts[row] for row in rows]

    def set_blocks(self, blocks: Blocks) -> None:
        self.revision += 1
        if blocks.shape == self.blocks.shape:
            self.blocks[:] = blocks
        else:
            self.forget_steps()
            self.blocks = blocks

    def widen(self, pages: int) -> None:
        if (room := pages - self.blocks.shape[1]) > 0:
            self.set_blocks(np.pad(self.blocks, ((0, 0), (0, room)), constant_values=NO_BLOCK))

    def copy(self) -> PageTable:
        self.pool.retain(self.blocks)
        twin = copy.copy(self)
        twin.blocks, twin.starts = self.blocks.copy(), list(self.starts)
        twin.forget_steps()
        return twin

    def held_blocks(self) -> int:
        return len(np.unique(self.blocks[self.blocks != NO_BLOCK]))

    def own(self, row: int, first: int, last: int) -> None:
        """Give a sequence blocks for these tokens that no other shares."""
        begin, end = first // PAGE_TOKENS, -(-last // PAGE_TOKENS)
        if end > self.blocks.shape[1]:
            self.widen(max(end, 2 * self.blocks.shape[1]))
        for page in range(begin, end):
            block = self.blocks.item(row, page)
            if block == NO_BLOCK:
                self.revision += 1
                self.blocks[row, page:end] = self.pool.allocate(end - page)
                return
            if self.pool.references.item(block) > 1:
                self.revision += 1
                self.blocks[row, page] = self.pool.duplicate(block)
                self.pool.release(np.array([block], np.int32))

    def _free(self, row: int, pages: slice) -> None:
        freed = self.blocks[row, pages].copy()
        if (freed != NO_BLOCK).any():
            self.revision += 1
            self.blocks[row, pages] = NO_BLOCK
            self.pool.release(freed)


def _upload(target: Tensor, numbers: np.ndarray) -> None:
    """The host never waits for a GPU here, and may change `numbers` at once: torch keeps the pinned copy until used."""
    source = torch.from_numpy(numbers)
    if not target.is_cuda:
        target.copy_(source)
    elif torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "A cache counts its tokens and pages on the host, so a CUDA graph would replay this call at today's "
            "length. Capture a model inside PackedCache.graph_step(), or the backend's own step."
        )
    else:
        target.copy_(source.pin_memory(), non_blocking=True)
