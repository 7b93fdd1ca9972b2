"""The two attention kernels. The grid is (query tiles, KV heads), and for the first also the splits of the context.

`attend_pages` writes one partial result for each split. `finish_attention` merges those with the exact rows, the new
chunk and the sinks. No two programs write the same address, and none reads what its own launch writes.
"""

import triton
import triton.language as tl

from kvpack.backends.triton.device.arguments import (
    Format,
    Pool,
    Rows,
    load_rows,
    load_sequence,
    row_addresses,
    store_rows,
)
from kvpack.backends.triton.device.numbers import narrow, widen
from kvpack.backends.triton.device.queries import find_tile, paged_range, query_tile
from kvpack.backends.triton.device.rotation import unrotate
from kvpack.backends.triton.device.softmax import LOG2_E, Partial, merge, merge_all
from kvpack.backends.triton.device.sweep import Reader, sweep_chunk, sweep_exact_rows, sweep_pages

# Triton would compile again whenever one of these became 1 or a multiple of 16.
SIZES = ["table_stride", "sequences", "row_tokens", "group", "tiles_each", "splits", "ahead", "window", "chunk"]


@triton.constexpr_function
def _splits_at_once(numbers: int) -> int:
    return min(max(8192 // numbers, 1), 8)


@triton.jit
def _partial_rows(split: tl.tensor, splits: tl.tensor, rows: tl.constexpr) -> tl.tensor:
    """The workspace is [query tiles, KV heads, splits, rows]."""
    program = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    return (program * splits + split) * rows + tl.arange(0, rows)


@triton.jit
def _merge_splits(
    result: Partial, outs: tl.tensor, lses: tl.tensor, used: tl.tensor, splits: tl.tensor, real: tl.tensor, fmt: Format
) -> Partial:
    """Several at a time, because each turn waits for memory."""
    rows: tl.constexpr = real.shape[0]
    count: tl.constexpr = _splits_at_once(rows * fmt.padded)
    channels = tl.arange(0, fmt.padded)[None, None, :]
    for first in range(0, used, count):
        split = first + tl.arange(0, count)[:, None]
        places, wanted = _partial_rows(split, splits, rows), (split < used) & real[None, :]
        out = tl.load(
            outs + places[:, :, None] * fmt.width + channels, wanted[:, :, None] & (channels < fmt.width), 0.0
        )
        result = merge(result, merge_all(Partial(out, tl.load(lses + places, wanted, -float("inf")))))
    return result


@triton.jit(do_not_specialize=SIZES)
def attend_pages(
    q: Rows,
    keys: Pool,
    values: Pool,
    balance: tl.tensor,
    spans: tl.tensor,
    table: tl.tensor,
    partial_out: tl.tensor,
    partial_lse: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    table_stride: tl.tensor,
    sequences: tl.tensor,
    row_tokens: tl.tensor,
    group: tl.tensor,
    tiles_each: tl.tensor,
    splits: tl.tensor,
    ahead: tl.tensor,
    window: tl.tensor,
    chunk: tl.tensor,
    rows: tl.constexpr,
    tile: tl.constexpr,
    least_share: tl.constexpr,
    stages: tl.constexpr,
) -> None:
    index, first_row = find_tile(spans, sequences, tiles_each, group, rows)
    sequence = load_sequence(spans, index, row_tokens)
    queries = query_tile(sequence, first_row, group, ahead, window, chunk, rows)
    first, last, origin, share = paged_range(keys, values, sequence, queries, splits, least_share)
    split = tl.program_id(2)
    if (first_row < sequence.tokens * group) & (split <= (last - origin - 1) // share) & (last > origin):
        origin += split * share
        query = widen(load_rows(row_addresses(q, sequence, queries.head, queries.token), queries.real, keys.format))
        reader = Reader(sequence, table + index.to(tl.int64) * table_stride, queries, query, scale, softcap)
        first, last = tl.maximum(first, origin), origin + tl.minimum(last - origin, share)
        partial = sweep_pages(reader, keys, values, balance, first, last, tile, stages)
        places = _partial_rows(split, splits, rows)
        store_rows(partial_out + places * values.format.width, partial.out, queries.real, values.format)
        tl.store(partial_lse + places, partial.lse, queries.real)


@triton.jit(do_not_specialize=[*SIZES, "has_chunk", "has_sinks", "has_lse"])
def finish_attention(
    q: Rows,
    k: Rows,
    v: Rows,
    out: Rows,
    lse: tl.tensor,
    sinks: tl.tensor,
    has_chunk: tl.tensor,
    has_sinks: tl.tensor,
    has_lse: tl.tensor,
    keys: Pool,
    values: Pool,
    spans: tl.tensor,
    table: tl.tensor,
    partial_out: tl.tensor,
    partial_lse: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    table_stride: tl.tensor,
    sequences: tl.tensor,
    row_tokens: tl.tensor,
    group: tl.tensor,
    tiles_each: tl.tensor,
    splits: tl.tensor,
    ahead: tl.tensor,
    window: tl.tensor,
    chunk: tl.tensor,
    rows: tl.constexpr,
    tile: tl.constexpr,
    least_share: tl.constexpr,
) -> None:
    index, first_row = find_tile(spans, sequences, tiles_each, group, rows)
    sequence = load_sequence(spans, index, row_tokens)
    if first_row < sequence.tokens * group:
        queries = query_tile(sequence, first_row, group, ahead, window, chunk, rows)
        sink = tl.load(sinks + queries.head, queries.real & (has_sinks != 0), -float("inf"))
        result = Partial(tl.full((rows, values.format.padded), 0.0, tl.float32), sink * LOG2_E)

        _, last, origin, share = paged_range(keys, values, sequence, queries, splits, least_share)
        used = tl.where(last > origin, (last - origin - 1) // share + 1, 0)
        result = _merge_splits(result, partial_out, partial_lse, used, splits, queries.real, values.format)
        if values.format.family == "pack":
            result = Partial(unrotate(result.out, values.format), result.lse)

        query = widen(load_rows(row_addresses(q, sequence, queries.head, queries.token), queries.real, keys.format))
        reader = Reader(sequence, table + index.to(tl.int64) * table_stride, queries, query, scale, softcap)
        if keys.format.family == "pack" or values.format.family == "pack":
            result = merge(result, sweep_exact_rows(reader, keys, values, tile))
        if has_chunk:
            result = merge(result, sweep_chunk(reader, k, v, keys.exact_format, values.exact_format, tile))

        output = narrow(result.out, out.data.dtype.element_ty)
        store_rows(row_addresses(out, sequence, queries.head, queries.token), output, queries.real, values.format)
        head_row = sequence.batch_row * tl.num_programs(1) * group + queries.head
        place = head_row * row_tokens + sequence.first_token + queries.token
        tl.store(lse + place, result.lse / LOG2_E, queries.real & (has_lse != 0))
