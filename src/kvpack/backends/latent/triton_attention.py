"""The Triton kernels of latent and sparse attention. Scores and log-sum-exps are in bits.

A program decodes each tile of tokens once, into the model's dtype, and multiplies it twice: with the queries, and with
their weights. Its result is a split of the workspace [query tiles, KV heads, splits, rows], which `merge_splits` joins.
"""

import triton
import triton.language as tl

from kvpack.backends.latent.triton_tokens import load_means, pages_of, read_pages, read_tokens
from kvpack.backends.triton.device.arguments import (
    Format,
    Pool,
    Rows,
    Sequence,
    Statistics,
    load_balance,
    load_rows,
    load_sequence,
    row_addresses,
    store_rows,
)
from kvpack.backends.triton.device.numbers import narrow, widen
from kvpack.backends.triton.device.queries import QueryTile, Reach, find_tile, paged_range, query_tile
from kvpack.backends.triton.device.rotation import rotate, unrotate
from kvpack.backends.triton.device.softmax import LOG2_E, Partial, merge, soft_cap

# Triton would compile again whenever one of these became 1 or a multiple of 16.
SIZES = ["sequences", "row_tokens", "group", "token_rows", "tiles_each", "ahead", "window", "chunk", "splits"]


@triton.jit
def _queries(
    sequence: Sequence, first_row: tl.tensor, group: tl.tensor, token_rows: tl.tensor, reach: Reach, rows: tl.constexpr
) -> QueryTile:
    """A token takes `token_rows` rows: its group's, or more if no two tokens may share a tile."""
    tile = query_tile(sequence, first_row, token_rows, reach, rows)
    member = (first_row + tl.arange(0, rows)) % token_rows
    head, real = sequence.head * group + member, tile.real & (member < group)
    return QueryTile(head, tile.token, real, tile.lowest, tile.position, tile.first, tile.last)


@triton.jit
def _partial_rows(split: tl.tensor, splits: tl.tensor, rows: tl.constexpr) -> tl.tensor:
    program = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    return (program * splits + split) * rows + tl.arange(0, rows)


@triton.jit(do_not_specialize=[*SIZES, "table_stride", "count", "has_chunk"])
def attend_split(
    q: Rows,
    k: Rows,
    v: Rows,
    keys: Pool,
    values: Pool,
    statistics: Statistics,
    table: tl.tensor,
    selected: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    table_stride: tl.tensor,
    count: tl.tensor,
    has_chunk: tl.tensor,
    latent: tl.constexpr,
    reads: tl.constexpr,
    tile: tl.constexpr,
    partial_out: tl.tensor,
    partial_lse: tl.tensor,
    spans: tl.tensor,
    sequences: tl.tensor,
    row_tokens: tl.tensor,
    group: tl.tensor,
    token_rows: tl.tensor,
    tiles_each: tl.tensor,
    ahead: tl.tensor,
    window: tl.tensor,
    chunk: tl.tensor,
    splits: tl.tensor,
    rows: tl.constexpr,
) -> None:
    """`reads` is "pages", "rest" (the tokens on both sides of those) or "selected". Only pages stay in their basis."""
    index, first_row = find_tile(spans, sequences, tiles_each, token_rows, rows)
    sequence, reach = load_sequence(spans, index, row_tokens), Reach(ahead, window, chunk)
    if first_row < sequence.tokens * token_rows:
        queries = _queries(sequence, first_row, group, token_rows, reach, rows)
        blocks = table + index.to(tl.int64) * table_stride
        operand: tl.constexpr = keys.exact_format.operand
        precision: tl.constexpr = keys.exact_format.precision
        output: tl.constexpr = keys.format if latent else values.format
        addresses = row_addresses(q, sequence, queries.head, queries.token)
        query = widen(load_rows(addresses, queries.real, keys.format))
        if reads == "pages" and keys.format.family == "pack":
            query = rotate(query * load_balance(statistics, sequence, keys.format), keys.format)
        query = query.to(operand)
        if latent:
            rotary = widen(load_rows(addresses + keys.format.width, queries.real, values.format))
            if reads == "pages" and values.format.family == "pack":
                rotary = rotate(rotary, values.format)
            rotary = rotary.to(operand)

        split, own_splits = tl.program_id(2), tl.num_programs(2)
        first, last, share = paged_range(keys, values, sequence, reach, own_splits, tile)
        end = tl.minimum(queries.last, sequence.length + has_chunk * sequence.tokens)
        if reads == "pages":
            begin = first // tile * tile + split * share
            stop = tl.where(first < last, tl.minimum(begin + share, tl.minimum(last, end)), 0)
        elif reads == "rest":
            # The steps count the visible positions outside [first, last).
            first = tl.maximum(first, queries.first)
            skipped = tl.maximum(tl.minimum(last, end) - first, 0)
            begin, stop = queries.first, end - skipped
        else:
            share = tl.cdiv(tl.cdiv(count, own_splits), tile) * tile
            begin = split * share
            stop = tl.minimum(begin + share, count)
            selected += (sequence.batch_row * row_tokens + sequence.first_token + first_row // token_rows) * count

        peak, total = tl.full((rows,), -float("inf"), tl.float32), tl.zeros((rows,), tl.float32)
        sums = tl.zeros((rows, output.padded), tl.float32)
        for step in range(begin, stop, tile):
            positions = step + tl.arange(0, tile)
            wanted = positions < stop
            if reads == "pages":
                wanted &= positions >= first
                # A tile lies in one page.
                here, always = tl.full((1,), 0, tl.int32) + step, tl.full((1,), True, tl.int1)
                key_page = pages_of(keys, blocks, sequence, here, always)
                value_page = pages_of(values, blocks, sequence, here, always)
                key_rows = read_pages(keys, sequence, tl.broadcast_to(key_page, (tile,)), positions, wanted)
                value_rows = read_pages(values, sequence, tl.broadcast_to(value_page, (tile,)), positions, wanted)
                if keys.format.family == "pack":
                    mean = load_means(key_page, always, keys.format) / load_balance(statistics, sequence, keys.format)
                    key_rows += rotate(mean, keys.format)
            else:
                if reads == "rest":
                    positions += tl.where(positions >= first, skipped, 0)
                else:
                    positions = tl.load(selected + positions, wanted, -1)
                    wanted = (positions >= queries.first) & (positions < end)
                key_rows = read_tokens(keys, k, statistics, blocks, sequence, positions, wanted, reads == "selected")
                value_rows = read_tokens(
                    values, v, statistics, blocks, sequence, positions, wanted, reads == "selected"
                )
            key_tile, value_tile = key_rows.to(operand), value_rows.to(operand)

            scores = tl.dot(query, tl.trans(key_tile), input_precision=precision)
            if latent:
                scores = tl.dot(rotary, tl.trans(value_tile), scores, input_precision=precision)
            scores *= scale * LOG2_E
            if softcap != 0:
                scores = soft_cap(scores, softcap)
            seen = (positions >= queries.lowest[:, None]) & (positions <= queries.position[:, None]) & wanted[None, :]
            scores = tl.where(seen, scores, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            base = tl.where(new_peak == -float("inf"), 0.0, new_peak)
            decay, weights = tl.exp2(peak - base), tl.exp2(scores - base[:, None])
            peak, total = new_peak, total * decay + tl.sum(weights, 1)
            summed = key_tile if latent else value_tile
            sums = tl.dot(weights.to(operand), summed, sums * decay[:, None], input_precision=precision)

        sums *= tl.where(total == 0.0, 0.0, 1.0 / total)[:, None]
        if reads == "pages" and output.family == "pack":
            sums = unrotate(sums, output)
            if latent:
                sums *= load_balance(statistics, sequence, output)
        places = _partial_rows(splits - 1 if reads == "rest" else split, splits, rows)
        store_rows(partial_out + places * output.width, sums, queries.real, output)
        tl.store(partial_lse + places, peak + tl.log2(total), queries.real)


@triton.jit(do_not_specialize=[*SIZES, "has_lse", "has_sinks"])
def merge_splits(
    out: Rows,
    lse: tl.tensor,
    sinks: tl.tensor,
    has_lse: tl.tensor,
    has_sinks: tl.tensor,
    output: Format,
    partial_out: tl.tensor,
    partial_lse: tl.tensor,
    spans: tl.tensor,
    sequences: tl.tensor,
    row_tokens: tl.tensor,
    group: tl.tensor,
    token_rows: tl.tensor,
    tiles_each: tl.tensor,
    ahead: tl.tensor,
    window: tl.tensor,
    chunk: tl.tensor,
    splits: tl.tensor,
    rows: tl.constexpr,
) -> None:
    index, first_row = find_tile(spans, sequences, tiles_each, token_rows, rows)
    sequence, reach = load_sequence(spans, index, row_tokens), Reach(ahead, window, chunk)
    if first_row < sequence.tokens * token_rows:
        queries = _queries(sequence, first_row, group, token_rows, reach, rows)
        sink = tl.load(sinks + queries.head, queries.real & (has_sinks != 0), -float("inf"))
        result = Partial(tl.zeros((rows, output.padded), tl.float32), sink * LOG2_E)
        for split in range(splits):
            places = _partial_rows(split, splits, rows)
            part = load_rows(partial_out + places * output.width, queries.real, output)
            result = merge(result, Partial(part, tl.load(partial_lse + places, queries.real, -float("inf"))))
        addresses = row_addresses(out, sequence, queries.head, queries.token)
        store_rows(addresses, narrow(result.out, out.data.dtype.element_ty), queries.real, output)
        head_row = sequence.batch_row * tl.num_programs(1) * group + queries.head
        place = head_row * row_tokens + sequence.first_token + queries.token
        tl.store(lse + place, result.lse / LOG2_E, queries.real & (has_lse != 0))
