"""A worker's view of vLLM's blocks: where each layer's parts lie, and each forward pass as `Step`s.

A block of several pages is cut into as many slices, and each slice has one page of every layer in the group. So a
layer's pages are evenly spaced, as the kernels need. A ring lies in one piece, and a request's slot is its block.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.utils import torch_utils

from kvpack.backends.call import Span
from kvpack.cache.shared_pages import shared_spans
from kvpack.cache.store import LayerStore, Step
from kvpack.methods.pages import EXACT_ROWS, PAGE_TOKENS, SINK_TOKENS

RING, SINKS = ".kvpack_ring", ".kvpack_sinks"
#: A chunk this long gets a step of its own, in which it can take torch's attention. Shorter ones share one launch.
LONG_CHUNK = 512
#: Sinks are copied in pieces of this many bytes, which divides every exact row, and for this many requests at once.
PIECE, COPIES_AT_ONCE = 32, 16

BlockIds = Sequence[Sequence[int]]  # a request's blocks in each cache group


class Chunk(NamedTuple):
    """One request's tokens in a pass, for the requests that run alone."""

    row: int
    tokens: slice
    length: int
    steps: list[Step]


@dataclass
class Batch:
    """What the layers of one cache group are told. Each list has a step for each group of rings."""

    num_actual_tokens: int
    #: The requests that run together end before this token.
    together: int
    #: How many rows their tokens form. Speculative steps are of equal lengths, and then take fewer launches.
    rows: int
    steps: list[Step]
    chunks: list[Chunk]
    #: All requests as they are after the write, for the layers that read another's cache.
    written: list[Step]
    #: By row, the first and last positions of each image. Gemma 4 clears it, by this name, for its causal layers.
    mm_prefix_range: dict[int, list[tuple[int, int]]] | None


@dataclass
class _Buffers:
    """The addresses that captured graphs read. The target model and a draft model each have their own."""

    spans: Tensor  # int32 [before and after the write, ring groups, requests, 7]
    tables: dict[int, Tensor] = field(default_factory=dict)
    steps: dict[tuple[int, int], list[list[Step]]] = field(default_factory=dict)


class Pool:
    """Made anew whenever vLLM allocates a cache. `stores` has the layers that own one, as yet without memory."""

    def __init__(self, runner: Any, stores: Mapping[str, LayerStore], shares: bool) -> None:
        config = runner.kv_cache_config
        self.device, self.drafts, self.shares = runner.device, runner.vllm_config.num_speculative_tokens, shares
        self._group = {name: index for index, group in enumerate(config.kv_cache_groups) for name in group.layer_names}
        context = runner.compilation_config.static_forward_context
        parts = {name: context[name].kv_cache for name in self._group}

        self._ring_groups = sorted({index for name, index in self._group.items() if name.endswith(RING)})
        self._ring_tables = [runner.block_tables.input_block_tables[index] for index in self._ring_groups]
        #: By the block of a request's first ring, the first position that it wrote there.
        self._first_exact = torch.zeros(config.num_blocks, dtype=torch.int32, device=self.device)
        #: Each layer over vLLM's memory, and which of a batch's steps names its rings.
        self.layers: dict[str, tuple[LayerStore, int]] = {}
        for name, store in stores.items():
            ring = self._ring_groups.index(self._group[name + RING]) if name + RING in parts else 0
            self.layers[name] = _placed(store, parts[name], parts.get(name + RING)), ring

        shape = (1 + shares, max(len(self._ring_groups), 1), runner.max_num_reqs, len(Span._fields))
        self._target, self._draft = (_Buffers(self._first_exact.new_zeros(shape)) for _ in range(2))
        self._block_pages = parts[next(iter(stores))].shape[-2] // PAGE_TOKENS
        self._page_in_block = torch.arange(self._block_pages, dtype=torch.int32, device=self.device)
        self._pass: Any = None
        self._batches: dict[int, Batch] = {}
        self._alone: dict[int, Tensor] = {}
        self._map_sinks(parts)

    def batch(self, layer: str, common: Any, draft: bool) -> Batch:
        """`common` is vLLM's `CommonAttentionMetadata`. vLLM asks once for each size of layer in each group."""
        group = self._group[layer]
        if draft:
            self._write_spans(self._draft, common, [])
            return self._batch(self._draft, group, common, {})
        if self._pass is not common.query_start_loc_cpu:  # all of one pass's groups get the same tensor
            self._pass, self._batches = common.query_start_loc_cpu, {}
            self._write_spans(self._target, common, self._ring_tables)
            self._alone = {row: _take_row(self._target.spans[0], row) for row in _rows_alone(common)}
        if group not in self._batches:
            self._batches[group] = self._batch(self._target, group, common, self._alone)
        return self._batches[group]

    def _write_spans(self, buffers: _Buffers, common: Any, ring_tables: list[Tensor]) -> None:
        """A row that pads a graph has no tokens, and a dummy batch reads no past and writes to vLLM's null block."""
        rows = common.num_reqs
        ends, offsets = common.seq_lens[:rows], common.query_start_loc[: rows + 1]
        slots = torch.stack([table[:rows, 0] for table in ring_tables]) if ring_tables else ends.new_zeros(1, rows)
        first_exact = self._first_exact[slots[0]]
        buffers.spans[0, :, :rows] = shared_spans(slots, first_exact, ends - offsets.diff(), offsets, self.drafts)
        if self.shares:
            buffers.spans[1, :, :rows] = shared_spans(slots, first_exact, ends, offsets, self.drafts)

    def _batch(self, buffers: _Buffers, group: int, common: Any, alone: dict[int, Tensor]) -> Batch:
        rows, table = common.num_reqs, self._page_table(buffers, group, common.block_table_tensor[: common.num_reqs])
        if (key := (table.data_ptr(), rows)) not in buffers.steps:
            buffers.steps[key] = [[Step(table, spans[:rows]) for spans in rings] for rings in buffers.spans]
        together, chunks = common.num_actual_tokens, []
        for row, spans in sorted(alone.items(), reverse=True):
            first, last = common.query_start_loc_cpu[row : row + 2].tolist()
            length = int(common.seq_lens_cpu_upper_bound[row]) - (last - first)  # exact, for a prompt
            known = [Span(0, 0, length, 0, 0, 0, last - first)]  # torch's attention needs only the place and the sizes
            steps = [Step(table[row : row + 1], ring, known) for ring in spans]
            chunks.append(Chunk(row, slice(first, last), length, steps))
            together = first if last == together else together
        steps, written = buffers.steps[key][0], buffers.steps[key][-1]
        even = rows if not chunks and together == rows * common.max_query_len else 1
        return Batch(common.num_actual_tokens, together, even, steps, chunks, written, common.mm_req_doc_ranges)

    def _page_table(self, buffers: _Buffers, group: int, blocks: Tensor) -> Tensor:
        if self._block_pages == 1:
            return blocks
        if group not in buffers.tables:
            buffers.tables[group] = blocks.new_zeros(buffers.spans.shape[2], blocks.shape[1], self._block_pages)
        pages = buffers.tables[group][: len(blocks)]
        return torch.add(self._page_in_block, blocks[..., None], alpha=self._block_pages, out=pages).flatten(1)

    def admit(self, requests: Sequence[tuple[BlockIds, int]]) -> None:
        """New or resumed requests, each with the tokens of its prefix hit. No span reaches a ring's former rows."""
        if self._ring_groups and requests:
            rows = [(blocks[self._ring_groups[0]][0], hit & -PAGE_TOKENS) for blocks, hit in requests]
            slots, first_exact = self._upload(rows).T
            self._first_exact[slots] = first_exact.int()
            self._copy_sinks([blocks for blocks, hit in requests if hit], self._in_sinks, self._in_rings)

    def save_sinks(self, requests: Sequence[BlockIds]) -> None:
        self._copy_sinks(requests, self._in_rings, self._in_sinks)

    def _map_sinks(self, parts: Mapping[str, Tensor]) -> None:
        """Lists each piece of every layer's sinks in both of its places, so that one indexed copy moves them all."""
        in_rings, in_sinks = [torch.zeros(2, 0, dtype=torch.long)], [torch.zeros(2, 0, dtype=torch.long)]
        for name, (store, _) in self.layers.items():
            if name + SINKS in parts:
                ring = torch.cat([_pieces(rows[0, :, :SINK_TOKENS]) for rows in store.slots.values()])
                sinks = _pieces(_slices(parts[name + SINKS])[: self._block_pages])[: len(ring)]
                for found, part, pieces in ((in_rings, RING, ring), (in_sinks, SINKS, sinks)):
                    found.append(torch.stack([torch.full_like(pieces, self._group[name + part]), pieces]))
        #: int64 [2, pieces]: the cache group of each piece, and its place in that group's block.
        self._in_rings, self._in_sinks = (torch.cat(found, 1).to(self.device) for found in (in_rings, in_sinks))
        first = parts[next(iter(self.layers))]
        #: All of the pool, as int64 [blocks, pieces, 4].
        self.blocks = first.as_strided((len(first), first.stride(0)), (first.stride(0), 1), 0).view(torch.long)
        self.blocks = self.blocks.unflatten(1, (-1, PIECE // 8))

    def _copy_sinks(self, requests: Sequence[BlockIds], source: Tensor, target: Tensor) -> None:
        for first in range(0, len(requests) if source.numel() else 0, COPIES_AT_ONCE):
            some = requests[first : first + COPIES_AT_ONCE]
            blocks = self._upload([[group[0] if group else 0 for group in request] for request in some])
            self.blocks[blocks[:, target[0]], target[1]] = self.blocks[blocks[:, source[0]], source[1]]

    def _upload(self, numbers: Sequence[Sequence[int]]) -> Tensor:
        return torch_utils.async_tensor_h2d(numbers, device=self.device, dtype=torch.long)


def ring_bytes(store: LayerStore, rows: int = EXACT_ROWS) -> int:
    return sum(prod(exact.shape[1:]) // EXACT_ROWS * rows * exact.itemsize for exact in store.slots.values())


def _placed(store: LayerStore, pages: Tensor, ring: Tensor | None) -> LayerStore:
    """A copy of the store over vLLM's memory, which the store itself must not keep alive."""
    placed, shapes = copy.copy(store), store.config.block_shapes
    keys, values = _carve(_slices(pages), shapes)
    placed.pages = keys, values
    if ring is not None:
        rows = _carve(ring.flatten(1).view(store.config.dtype), [exact.shape[1:] for exact in store.slots.values()])
        placed.slots = dict(zip(store.slots, rows, strict=True))
    return placed


def _slices(part: Tensor) -> Tensor:
    """vLLM's uint8 [blocks, ..., tokens, bytes] -> [pages, bytes]: this part's place in each slice of each block."""
    pages = part.shape[-2] // PAGE_TOKENS
    shape = (len(part) * pages, PAGE_TOKENS * part.shape[-1])
    return part.as_strided(shape, (part.stride(0) // pages, 1), part.storage_offset() // pages)


def _carve(rows: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    sizes = [prod(shape) for shape in shapes]
    return [part.unflatten(1, shape) for part, shape in zip(rows[:, : sum(sizes)].split(sizes, 1), shapes, strict=True)]


def _pieces(view: Tensor) -> Tensor:
    """Where in its storage each piece of a view lies. Its last axis is dense."""
    places = torch.tensor(view.storage_offset())
    for size, stride in zip(view.shape[:-1], view.stride(), strict=False):
        places = places[..., None] + torch.arange(size) * stride
    return (
        places[..., None] * view.itemsize // PIECE + torch.arange(view.shape[-1] * view.itemsize // PIECE)
    ).flatten()


def _rows_alone(common: Any) -> list[int]:
    """Long chunks, and chunks with part of an image. Neither occurs in a batch that vLLM replays as a whole graph."""
    images = common.mm_req_doc_ranges or {}
    if common.max_query_len < LONG_CHUNK and not any(images.values()):
        return []
    counts = common.query_start_loc_cpu[: common.num_reqs + 1].diff().tolist()
    ends = common.seq_lens_cpu_upper_bound.tolist()
    return [
        row
        for row, (tokens, end) in enumerate(zip(counts, ends, strict=False))
        if tokens >= LONG_CHUNK
        or any(max(first, end - tokens) < min(last, end - 1) for first, last in images.get(row, ()))
    ]


def _take_row(spans: Tensor, row: int) -> Tensor:
    """Empties one request's spans in [rings, requests, 7], and returns them as those of a batch of one."""
    own = spans[:, row : row + 1].clone(memory_format=torch.contiguous_format)
    own[..., Span._fields.index("offset")] = 0
    spans[:, row, Span._fields.index("tokens")] = 0
    return own
