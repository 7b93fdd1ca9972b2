"""The running query moment, and the balance and shaping factors made from it, as in `kvpack.codecs.statistics`."""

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
    Statistics,
    load_rows,
    row_addresses,
    store_rows,
)
from kvpack.backends.triton.device.numbers import finite_or_zero, widen
from kvpack.backends.triton.device.rotation import rotate
from kvpack.backends.triton.device.seal import page_mean, unencoded_rows
from kvpack.backends.triton.device.shaping import BLOCK, factor
from kvpack.codecs import rounding, statistics

KEY_POWER_FLOOR = tl.constexpr(statistics.KEY_POWER_FLOOR)
QUERY_POWER_FLOOR = tl.constexpr(statistics.QUERY_POWER_FLOOR)
DECODE_SAMPLING = tl.constexpr(statistics.DECODE_SAMPLING)
CHANNEL_DAMPING = tl.constexpr(statistics.CHANNEL_DAMPING)
DAMPING = tl.constexpr(rounding.DAMPING)


@triton.jit
def observe(
    q: Rows, keys: Pool, moment: tl.tensor, sequence: Sequence, group: tl.tensor, part: tl.tensor, square: tl.constexpr
) -> None:
    """Add the chunk's queries to one of the squares that tile the moment."""
    width: tl.constexpr = keys.format.width
    skipped = (sequence.tokens == 1) & (sequence.length >= RING) & (sequence.length % DECODE_SAMPLING != 0)
    first_row = -tl.minimum(sequence.length - SINKS, 0) * group
    last_row = tl.where(skipped, 0, sequence.tokens * group)
    across: tl.constexpr = (width + square - 1) // square
    part = tl.cast(part, tl.int32)  # in the interpreter, a loop counts in Python's integers
    top, left = part // across * square, part % across * square
    if (left <= top) & (last_row > first_row):
        i, j = top + tl.arange(0, square), left + tl.arange(0, square)
        sums = tl.full((square, square), 0.0, tl.float32)
        for row in range(first_row, last_row, BLOCK):
            rows = row + tl.arange(0, BLOCK)
            one = _queries(q, sequence, group, rows, last_row, i, keys.format).to(keys.exact_format.operand)
            other = _queries(q, sequence, group, rows, last_row, j, keys.format).to(keys.exact_format.operand)
            sums = tl.dot(tl.trans(one), other, sums, input_precision=keys.exact_format.precision)
        kept = (i[:, None] < width) & (j[None, :] // 16 <= i[:, None] // 16)
        entries = _moment_of(moment, sequence, keys.format) + _folded_index(i[:, None], j[None, :])
        sums += tl.load(entries, kept, 0.0)
        tl.debug_barrier()  # several warps may hold one number, and all must read it before one writes
        tl.store(entries, sums, kept)


@triton.jit
def prepare_keys(
    keys: Pool, k: Rows, running: Statistics, shaping: tl.tensor, sequence: Sequence, tile: tl.constexpr
) -> None:
    """Before a page is sealed: set the balance if it is unset, and factor the moment, if any, into `shaping`."""
    channels = tl.arange(0, keys.format.padded)
    real = channels < keys.format.width
    power = tl.full(channels.shape, 0.0, tl.float32)
    if running.moment is not None:
        moment = _moment_of(running.moment, sequence, keys.format)
        power = tl.load(moment + _folded_index(channels, channels), real, 0.0)
    balance = running.balance + sequence.head_slot * keys.format.width
    unset = tl.min(tl.load(balance + channels, real, 1.0)) == 0.0
    tl.debug_barrier()
    if unset:
        tl.store(balance + channels, _balance_for(keys, k, sequence, power, tile), real)
    tl.debug_barrier()
    if running.moment is not None:
        _factor_moment(moment, power, balance, shaping, keys.format)


@triton.jit
def _moment_of(moment: tl.tensor, sequence: Sequence, fmt: Format) -> tl.tensor:
    return moment + sequence.head_slot * (fmt.width * (fmt.width + 16) // 2)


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
def _balance_for(keys: Pool, k: Rows, sequence: Sequence, query_power: tl.tensor, tile: tl.constexpr) -> tl.tensor:
    squares = tl.full((tile, keys.format.padded), 0.0, tl.float32)
    for origin in range(0, RING, PAGE):
        mean = page_mean(keys, k, sequence, origin, tile)
        for first in range(0, PAGE, tile):
            positions = origin + first + tl.arange(0, tile)
            centred = finite_or_zero(unencoded_rows(keys, k, sequence, positions)) - mean
            squares += tl.where(positions[:, None] >= SINKS, centred * centred, 0.0)
    key_power = _relative_power(tl.sum(squares, 0), KEY_POWER_FLOOR, keys.format)
    total = tl.sum(query_power)
    exponent = tl.where((total > 0) & (total < float("inf")), 3 / 8, 1 / 4)
    query_power = _relative_power(query_power, QUERY_POWER_FLOOR, keys.format)
    return tl.exp2(tl.log2(key_power) * exponent - tl.log2(query_power) / 16)


@triton.jit
def _pair_means(power: tl.tensor, fmt: Format) -> tl.tensor:
    channels = tl.arange(0, fmt.padded)
    partners = tl.gather(power, (channels + fmt.width // 2) % fmt.width, 0)
    return tl.where(channels < fmt.width, (power + partners) / 2, 0.0)


@triton.jit
def _relative_power(power: tl.tensor, floor: tl.constexpr, fmt: Format) -> tl.tensor:
    paired = _pair_means(power, fmt)
    mean = tl.sum(paired) / fmt.width
    return tl.where((mean > 0) & (mean < float("inf")), tl.maximum(paired / mean, floor), 1.0)


@triton.jit
def _factor_moment(moment: tl.tensor, power: tl.tensor, balance: tl.tensor, shaping: tl.tensor, fmt: Format) -> None:
    channels, within = tl.arange(0, fmt.padded), tl.arange(0, BLOCK)
    real, columns = channels < fmt.width, channels[None, :]
    factors = tl.load(balance + channels, real, 0.0)
    damped = power + CHANNEL_DAMPING * _pair_means(power, fmt)
    mean_power = tl.sum(damped * factors * factors) / fmt.width
    if (mean_power > 0) & (mean_power < float("inf")):
        # Into the basis of the codes: the rows are rotated and stored as columns, and then rotated again.
        for first in range(0, fmt.width, BLOCK):
            rows = first + within[:, None]
            entries = moment + _folded_index(tl.maximum(rows, columns), tl.minimum(rows, columns))
            panel = tl.where(rows == columns, damped[None, :], tl.load(entries, real[None, :], 0.0))
            panel *= tl.load(balance + rows) * (factors / mean_power)[None, :]
            tl.store(shaping + columns * fmt.width + rows, rotate(panel, fmt), real[None, :])
        tl.debug_barrier()
        for first in range(0, fmt.width, BLOCK):
            addresses = shaping + (first + within) * fmt.width
            panel = rotate(load_rows(addresses, within < BLOCK, fmt), fmt)
            tl.debug_barrier()
            store_rows(
                addresses, panel + tl.where(first + within[:, None] == columns, DAMPING, 0.0), within < BLOCK, fmt
            )
        tl.debug_barrier()
        factor(shaping, fmt)
    else:
        tl.store(shaping, 0.0)
