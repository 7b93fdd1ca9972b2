"""The shaped rounding of `kvpack.codecs.rounding`, and the factorization that it needs.

Both go through the channels one by one. So each works on a block of 16 at a time, and gets what the other blocks add to
it from one product. `shaping` is a head's float32 [width, width], laid out as in `FrozenStatistics`.

A decode step waits for this, and its cost hangs on the layouts that Triton infers. `make gpu-budget` counts it.
"""

# Tuples grow in loops that Triton unrolls, and it takes no annotation on them.
# mypy: disable-error-code="assignment, misc"

import triton
import triton.language as tl

from kvpack.backends.triton.device.arguments import Format, load_rows, store_rows
from kvpack.codecs import rounding

BLOCK = tl.constexpr(16)
CANDIDATES = tl.constexpr(rounding.CANDIDATES)
#: Rows for each token: one for each candidate step, then one that rounds all to zero, and last the token's own numbers
#: in two parts. So the product that feeds the levels forward does the same for the numbers.
SLOTS = tl.constexpr(triton.next_power_of_2(rounding.CANDIDATES + 3))


@triton.jit
def shaped_levels(
    unit: tl.tensor, steps: tl.tensor, half: tl.tensor, shaping: tl.tensor, fmt: Format
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Rounds each row of `unit` [tokens, padded] with all its `steps` [tokens, SLOTS] at once.

    Returns the half-integer levels as an operand [tokens * SLOTS, padded] and, in the queries' metric, the products of
    the errors with the numbers and with themselves. Levels are exact in float16, and other operands are split in two.
    """
    tokens: tl.constexpr = steps.shape[0]
    rows: tl.constexpr = tokens * SLOTS
    slot, channels = tl.arange(0, rows) % SLOTS, tl.arange(0, fmt.padded)
    holds_numbers, top = (slot[:, None] >= SLOTS - 2).to(tl.float32), tl.where(slot < CANDIDATES, half - 0.5, 0.0)
    parts = tl.permute(_in_two(unit, fmt), (0, 2, 1))[:, None, :, :]
    levels = tl.reshape(tl.broadcast_to(parts, (tokens, SLOTS // 2, 2, fmt.padded)), (rows, fmt.padded))
    levels *= holds_numbers.to(fmt.operand)
    inverse_step = tl.reshape(1.0 / steps, (rows,))[:, None]
    along, power = tl.full((rows,), 0.0, tl.float32), tl.full((rows,), 0.0, tl.float32)
    block = tl.full((rows, BLOCK), 0.0, fmt.operand)
    for first in tl.range(0, fmt.width, BLOCK, disable_licm=True):
        levels = _placed(levels, block, first - BLOCK, fmt)  # at the end of a turn, this would keep two copies alive
        source, target = channels[:, None], first + tl.arange(0, BLOCK)[None, :]
        panel = tl.load(shaping + target * fmt.width + source, source < fmt.width, 0.0)
        above = tl.minimum(tl.maximum((target - source).to(tl.float32), 0.0), 1.0)
        panel = tl.fma(panel, above, _ones_where_equal(source, target))  # these columns of U
        if fmt.operand == tl.float32:
            fed = tl.dot(levels, panel, input_precision="ieee")
        else:
            both = tl.dot(levels, tl.reshape(_in_two(panel, fmt), (fmt.padded, 2 * BLOCK)))
            upper, lower = tl.split(tl.reshape(both, (rows, BLOCK, 2)))
            fed = upper + lower
        seen = tl.sum(tl.reshape(fed * holds_numbers, (tokens, SLOTS, BLOCK)), 1, keep_dims=True)
        seen = tl.reshape(tl.broadcast_to(seen, (tokens, SLOTS, BLOCK)), fed.shape) * inverse_step
        rounded, along, power = _round_block(seen, fed, top, along, power, shaping + first * (fmt.width + 1), fmt)
        block = rounded.to(fmt.operand)
    levels = _placed(levels, block, fmt.width - BLOCK, fmt)
    # `along` was summed with the opposite sign.
    return levels, tl.reshape(along, steps.shape) * steps * -steps, tl.reshape(power, steps.shape) * steps * steps


@triton.jit
def _placed(levels: tl.tensor, block: tl.tensor, first: tl.tensor, fmt: Format) -> tl.tensor:
    """Adds a block to its channels. As a product, that leaves the levels in the layout of the tensor cores."""
    placing = _ones_where_equal(tl.arange(0, BLOCK)[:, None] + first, tl.arange(0, fmt.padded)[None, :])
    return tl.dot(block, placing.to(fmt.operand), levels, input_precision="ieee", out_dtype=fmt.operand)


@triton.jit
def _ones_where_equal(one: tl.tensor, other: tl.tensor) -> tl.tensor:
    """Each comparison would wait for a predicate register."""
    return tl.maximum(1.0 - tl.abs((one - other).to(tl.float32)), 0.0)


@triton.jit
def _round_block(
    seen: tl.tensor, fed: tl.tensor, top: tl.tensor, along: tl.tensor, power: tl.tensor, corner: tl.tensor, fmt: Format
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Works in steps. `corner` is the block's first weight. Each row lies in one thread, which waits for no other."""
    # Triton takes layouts from products and from loads. So `seen` meets the product's result before it is taken apart,
    # and each row loads the factors for itself. Otherwise every thread would do the work of 16.
    numbers, shortfalls, levels = _columns(tl.fma(fed, 0.0, seen), 4), _columns(fed - seen, 4), ()
    quad = corner + tl.full((top.shape[0], 1), 0, tl.int32) + tl.arange(0, 4)[None, :]
    for channel in tl.static_range(BLOCK):
        shortfall, factors = shortfalls[channel], ()  # minus the target, which saves negating each level
        for column in tl.static_range(0, channel + 1, 4):
            factors += _columns(tl.load(quad + (channel * fmt.width + column)), 2)
        for earlier in tl.static_range(channel):
            shortfall = tl.fma(levels[earlier], factors[earlier], shortfall)
        levels += (tl.minimum(tl.maximum(0.5 - tl.ceil(shortfall), -top), top),)
        excess = levels[channel] + shortfall
        weighted = factors[channel] * excess
        along, power = tl.fma(weighted, numbers[channel], along), tl.fma(weighted, excess, power)
    return _side_by_side(levels), along, power


@triton.jit
def factor(matrix: tl.tensor, fmt: Format) -> None:
    """Replace a symmetric matrix by its factors, from the last row to the first."""
    within, channels = tl.arange(0, BLOCK), tl.arange(0, fmt.padded)[None, :]
    everything = within < BLOCK
    for turn in range(fmt.width // BLOCK):
        first = fmt.width - (turn + 1) * BLOCK
        addresses = matrix + (first + within) * fmt.width
        panel = load_rows(addresses, everything, fmt)
        for done in range(first + BLOCK, fmt.width, BLOCK):
            finished = matrix + (done + within) * fmt.width
            columns = tl.load(finished[None, :] + first + within[:, None]) * tl.load(finished + done + within)[None, :]
            panel = tl.dot(-columns, load_rows(finished, everything, fmt), panel, input_precision="ieee")
        for count in range(BLOCK):
            row = BLOCK - 1 - count
            is_row, is_column = within[:, None] == row, channels == first + row
            pivots = tl.sum(tl.where(is_row, panel, 0.0), 0, keep_dims=True)
            column = tl.sum(tl.where(is_column, panel, 0.0), 1, keep_dims=True)
            weight = tl.sum(tl.where(is_column, pivots, 0.0), 1, keep_dims=True)
            multiples = tl.where(channels < first + row, pivots / weight, 0.0)
            panel -= tl.where(within[:, None] < row, column, 0.0) * multiples
            panel = tl.where(is_row, tl.where(is_column, weight, multiples), panel)
        tl.debug_barrier()  # several warps may hold one number, and all must read it before one writes
        store_rows(addresses, panel, everything, fmt)
        tl.debug_barrier()


@triton.jit
def _in_two(x: tl.tensor, fmt: Format) -> tl.tensor:
    """Along a new last axis, the nearest operand and what it leaves."""
    high = x.to(fmt.operand)
    return tl.join(high, (x - high.to(tl.float32)).to(fmt.operand))


@triton.jit
def _columns(block: tl.tensor, halvings: tl.constexpr) -> tl.tuple:
    parts = (tl.reshape(block, (block.shape[0], 2, 2, 2, 2) if halvings == 4 else (block.shape[0], 2, 2)),)
    for _ in tl.static_range(halvings):
        evens, odds = (), ()
        for index in tl.static_range(len(parts)):
            even, odd = tl.split(parts[index])
            evens += (even,)
            odds += (odd,)
        parts = evens + odds
    return parts


@triton.jit
def _side_by_side(parts: tl.tuple) -> tl.tensor:
    """The inverse of `_columns`."""
    for _ in tl.static_range(4):
        joined = ()
        for index in tl.static_range(len(parts) // 2):
            joined += (tl.join(parts[index], parts[index + len(parts) // 2]),)
        parts = joined
    return tl.reshape(parts[0], (parts[0].shape[0], BLOCK))
