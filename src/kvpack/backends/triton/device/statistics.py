"""The kernel that keeps the query moment and sets the balance, as `kvpack.codecs.statistics` defines them.

The grid is (sequences, KV heads, 1 + tiles of the moment). The balance needs the moment's diagonal with this chunk in
it, so the first program owns the diagonal, and the others leave it alone.
"""

import triton
import triton.language as tl

from kvpack.backends.triton.device.arguments import (
    PAGE,
    RING,
    SINKS,
    Format,
    Pool,
    Rows,
    Sequence,
    load_sequence,
    row_addresses,
)
from kvpack.backends.triton.device.numbers import finite_or_zero, widen
from kvpack.backends.triton.device.seal import page_mean, unencoded_rows
from kvpack.codecs import statistics

KEY_POWER_FLOOR = tl.constexpr(statistics.KEY_POWER_FLOOR)
QUERY_POWER_FLOOR = tl.constexpr(statistics.QUERY_POWER_FLOOR)
DECODE_SAMPLING = tl.constexpr(statistics.DECODE_SAMPLING)


@triton.jit(do_not_specialize=["row_tokens", "group"])
def update_statistics(
    q: Rows,
    k: Rows,
    keys: Pool,
    balance: tl.tensor,
    moment: tl.tensor,
    spans: tl.tensor,
    row_tokens: tl.tensor,
    group: tl.tensor,
    tile: tl.constexpr,
    square: tl.constexpr,
) -> None:
    """`group` is zero if there are no queries. Tiles of the moment are `square` channels wide."""
    sequence = load_sequence(spans, tl.program_id(0), row_tokens)
    width: tl.constexpr = keys.format.width
    moment += sequence.slot * (width * (width + 16) // 2)
    skipped = (sequence.tokens == 1) & (sequence.length >= RING) & (sequence.length % DECODE_SAMPLING != 0)
    first_row = -tl.minimum(sequence.length - SINKS, 0) * group
    last_row = tl.where(skipped, 0, sequence.tokens * group)

    if tl.program_id(2) == 0:
        channels = tl.arange(0, keys.format.padded)
        squares = tl.full((tile, keys.format.padded), 0.0, tl.float32)
        for row in range(first_row, last_row, tile):
            seen = _queries(q, sequence, group, row + tl.arange(0, tile), last_row, channels, keys.format)
            squares += seen * seen
        diagonal = moment + _folded_index(channels, channels)
        power = tl.load(diagonal, channels < width, 0.0) + tl.sum(squares, 0)
        tl.debug_barrier()  # several warps may hold one channel, and all must read it before one writes
        tl.store(diagonal, power, channels < width)
        if (sequence.tokens > 0) & (sequence.seal_to > sequence.sealed):
            _set_balance(keys, k, balance + sequence.slot * width, sequence, power, tile)
    else:
        across: tl.constexpr = (width + square - 1) // square
        top, left = (tl.program_id(2) - 1) // across * square, (tl.program_id(2) - 1) % across * square
        if (left <= top) & (last_row > first_row):
            i, j = top + tl.arange(0, square), left + tl.arange(0, square)
            sums = tl.full((square, square), 0.0, tl.float32)
            for row in range(first_row, last_row, tile):
                rows = row + tl.arange(0, tile)
                one = _queries(q, sequence, group, rows, last_row, i, keys.format).to(keys.exact_format.operand)
                other = _queries(q, sequence, group, rows, last_row, j, keys.format).to(keys.exact_format.operand)
                sums = tl.dot(tl.trans(one), other, sums, input_precision=keys.exact_format.precision)
            kept = (i[:, None] < width) & (j[None, :] // 16 <= i[:, None] // 16) & (j[None, :] != i[:, None])
            entries = moment + _folded_index(i[:, None], j[None, :])
            sums += tl.load(entries, kept, 0.0)
            tl.debug_barrier()
            tl.store(entries, sums, kept)


@triton.jit
def _folded_index(i: tl.tensor, j: tl.tensor) -> tl.tensor:
    return (i // 16 + 1) * (i // 16 * 128 + i % 16 * 16) + j


@triton.jit
def _queries(
    q: Rows, sequence: Sequence, group: tl.tensor, rows: tl.tensor, last: tl.tensor, channels: tl.tensor, fmt: Format
) -> tl.tensor:
    addresses = row_addresses(q, sequence, sequence.head * group + rows % group, rows // group)
    wanted = (rows[:, None] < last) & (channels[None, :] < fmt.width)
    return finite_or_zero(widen(tl.load(addresses[:, None] + channels[None, :], wanted, 0.0)))


@triton.jit
def _set_balance(
    keys: Pool, k: Rows, balance: tl.tensor, sequence: Sequence, query_power: tl.tensor, tile: tl.constexpr
) -> None:
    channels = tl.arange(0, keys.format.padded)
    real = channels < keys.format.width
    unset = tl.min(tl.load(balance + channels, real, 1.0)) == 0.0
    tl.debug_barrier()
    if unset:
        squares = tl.full((tile, keys.format.padded), 0.0, tl.float32)
        for origin in range(0, RING, PAGE):
            mean = page_mean(keys, k, sequence, origin, tile)
            for first in range(0, PAGE, tile):
                positions = origin + first + tl.arange(0, tile)
                centred = finite_or_zero(unencoded_rows(keys, k, sequence, positions)) - mean
                squares += tl.where(positions[:, None] >= SINKS, centred * centred, 0.0)
        key_power = _relative_power(tl.sum(squares, 0), KEY_POWER_FLOOR, keys.format)
        ratio = tl.div_rn(key_power, _relative_power(query_power, QUERY_POWER_FLOOR, keys.format))
        tl.store(balance + channels, tl.sqrt_rn(tl.sqrt_rn(ratio)), real)


@triton.jit
def _relative_power(power: tl.tensor, floor: tl.constexpr, fmt: Format) -> tl.tensor:
    channels = tl.arange(0, fmt.padded)
    paired = power + tl.gather(power, (channels + fmt.width // 2) % fmt.width, 0)
    mean = tl.sum(tl.where(channels < fmt.width, paired, 0.0)) / fmt.width
    return tl.where((mean > 0) & (mean < float("inf")), tl.maximum(paired / mean, floor), 1.0)
