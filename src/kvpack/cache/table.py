"""Which blocks hold each sequence's tokens. Plain bookkeeping, with no tensors."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from kvpack.backends.call import Span
from kvpack.cache.blocks import BlockPool, Blocks
from kvpack.methods import LayerFormat
from kvpack.pages import PAGE_TOKENS, SINK_TOKENS, pages_for, sealed_tokens

NO_BLOCK = -1


@dataclass(slots=True)
class SequenceState:
    """The lasting fields of a `Span`."""

    slot: int
    start: int = 0
    length: int = 0
    sealed: int = 0


class PageTable:
    def __init__(self, pool: BlockPool, layer_format: LayerFormat, batch: int, pages: int = 16) -> None:
        self.pool, self.format = pool, layer_format
        self.sequences = [SequenceState(slot) for slot in range(batch)]
        self.blocks: Blocks = np.full((batch, pages), NO_BLOCK, np.int32)
        self.revision = 0  # rises whenever `blocks` changes
        self._seals = layer_format.keys.exact_rows or layer_format.values.exact_rows
        self._writes_at_once = not (layer_format.keys.exact_rows and layer_format.values.exact_rows)

    def __del__(self) -> None:
        self.pool.abandon(self.blocks)

    def read_spans(self, tokens: int) -> list[Span]:
        """For queries that are each sequence's last `tokens` tokens; a shorter sequence counts as padded."""
        spans = []
        for row, s in enumerate(self.sequences):
            count = min(tokens, s.length)
            spans.append(Span(s.slot, s.start, s.length, s.sealed, s.sealed, (row + 1) * tokens - count, count))
        return spans

    def write_spans(self, tokens: int, padding: list[int] | None) -> list[Span]:
        """Make private blocks ready for a chunk. Until `commit`, the stored tokens are as they were."""
        spans = []
        for row, s in enumerate(self.sequences):
            count = tokens - padding[row] if padding else tokens
            end = s.length + count
            seal_to = max(s.sealed, sealed_tokens(end)) if self._seals else 0
            if seal_to > s.sealed:
                self._own(row, s.sealed, seal_to)
            if self._writes_at_once and count:
                self._own(row, s.length, end)
            spans.append(Span(s.slot, s.start, s.length, s.sealed, seal_to, (row + 1) * tokens - count, count))
        return spans

    def commit(self, spans: list[Span]) -> None:
        for s, span in zip(self.sequences, spans, strict=True):
            s.length, s.sealed = span.length + span.tokens, span.seal_to

    def cut(self, row: int, length: int) -> None:
        """A page that is cut back keeps its codes."""
        s = self.sequences[row]
        s.length, s.start = length, min(s.start, length)
        s.sealed = min(s.sealed, length) if length > SINK_TOKENS else 0
        self._free(row, slice(pages_for(s.length if self._writes_at_once else s.sealed), None))

    def forget(self, row: int, before: int) -> None:
        """Free the whole pages that lie before a position, except those that are still to be sealed."""
        s = self.sequences[row]
        pages = (min(before, s.sealed) if self._seals else before) // PAGE_TOKENS
        if pages * PAGE_TOKENS > s.start:
            self._free(row, slice(s.start // PAGE_TOKENS, pages))
            s.start = pages * PAGE_TOKENS

    def select(self, rows: list[int], slots: list[int]) -> None:
        chosen = self.blocks[rows]
        self.pool.retain(chosen)
        dropped, self.blocks = self.blocks, chosen
        self.pool.release(dropped)
        self.sequences = [replace(self.sequences[row], slot=slot) for row, slot in zip(rows, slots, strict=True)]
        self.revision += 1

    def copy(self) -> PageTable:
        twin = PageTable(self.pool, self.format, 0)
        twin.sequences = [replace(s) for s in self.sequences]
        self.pool.retain(self.blocks)
        twin.blocks = self.blocks.copy()
        return twin

    def held_blocks(self) -> int:
        return len(np.unique(self.blocks[self.blocks != NO_BLOCK]))

    def _own(self, row: int, first: int, last: int) -> None:
        begin, end = first // PAGE_TOKENS, pages_for(last)
        if end > self.blocks.shape[1]:
            room = max(end, 2 * self.blocks.shape[1]) - self.blocks.shape[1]
            self.blocks = np.pad(self.blocks, ((0, 0), (0, room)), constant_values=NO_BLOCK)
        for page in range(begin, end):
            block = self.blocks.item(row, page)
            if block == NO_BLOCK:
                self.revision += 1
                self.blocks[row, page:end] = self.pool.allocate(end - page)
                return
            if (private := self.pool.make_private(block)) != block:
                self.revision += 1
                self.blocks[row, page] = private

    def _free(self, row: int, pages: slice) -> None:
        freed = self.blocks[row, pages].copy()
        if (freed != NO_BLOCK).any():
            self.revision += 1
            self.blocks[row, pages] = NO_BLOCK
            self.pool.release(freed)
