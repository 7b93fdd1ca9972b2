"""The cache of a whole model. A forward pass is `begin` once, `run` for each layer, and `commit` once.

Only `begin` and `commit` keep books. In between, a layer is one call into its kernels, which read lengths and block
numbers from tensors that keep their addresses. So that part can be compiled, or captured in a CUDA graph.
"""

from __future__ import annotations

import copy
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from kvpack.backends.call import AttentionOptions, Span
from kvpack.backends.page_io import PAGES_AT_ONCE, SequenceRows
from kvpack.backends.selection import Backend
from kvpack.cache.blocks import BlockPool
from kvpack.cache.checks import MAX_TOKENS, check_reading
from kvpack.cache.config import LayerConfig
from kvpack.cache.drift import is_one_plain_page, review_keys
from kvpack.cache.store import LayerStore, Step
from kvpack.cache.table import PageTable, Paging, SequenceState, TableStep
from kvpack.methods.pages import PAGE_TOKENS, RING_TOKENS, SINK_TOKENS, Side, exact_rows_for, pages_for, sealed_tokens

INTERRUPTED = "This cache was interrupted in the middle of a change, so it is incomplete. Reset it or make a new one."


class ModelCache:
    """Sequences are rows, which `select` adds, removes, repeats and reorders. Callers check shapes and counts.

    `layers` says how each layer is paged. Its shape, device and backend may wait for `open`. `max_tokens` allocates
    that many tokens for each sequence at once, and refuses more.
    """

    def __init__(self, layers: Mapping[int, Paging], max_tokens: int | None = None) -> None:
        # Re-entrant, because Ctrl-C can arrive between the end of a block and its release of the lock.
        self.max_tokens, self.lock = max_tokens, threading.RLock()
        tables = {paging: PageTable(BlockPool(self.lock, bool(max_tokens)), paging) for paging in {*layers.values()}}
        self.tables = list(tables.values())
        self.table_of = {layer: tables[paging] for layer, paging in layers.items()}
        self.stores: dict[int, LayerStore] = {}
        self.sequences: list[SequenceState] = []
        #: The layers that have stored this pass's tokens.
        self.written: set[int] = set()
        #: Rises whenever the sequences change, or a pass is planned.
        self.revision = 0
        self._broken = False  # set around whatever an interruption would leave half done
        self._slots = 0
        self._spans: list[Span] = []
        self._room = 0  # the exact rows have room for a sequence of this length
        self._unreviewed: set[int] = set()  # the layers that have yet to look at the keys that this pass seals

    def open(self, config: LayerConfig, backend: Backend, device: torch.device) -> LayerStore:
        """Give a layer its memory or, if it has some, move that to `device`."""
        earlier, table = self.stores.get(config.layer), self.table_of[config.layer]
        compact = device.type == "cpu" and backend.device_type != "cuda"
        store = LayerStore(earlier.config if earlier else config, backend, device, self._slots, compact=compact)
        store.make_room(self._room)
        with self.lock:
            store.pages = table.pool.pages(config, device)
            if earlier:
                store.fill_slots(earlier.full_slots())
                table.forget_steps()
            self.stores[config.layer] = store
        return store

    def begin(self, counts: Sequence[int], tokens: int | None = None) -> None:
        """Plan a pass that adds `counts` tokens to the sequences. Until a layer runs, nothing has changed.

        Its tensors have a row of `tokens` for each sequence, padded on the left. Without `tokens`, they have one row
        with the sequences end to end.
        """
        if self._broken or self.written:
            raise RuntimeError(INTERRUPTED)
        spans, total, seals, limit = [], 0, False, self.max_tokens or MAX_TOKENS
        for row, s in enumerate(self.sequences):
            count = counts[row]
            if (end := s.length + count) > limit:
                raise ValueError(f"This chunk would make a sequence {end} tokens long, but max_tokens is {limit}.")
            offset = (row + 1) * tokens - count if tokens else total
            seal_to = max(s.sealed, sealed_tokens(end))
            spans.append(Span(s.slot, 0, s.length, s.sealed, seal_to, offset, count))
            seals |= seal_to > s.sealed
            if self._room < RING_TOKENS and end > self._room:
                self.make_room(end)
            total += count
        with self.lock:
            for table in self.tables:
                table.plan(spans, total < (tokens or 0) * len(spans))
        self._spans, self._unreviewed = spans, set(self.table_of if seals else ())
        self.revision += 1

    def run(
        self,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        options: AttentionOptions,
        mask: Tensor | None = None,
        selected: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """A layer's attention to its past and to this exact chunk, which it then stores."""
        store, table = self.stores[layer], self.table_of[layer]
        with self.lock:
            if layer in self._unreviewed:
                self._review(layer, self._spans, k, q)
            step = (table.moves == table.pool.moves and table.steps.get(store.device)) or self._step(layer)
            self._broken = True
            try:
                out = store.run(step, q, k, v, options, mask, out, selected)
            except BaseException:
                self._broken = store.writing
                raise
            self.written.add(layer)
            self._broken = store.writing = False
        return out

    def run_by_token(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, selected: Tensor | None = None
    ) -> Tensor:
        """Like `run` on a padded batch, but each token sees the earlier ones as they are stored, as in decoding."""
        store, tokens = self.stores[layer], q.shape[2]
        out = q.new_zeros(*q.shape[:3], store.config.output_dim)
        with self._writing(layer):
            for token in range(tokens):
                spans = []
                for row, span in enumerate(self._spans):
                    before = span.length + token - (tokens - span.tokens)
                    length, end = max(before, span.length), max(before + 1, span.length)
                    sealed, seal_to = (max(span.sealed, sealed_tokens(n)) for n in (length, end))
                    spans.append(Span(span.slot, 0, length, sealed, seal_to, row, end - length))
                one = slice(token, token + 1)
                self._review(layer, spans, k[:, :, one], q[:, :, one])
                step, chosen = self._side_step(layer, spans), None if selected is None else selected[:, one]
                store.run(step, q[:, :, one], k[:, :, one], v[:, :, one], options, None, out[:, :, one], chosen)
        return out

    def append(self, layer: int, k: Tensor, v: Tensor, q: Tensor | None = None) -> None:
        """In place of `run`: store without attending. With the queries, the bytes are those that `run` would leave."""
        with self._writing(layer):
            if k.shape[2]:
                self._review(layer, self._spans, k, q)
                self.stores[layer].append(self._step(layer), k, v, q)

    def commit(self) -> None:
        self._broken = True
        self.revision += 1
        for s, span in zip(self.sequences, self._spans, strict=True):
            s.length, s.sealed = span.length + span.tokens, span.seal_to
        self.written.clear()
        self._broken = False

    def bind(self, reading_tokens: int = 0) -> list[Step]:
        """Do now whatever `run`, and `attend` of that many tokens, would do on the host. Returns the steps in use."""
        steps: list[Step] = []
        with self.lock:
            for layer in self._unreviewed & self.stores.keys():
                self._review(layer, self._spans, None, None)
            for layer, store in self.stores.items():
                steps.append(self._step(layer))
                store.bind(steps[-1])
                if reading_tokens:
                    steps.append(self._reading_step(layer, reading_tokens, self._after_pass()))
                    store.bind(steps[-1])
        return steps

    def attend(self, layer: int, q: Tensor, options: AttentionOptions, selected: Tensor | None = None) -> Tensor:
        """Attention of queries that are each sequence's last tokens. A shorter sequence counts as padded."""
        store, table = self.stores[layer], self.table_of[layer]
        with self.lock:
            reads = q.shape, self.revision, layer in self.written, self._broken, table.revision, table.pool.moves
            if (step := table.side_steps.get(store.device)) is None or step.reads != reads:
                held = self.held_by(layer)
                check_reading(q.shape, store.config, [s.length for s in held])
                step = self._reading_step(layer, q.shape[2], held)
                step.reads = reads
            return store.attend(step, q, options, selected)

    def read(self, layer: int, side: Side, dtype: torch.dtype) -> Tensor:
        """Every kept token, with shorter sequences padded by zeros on the left."""
        store, largest = self.stores[layer], torch.finfo(dtype).max
        width = store.config.key_dim if side == "keys" else store.config.value_dim
        with self.lock:
            step = self._reading_step(layer, 0, self.held_by(layer))
            kv, spans = store.paged(step), step.host_spans or []
            longest = max(span.length - span.start for span in spans)
            rows = torch.zeros(len(spans), store.config.kv_heads, longest, width, dtype=dtype, device=store.device)
            for index, span in enumerate(spans):
                stored, shift = SequenceRows(kv, index, span, side), longest - span.length
                for first in range(span.start, span.length, PAGES_AT_ONCE * PAGE_TOKENS):
                    last = min(first + PAGES_AT_ONCE * PAGE_TOKENS, span.length)
                    # Rounding can carry a large value past float16's range.
                    rows[index, :, first + shift : last + shift] = stored.read(first, last).clamp(-largest, largest)
        return rows

    def held_by(self, layer: int) -> list[SequenceState]:
        """The sequences as this layer has them, which in the middle of a pass depends on whether it has run."""
        if self._broken:
            raise RuntimeError(INTERRUPTED)
        return self._after_pass() if layer in self.written else self.sequences

    def nbytes(self, layer: int | None = None) -> int:
        """All memory held, by one layer or by all. Shared pages count once."""
        with self.lock:
            held = {table: table.held_blocks() for table in self.tables}
            total = sum(table.blocks.nbytes for table in self.tables) if layer is None else 0
            for index in self.stores if layer is None else [layer]:
                store, table = self.stores[index], self.table_of[index]
                total += table.pool.nbytes(index, held[table])
                total += sum(tensor.nbytes for tensor in (*store.slots.values(), *(store.frozen or ())))
        return total

    def check_whole(self) -> None:
        if self._broken or self.written:
            raise RuntimeError(INTERRUPTED)

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Whatever interrupts this block leaves the cache refusing."""
        self.check_whole()
        self._broken = True
        self.revision += 1
        with self.lock:
            yield
        self._broken = False

    def select(self, rows: Sequence[int | None]) -> None:
        """Make the batch these rows of the present one. Repeats share their pages, and None is a new sequence."""
        with self.changing():
            slots = self._assign_slots([None if row is None else self.sequences[row].slot for row in rows])
            for table in self.tables:
                table.select(rows)
            self.sequences = [
                SequenceState(slot) if row is None else replace(self.sequences[row], slot=slot)
                for row, slot in zip(rows, slots, strict=True)
            ]
        if self.max_tokens:
            self.reserve(self.max_tokens)

    def reserve(self, tokens: int) -> None:
        """Make room for every sequence to reach this length, so that nothing moves until then."""
        self.make_room(tokens)
        with self.lock:
            for table in self.tables:
                table.widen(pages := pages_for(tokens))
                if (window := table.paging.window) is not None:
                    pages = min(pages, pages_for(window) + 2)
                table.pool.reserve(pages * len(self.sequences) - table.held_blocks())

    def make_room(self, tokens: int) -> None:
        """In the exact rows, for a sequence of this length."""
        if (room := exact_rows_for(tokens) - SINK_TOKENS) > self._room:
            with self.lock:
                for store in self.stores.values():
                    store.make_room(tokens)
            self._room = room

    def droppable(self, row: int, tokens: int) -> bool:
        """Whether every window would be whole without a sequence's last tokens."""
        left = self.sequences[row].length - tokens
        return not tokens or not any(
            table.starts[row] and 0 < left < table.starts[row] + table.kept for table in self.tables
        )

    def drop_last(self, counts: Sequence[int]) -> None:
        """What is kept is not rounded again."""
        with self.changing():
            for row, (s, count) in enumerate(zip(self.sequences, counts, strict=True)):
                s.length -= count
                s.sealed = min(s.sealed, s.length) if s.length > SINK_TOKENS else 0
                for table in self.tables:
                    table.cut(row, s)
                for store in () if s.length else self.stores.values():
                    store.reset_statistics(s.slot)

    def slide_windows(self, slack: int = 0) -> None:
        """Free the pages that have left their layers' windows by more than `slack` tokens."""
        with self.lock:
            for table in self.tables:
                if table.paging.window is not None:
                    table.keep_last(self.sequences, table.paging.window, slack)

    def copy(self) -> ModelCache:
        """The copy shares the pages, until either side writes to one."""
        self.check_whole()
        twin = copy.copy(self)
        with self.lock, torch.inference_mode(False):
            tables = {table: table.copy() for table in self.tables}
            twin.stores = {layer: copy.copy(store) for layer, store in self.stores.items()}
            for store in twin.stores.values():
                store.slots = {name: tensor.clone() for name, tensor in store.slots.items()}
        twin.tables = list(tables.values())
        twin.table_of = {layer: tables[table] for layer, table in self.table_of.items()}
        twin.sequences, twin.written, twin._unreviewed = [replace(s) for s in self.sequences], set(), set()
        return twin

    @contextmanager
    def _writing(self, layer: int) -> Iterator[None]:
        store = self.stores[layer]
        with self.lock:
            store.bind(self._step(layer))
            self._broken = True
            yield
            self.written.add(layer)
            self._broken = store.writing = False

    def _review(self, layer: int, spans: list[Span], k: Tensor | None, q: Tensor | None) -> None:
        """Make a layer fit for the keys that it is about to seal. This waits for the device."""
        store, table, was_broken = self.stores[layer], self.table_of[layer], self._broken
        self._unreviewed.discard(layer)
        for row, span in enumerate(table.own_spans(spans) if store.config.format.keys.statistics else ()):
            if "offsets" in store.slots:
                store.offset_keys(table.blocks.shape[1])
            if span.seal_to == span.sealed or is_one_plain_page(store, self._step(layer), span):
                continue
            balances, needs_offsets = review_keys(store, self._keys(layer, row, span), k, q)
            self._broken = True
            if needs_offsets:
                store.offset_keys(table.blocks.shape[1])
                table.forget_steps()
            if balances and (span.sealed or store.frozen):
                store.thaw()
                table.own(row, span.start, span.sealed)
                table.forget_steps()
            for head, balance in balances.items():
                self._keys(layer, row, span).rebalance(head, balance)
            self._broken = was_broken

    def _keys(self, layer: int, row: int, span: Span) -> SequenceRows:
        return SequenceRows(self.stores[layer].paged(self._step(layer)), row, span, "keys")

    def _after_pass(self) -> list[SequenceState]:
        return [SequenceState(span.slot, span.length + span.tokens, span.seal_to) for span in self._spans]

    def _step(self, layer: int) -> Step:
        table, device = self._located(layer), self.stores[layer].device
        if device not in table.steps:
            step = TableStep(table.blocks, device)
            step.write(*table.planned, table)
            table.steps[device] = step
        return table.steps[device]

    def _side_step(self, layer: int, spans: list[Span], padded: bool = False) -> TableStep:
        table, device = self._located(layer), self.stores[layer].device
        if device not in table.side_steps:
            table.side_steps[device] = TableStep(table.blocks, device)
        table.side_steps[device].write(table.own_spans(spans), padded, table)
        return table.side_steps[device]

    def _reading_step(self, layer: int, tokens: int, sequences: list[SequenceState]) -> TableStep:
        spans, padded = [], False
        for row, s in enumerate(sequences):
            count = min(tokens, s.length)
            spans.append(Span(s.slot, 0, s.length, s.sealed, s.sealed, (row + 1) * tokens - count, count))
            padded |= count < tokens
        return self._side_step(layer, spans, padded)

    def _located(self, layer: int) -> PageTable:
        """A layer's table, once its layers know where their pages are now. A copy of this cache can move them too."""
        table = self.table_of[layer]
        if table.moves != table.pool.moves or not (table.steps or table.side_steps):
            for index, store in self.stores.items():
                if self.table_of[index] is table:
                    store.pages = table.pool.pages(store.config, store.device)
            table.forget_steps()
        return table

    def _assign_slots(self, sources: list[int | None]) -> list[int]:
        """For sequences that continue those in `sources`. Only repeats are copied, unless the slots must be resized."""
        if not self._slots // 2 < len(sources) <= self._slots:
            with torch.inference_mode(False):
                for store in self.stores.values():
                    store.slots = {name: _gathered(tensor, sources) for name, tensor in store.slots.items()}
            for table in self.tables:
                table.forget_steps()
            self._slots = len(sources)
            sources = [None if source is None else slot for slot, source in enumerate(sources)]
        unused = sorted(set(range(self._slots)) - set(sources), reverse=True)
        slots: list[int] = []
        for source in sources:
            slots.append(unused.pop() if source is None or source in slots else source)
            for store in () if slots[-1] == source else self.stores.values():
                if source is None:
                    store.reset_statistics(slots[-1])
                else:
                    for tensor in store.slots.values():
                        tensor[slots[-1]] = tensor[source]
        return slots


def _gathered(tensor: Tensor, rows: list[int | None]) -> Tensor:
    gathered = tensor.new_zeros(len(rows), *tensor.shape[1:])
    for row, source in enumerate(rows):
        if source is not None:
            gathered[row] = tensor[source]
    return gathered
