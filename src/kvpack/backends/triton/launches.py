"""Which kernels a call runs, with their grids and arguments. Only shapes decide, never the values of a tensor."""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from kvpack.backends.call import AttentionOptions
from kvpack.backends.triton.device.arguments import Format, Pool, Rows
from kvpack.backends.triton.device.attention import attend_pages, finish_attention
from kvpack.backends.triton.device.statistics import update_statistics
from kvpack.backends.triton.device.write import write_chunk
from kvpack.backends.triton.formats import format_of, transposed
from kvpack.backends.triton.tuning import Architecture, Tiling, code_tiling, query_rows, resident_programs, tiling
from kvpack.pages import PAGE_TOKENS, Side, pages_for

# Contexts are split until the programs fill the card this many times, so that long sequences even out with short ones.
WAVES = 2
WRITERS_PER_PROCESSOR = 4
MAX_SPLITS = 64
UNLIMITED = 2**31 - 1


class Card(NamedTuple):
    architecture: Architecture
    processors: int


class Memory(NamedTuple):
    """A `PagedKV` as plain tensors and names, which is all that a torch operator can take."""

    key_format: str
    value_format: str
    key_pages: Tensor
    value_pages: Tensor
    key_scale: Tensor
    value_scale: Tensor
    key_exact: Tensor | None
    value_exact: Tensor | None
    balance: Tensor | None
    moment: Tensor | None
    block_table: Tensor
    sequences: Tensor


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    options: dict[str, Any]


def attention_launches(
    card: Card,
    memory: Memory,
    q: Tensor,
    chunk: tuple[Tensor, Tensor] | None,
    out: Tensor,
    lse: Tensor | None,
    options: AttentionOptions,
    ahead: bool,
) -> list[Launch]:
    batch, heads, tokens, key_width = q.shape
    sequences, kv_heads = memory.sequences.shape[0], memory.key_pages.shape[1]
    group, value_width = heads // kv_heads, out.shape[3]
    keys, values = _pools(card, memory, key_width, value_width, q.dtype)
    padded = max(keys.format.padded.value, values.format.padded.value)
    wide = _is_wide(keys.format, values.format, keys.exact_format)
    queries = _divide_up(batch * tokens, max(sequences, batch)) * group
    rows = query_rows(card.architecture, queries, padded, wide)
    paged, finishing = _page_tiling(card, keys, values, rows, padded), tiling(card.architecture, rows, padded, wide)
    read = [pool._replace(format=transposed(pool.format)) if paged.transposed else pool for pool in (keys, values)]

    tiles_each = _divide_up(tokens * group, rows)
    tiles = sequences * tiles_each
    if (ragged := batch * tokens * group // rows + sequences) < tiles:
        tiles, tiles_each = ragged, 0
    window, chunk_tokens = (min(int(limit or UNLIMITED), UNLIMITED) for limit in (options.window, options.chunk))
    splits = _splits(card, memory, paged, tiles * kv_heads, min(window, chunk_tokens))
    least_share = card.architecture.least_share

    partial_lse = q.new_empty(tiles * kv_heads * splits * rows, dtype=torch.float32)
    partial_out = partial_lse.new_empty(partial_lse.shape[0], value_width)
    shared = (
        *(memory.sequences, memory.block_table, partial_out, partial_lse),
        *(float(options.scale_for(key_width)), float(options.softcap or 0)),
        *(memory.block_table.stride(0), sequences, tokens, group, tiles_each, splits, int(ahead)),
        *(window, chunk_tokens, rows),
    )
    # What is absent gets a stand-in of the same type and a flag, so that one compiled kernel serves every call.
    k, v = chunk or (q, q)
    sinks = None if options.sinks is None else options.sinks.contiguous()
    optional = [partial_lse if tensor is None else tensor for tensor in (lse, sinks)]
    limit = _register_limit(card)
    flags = [int(given is not None) for given in (chunk, sinks, lse)]
    return [
        Launch(
            attend_pages,
            (tiles, kv_heads, splits),
            (_rows(q), *read, memory.balance, *shared, paged.tile, least_share, paged.stages),
            {"num_warps": paged.warps, "num_stages": paged.stages, **limit},
        ),
        Launch(
            finish_attention,
            (tiles, kv_heads),
            (*map(_rows, (q, k, v, out)), *optional, *flags, keys, values, *shared, finishing.tile, least_share),
            {"num_warps": finishing.warps, "num_stages": min(finishing.stages, 2), **limit},
        ),
    ]


def store_launches(card: Card, memory: Memory, k: Tensor, v: Tensor, q: Tensor | None) -> list[Launch]:
    _, kv_heads, tokens, key_width = k.shape
    sequences = memory.sequences.shape[0]
    keys, values = _pools(card, memory, key_width, v.shape[3], k.dtype)
    key_tile, value_tile = (_write_tile(card, pool.format) for pool in (keys, values))
    # A fused multiply-add rounds once where the codecs round twice.
    options = {"num_warps": 8, "num_stages": 1, "enable_fp_fusion": False, **_register_limit(card)}
    launches = []
    if memory.moment is not None:
        square = min(keys.format.padded.value, 64)
        group = 0 if q is None else q.shape[1] // kv_heads
        grid = (sequences, kv_heads, 1 + (_divide_up(key_width, square) ** 2 if group else 0))
        seen = (_rows(k if q is None else q), _rows(k), keys, memory.balance, memory.moment, memory.sequences)
        launches.append(Launch(update_statistics, grid, (*seen, tokens, group, max(key_tile, 16), square), options))

    writers = min(pages_for(tokens), _divide_up(card.processors * WRITERS_PER_PROCESSOR, sequences * kv_heads))
    tensors = (_rows(k), _rows(v), keys, values, memory.balance, memory.sequences, memory.block_table)
    sizes = (memory.block_table.stride(0), tokens, key_tile, value_tile)
    return [*launches, Launch(write_chunk, (sequences, kv_heads, 2 * writers), (*tensors, *sizes), options)]


def _pools(card: Card, memory: Memory, key_width: int, value_width: int, dtype: torch.dtype) -> tuple[Pool, Pool]:
    def pool(name: str, side: Side, width: int, pages: Tensor, scale: Tensor, exact: Tensor | None) -> Pool:
        paged = format_of(name, side, width, dtype, card.architecture, paged=True)
        unpacked = format_of(str(dtype).removeprefix("torch."), side, width, dtype, card.architecture, paged=False)
        return Pool(pages, pages.stride(0), pages.stride(1), scale, exact, paged, unpacked)

    return (
        pool(memory.key_format, "keys", key_width, memory.key_pages, memory.key_scale, memory.key_exact),
        pool(memory.value_format, "values", value_width, memory.value_pages, memory.value_scale, memory.value_exact),
    )


def _page_tiling(card: Card, keys: Pool, values: Pool, rows: int, padded: int) -> Tiling:
    wide = _is_wide(keys.format, values.format)
    if wide or any(pool.format.family.value in ("float", "fp8") for pool in (keys, values)):
        return tiling(card.architecture, rows, padded, wide)
    crowded = keys.format.split_queries.value or "fp4" in (keys.format.family.value, values.format.family.value)
    return code_tiling(card.architecture, rows, padded, crowded)


def _splits(card: Card, memory: Memory, paged: Tiling, programs: int, reach: int) -> int:
    """The lengths are on the device, so the block table's width stands in for them."""
    page_bytes = memory.key_pages.shape[2] + memory.value_pages.shape[2]
    wanted = WAVES * card.processors * resident_programs(card.architecture, paged, page_bytes) // programs
    least_share = card.architecture.least_share
    longest = min(memory.block_table.shape[1] * PAGE_TOKENS, reach + least_share)
    return max(min(wanted, _divide_up(longest, least_share), MAX_SPLITS), 1)


def _rows(tensor: Tensor) -> Rows:
    # torch gives an axis of size one any stride, and an odd one would cost the kernel its wide loads.
    return Rows(tensor, *(tensor.stride(axis) if tensor.shape[axis] > 1 else 0 for axis in range(3)))


def _register_limit(card: Card) -> dict[str, int]:
    return {"maxnreg": limit} if (limit := card.architecture.register_limit) else {}


def _is_wide(*formats: Format) -> bool:
    return any(fmt.operand.value == tl.float32 for fmt in formats)


def _write_tile(card: Card, fmt: Format) -> int:
    # At 3 bits, the two halves of a page can share words, so they must not be written at once.
    most = PAGE_TOKENS // 2 if fmt.bits.value == 3 else PAGE_TOKENS
    return min(max(card.architecture.write_elements // fmt.padded.value, 4), most)


def _divide_up(total: int, size: int) -> int:
    return -(-total // size)
