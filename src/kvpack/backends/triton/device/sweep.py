"""One pass of a tile of queries over a range of positions. Any key format pairs with any value format."""

from typing import NamedTuple

import triton
import triton.language as tl

from kvpack.backends.triton.device.arguments import (
    BY_HEAD,
    PAGE,
    SINKS,
    Format,
    Pool,
    Rows,
    Sequence,
    Statistics,
    exact_addresses,
    load_balance,
    load_rows,
    page_address,
    row_addresses,
)
from kvpack.backends.triton.device.decode import decode_tile, head_gain
from kvpack.backends.triton.device.numbers import as_operand
from kvpack.backends.triton.device.queries import QueryTile
from kvpack.backends.triton.device.rotation import rotate
from kvpack.backends.triton.device.softmax import (
    Operands,
    Partial,
    Running,
    accumulate,
    as_operands,
    begin,
    mean_operands,
    normalize,
    score,
    score_mean,
    soft_cap,
)


class Reader(NamedTuple):
    """What all sweeps of a program share."""

    sequence: Sequence
    blocks: tl.tensor
    queries: QueryTile
    q: tl.tensor  # float32 [rows, padded]
    scale: tl.tensor
    softcap: tl.tensor  # 0 for none


@triton.jit
def sweep_pages(
    reader: Reader,
    keys: Pool,
    values: Pool,
    statistics: Statistics,
    first: tl.tensor,
    last: tl.tensor,
    tile: tl.constexpr,
    stages: tl.constexpr,
) -> Partial:
    """The output stays in the basis of the value codes."""
    sequence, q = reader.sequence, reader.q
    if keys.format.family == "pack":
        q = rotate(q * load_balance(statistics, sequence, keys.format), keys.format)
    operands = as_operands(q, reader.scale * head_gain(keys, sequence), keys.format)
    plain = mean_operands(reader.q, reader.scale, keys.format)
    running = begin(q.shape[0], tile, values.format)
    begin_at, end = first // tile, (last + tile - 1) // tile
    if keys.format.transposed:
        # These tiles are bound by their instructions. Those that every query sees whole get a loop without masks.
        lowest = tl.maximum(first, tl.max(tl.where(reader.queries.real, reader.queries.lowest, 0)))
        open_from = tl.minimum((lowest + tile - 1) // tile, end)
        open_to = tl.minimum(last, tl.min(reader.queries.position) + 1) // tile
        count = tl.where(reader.softcap > 0, 0, tl.maximum(open_to - open_from, 0))
        for index in tl.range(open_from, open_from + count, num_stages=stages):
            running = _add_tile(running, reader, operands, plain, keys, values, index * tile, None, None, tile)
        for turn in tl.range(begin_at, end - count, num_stages=1):
            origin = tl.where(turn < open_from, turn, turn + count) * tile
            running = _add_tile(running, reader, operands, plain, keys, values, origin, first, last, tile)
    else:
        # Hoisted out of the loop, the addresses of six widths on each side would not fit the registers.
        mixed: tl.constexpr = keys.format.bits == BY_HEAD or values.format.bits == BY_HEAD
        for index in tl.range(begin_at, end, num_stages=stages, disable_licm=mixed):
            running = _add_tile(running, reader, operands, plain, keys, values, index * tile, first, last, tile)
    return normalize(running, head_gain(values, sequence), values.format)


@triton.jit
def _add_tile(
    running: Running,
    reader: Reader,
    operands: Operands,
    plain: Operands,
    keys: Pool,
    values: Pool,
    origin: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    tile: tl.constexpr,
) -> Running:
    """Without `first` and `last`, nothing is masked or capped."""
    origin = tl.cast(origin, tl.int32)
    first_slot = (origin & PAGE - 1) // tile * tile  # spelt so that the compiler sees the alignment
    positions, wanted = origin + tl.arange(0, tile), tl.full((tile,), True, tl.int1)
    if first is not None:
        wanted = (positions >= first) & (positions < last)
    key_page = page_address(keys, reader.blocks, reader.sequence, origin)
    value_page = page_address(values, reader.blocks, reader.sequence, origin)
    k, key_scales = decode_tile(key_page, first_slot, wanted, keys.format)
    scores = score(operands, k, key_scales, keys.format)
    if keys.format.family == "pack":
        scores += score_mean(plain, key_page, keys.format)
    if first is not None:
        scores = restrict(reader, scores, positions, wanted)
    # Only now, so that where tiles pass through shared memory, the values can take the keys' place.
    v, value_scales = decode_tile(value_page, first_slot, wanted, values.format)
    return accumulate(running, scores, v, value_scales, values.format)


@triton.jit
def sweep_exact_rows(reader: Reader, keys: Pool, values: Pool, tile: tl.constexpr) -> Partial:
    """The sinks and the unsealed tokens. In a mixed pair, the side without exact rows reads them from its pages."""
    return _sweep_exact_rows(
        reader,
        keys,
        values,
        keys.exact_format if keys.format.family == "pack" else keys.format,
        values.exact_format if values.format.family == "pack" else values.format,
        tile,
    )


@triton.jit
def _sweep_exact_rows(
    reader: Reader, keys: Pool, values: Pool, key_format: Format, value_format: Format, tile: tl.constexpr
) -> Partial:
    sequence, queries = reader.sequence, reader.queries
    key_gain = 1.0 if keys.format.family == "pack" else head_gain(keys, sequence)
    value_gain = 1.0 if values.format.family == "pack" else head_gain(values, sequence)
    operands = as_operands(reader.q, reader.scale * key_gain, key_format)
    running = begin(reader.q.shape[0], tile, value_format)

    last = tl.minimum(queries.last, sequence.length)
    ring_index = tl.maximum(queries.first, sequence.sealed) // tile
    ring_end = tl.where(last > queries.first, (last + tile - 1) // tile, 0)
    # Sinks that lie before the ring's first tile take one more turn of the loop.
    extra = ((queries.first < SINKS) & (ring_index > 0)).to(tl.int32)
    for turn in range(ring_index - extra, tl.maximum(ring_end, ring_index)):
        origin = tl.where(turn < ring_index, 0, turn * tile)
        positions = origin + tl.arange(0, tile)
        wanted = (positions >= queries.first) & (positions < last)
        wanted &= (positions < SINKS) | (positions >= sequence.sealed)
        k, key_scales = _exact_or_paged(reader, keys, origin, positions, wanted)
        scores = restrict(reader, score(operands, k, key_scales, key_format), positions, wanted)
        v, value_scales = _exact_or_paged(reader, values, origin, positions, wanted)
        running = accumulate(running, scores, v, value_scales, value_format)
    return normalize(running, value_gain, value_format)


@triton.jit
def sweep_chunk(
    reader: Reader, k: Rows, v: Rows, key_format: Format, value_format: Format, tile: tl.constexpr
) -> Partial:
    """The new tokens, which are not stored yet. There are none if the queries are stored tokens themselves."""
    sequence, queries = reader.sequence, reader.queries
    operands = as_operands(reader.q, reader.scale, key_format)
    running = begin(reader.q.shape[0], tile, value_format)
    for origin in range(tl.maximum(queries.first, sequence.length), queries.last, tile):
        positions = origin + tl.arange(0, tile)
        wanted, tokens = positions < queries.last, positions - sequence.length
        keys = as_operand(load_rows(row_addresses(k, sequence, sequence.head, tokens), wanted, key_format), key_format)
        values = load_rows(row_addresses(v, sequence, sequence.head, tokens), wanted, value_format)
        scores = restrict(reader, score(operands, keys, None, key_format), positions, wanted)
        running = accumulate(running, scores, tl.trans(as_operand(values, value_format)), None, value_format)
    return normalize(running, 1.0, value_format)


@triton.jit
def _exact_or_paged(
    reader: Reader, pool: Pool, origin: tl.tensor, positions: tl.tensor, wanted: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    if pool.format.family == "pack":
        rows = load_rows(exact_addresses(pool, reader.sequence, positions), wanted, pool.format)
        rows = as_operand(rows, pool.exact_format)
        return (rows if pool.format.side == "keys" else tl.trans(rows)), wanted.to(tl.float32)
    else:
        return decode_tile(
            page_address(pool, reader.blocks, reader.sequence, origin),
            origin % PAGE // wanted.shape[0] * wanted.shape[0],
            wanted,
            pool.format,
        )


@triton.jit
def restrict(reader: Reader, scores: tl.tensor, positions: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    if reader.softcap > 0:
        scores = soft_cap(scores, reader.softcap)
    visible = (positions[None, :] >= reader.queries.lowest[:, None]) & (
        positions[None, :] <= reader.queries.position[:, None]
    )
    return tl.where(visible & wanted[None, :], scores, -float("inf"))
