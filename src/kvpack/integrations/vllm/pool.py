"""A worker's view of vLLM's blocks: where each layer's parts lie, and whose they are in each forward pass.

A block of several pages is cut into as many slices, and each slice has one page of every layer in the group. So a
layer's pages are evenly spaced, as the kernels need. A ring lies in one piece, and a request's slot is its block.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d

from kvpack.methods.pages import PAGE_TOKENS, SINK_TOKENS
from kvpack.served import Arrival, Call, Place, ServedCache

RING, SINKS = ".kvpack_ring", ".kvpack_sinks"
#: Sinks are copied in pieces of this many bytes, which divides every exact row, and for this many requests at once.
PIECE, COPIES_AT_ONCE = 32, 16

BlockIds = Sequence[Sequence[int]]  # a request's blocks in each cache group


class Pool:
    """One model's layers, the target's or a draft's. `names` has vLLM's name for each that is on this worker."""

    def __init__(self, runner: Any, cache: ServedCache, names: Mapping[int, str]) -> None:
        self.runner, self.cache, self._names = runner, cache, names
        #: All of vLLM's memory, as int64 [blocks, pieces, 4], once the layers lie in it.
        self.blocks: Tensor | None = None

    def place(self) -> Tensor:
        """On first use, and again whenever vLLM has allocated its cache anew."""
        if self.blocks is not None:
            return self.blocks
        runner, config = self.runner, self.runner.kv_cache_config
        group = {name: index for index, each in enumerate(config.kv_cache_groups) for name in each.layer_names}
        parts = {name: runner.compilation_config.static_forward_context[name].kv_cache for name in group}
        self._tables = sorted({group[name] for name in self._names.values()})
        self._rings = sorted({group[name + RING] for name in self._names.values() if name + RING in group})
        places = {}
        for index, name in self._names.items():
            places[index] = Place(_slices(parts[name]), None, self._tables.index(group[name]))
            if name + RING in group:
                ring = self._rings.index(group[name + RING])
                places[index] = places[index]._replace(exact=parts[name + RING].flatten(1), ring=ring)
        first = parts[next(iter(self._names.values()))]
        tokens, self._pass = first.shape[-2], None
        self._page_in_block = torch.arange(tokens // PAGE_TOKENS, dtype=torch.int32, device=runner.device)
        widest = max(runner.block_tables.input_block_tables[index].shape[1] for index in self._tables)
        self.cache.place(places, config.num_blocks, widest * tokens, runner.max_num_reqs)
        self._map_sinks(parts, group)
        whole = first.as_strided((len(first), first.stride(0)), (first.stride(0), 1), 0)
        self.blocks = whole.view(torch.long).unflatten(1, (-1, PIECE // 8))
        return self.blocks

    def warm_up(self) -> None:
        """The GPU's kernels may be compiled anew for the strides and the size of vLLM's memory."""
        if self._names:
            self.place()
            self.cache.warm_up()

    def release(self) -> None:
        if self.blocks is not None:
            self.blocks, self._calls = None, list[Call]()
            self.cache.release()

    def begin(self, common: Any) -> list[Call]:
        """`common` is vLLM's `CommonAttentionMetadata`, of which each group of layers gets one for the same pass."""
        self.place()
        if self._pass is not common.query_start_loc_cpu:
            self._pass, rows = common.query_start_loc_cpu, common.num_reqs
            blocks, pages = self.runner.block_tables.input_block_tables, self._page_in_block
            counts, ends = common.query_start_loc[: rows + 1].diff(), common.seq_lens[:rows]
            known = common.query_start_loc_cpu[: rows + 1].diff()
            self._calls = self.cache.begin(
                torch.stack([blocks[index][:rows, 0] for index in self._rings] or [torch.zeros_like(ends)]),
                (common.seq_lens_cpu_upper_bound[:rows] - known).tolist(),  # exact, for a prompt
                known.tolist(),
                [
                    torch.add(pages, blocks[index][:rows, :, None], alpha=len(pages)).flatten(1)
                    for index in self._tables
                ],
                on_device=(ends - counts, counts),
                images=common.mm_req_doc_ranges,
            )
        return self._calls

    def admit(self, requests: Sequence[tuple[BlockIds, int]]) -> None:
        """New or resumed requests, each with the position from which its ring is or will be filled."""
        if not (requests and self._names):
            return
        self.place()
        if self._rings:
            self.cache.admit({blocks[self._rings[0]][0]: Arrival(first, ()) for blocks, first in requests})
            self._copy_sinks([blocks for blocks, first in requests if first], self._in_sinks, self._in_rings)

    def save_sinks(self, requests: Sequence[BlockIds]) -> None:
        if requests and self._names:
            self._copy_sinks(requests, self._in_rings, self._in_sinks)

    def _map_sinks(self, parts: Mapping[str, Tensor], group: Mapping[str, int]) -> None:
        """Lists each piece of every layer's sinks in both of its places, so that one indexed copy moves them all."""
        in_rings, in_sinks = [torch.zeros(2, 0, dtype=torch.long)], [torch.zeros(2, 0, dtype=torch.long)]
        for index, name in self._names.items():
            if name + SINKS in parts:
                exact = self.cache.stores[index].slots.values()
                ring = torch.cat([_pieces(rows[0, :, :SINK_TOKENS]) for rows in exact])
                sinks = _pieces(_slices(parts[name + SINKS])[: len(self._page_in_block)])[: len(ring)]
                for found, part, pieces in ((in_rings, RING, ring), (in_sinks, SINKS, sinks)):
                    found.append(torch.stack([torch.full_like(pieces, group[name + part]), pieces]))
        #: int64 [2, pieces]: the cache group of each piece, and its place in that group's block.
        self._in_rings, self._in_sinks = (torch.cat(found, 1).to(self.cache.device) for found in (in_rings, in_sinks))

    def _copy_sinks(self, requests: Sequence[BlockIds], source: Tensor, target: Tensor) -> None:
        memory = self.place()
        for first in range(0, len(requests) if source.numel() else 0, COPIES_AT_ONCE):
            firsts = [[group[0] if group else 0 for group in one] for one in requests[first : first + COPIES_AT_ONCE]]
            blocks = async_tensor_h2d(firsts, device=memory.device, dtype=torch.long)
            memory[blocks[:, target[0]], target[1]] = memory[blocks[:, source[0]], source[1]]


def _slices(part: Tensor) -> Tensor:
    """vLLM's uint8 [blocks, ..., tokens, bytes] -> [pages, bytes]: this part's place in each slice of each block."""
    pages = part.shape[-2] // PAGE_TOKENS
    shape = (len(part) * pages, PAGE_TOKENS * part.shape[-1])
    return part.as_strided(shape, (part.stride(0) // pages, 1), part.storage_offset() // pages)


def _pieces(view: Tensor) -> Tensor:
    """Where in its storage each piece of a view lies. Its last axis is dense."""
    places = torch.tensor(view.storage_offset())
    for size, stride in zip(view.shape[:-1], view.stride(), strict=False):
        places = places[..., None] + torch.arange(size) * stride
    return (
        places[..., None] * view.itemsize // PIECE + torch.arange(view.shape[-1] * view.itemsize // PIECE)
    ).flatten()
