"""The shaped rounding of `kvpack.codecs.rounding`, and the factorization that it needs.

Both go through the channels one by one. So each works on a block of 16 at a time, and hands a finished block to all
other channels in one product. `shaping` is a head's float32 [width, width], laid out as in `FrozenStatistics`.
"""

import triton
import triton.language as tl

from kvpack.backends.triton.device.arguments import Format, load_rows, store_rows

BLOCK = tl.constexpr(16)


@triton.jit
def nearest_levels(targets: tl.tensor, inverse_step: tl.tensor, half: tl.tensor) -> tl.tensor:
    """Whole numbers n from -half to half - 1, which stand for (n + 0.5) * step."""
    return tl.minimum(tl.maximum(tl.floor(targets * inverse_step), -half), half - 1.0)


@triton.jit
def load_weights(shaping: tl.tensor, fmt: Format) -> tl.tensor:
    channels = tl.arange(0, fmt.padded)[None, :]
    return tl.load(shaping + channels * (fmt.width + 1), channels < fmt.width, 0.0)


@triton.jit
def fed_forward(rows: tl.tensor, shaping: tl.tensor, fmt: Format) -> tl.tensor:
    """rows @ U"""
    seen = rows
    for first in range(0, fmt.width, BLOCK):
        seen = tl.dot(_block_of(rows, first), _feedback(shaping, first, fmt), seen, input_precision="ieee")
    return seen


@triton.jit
def shaped_targets(seen: tl.tensor, step: tl.tensor, half: tl.tensor, shaping: tl.tensor, fmt: Format) -> tl.tensor:
    """Each channel's number plus the errors that earlier channels feed into it: what is to be rounded there.

    `seen` is `fed_forward`, and so already has the numbers of the earlier channels. Their levels are taken out here.
    """
    targets, inverse_step, within = seen, 1.0 / step, tl.arange(0, BLOCK)[None, :]
    for first in range(0, fmt.width, BLOCK):
        block = _block_of(targets, first)
        for channel in range(BLOCK - 1):
            feedback = tl.load(shaping + (first + within) * fmt.width + first + channel, within > channel, 0.0)
            target = tl.sum(tl.where(within == channel, block, 0.0), 1, keep_dims=True)
            block -= (nearest_levels(target, inverse_step, half) + 0.5) * step * feedback
        rounded = (nearest_levels(block, inverse_step, half) + 0.5) * step
        targets = tl.dot(-rounded, _feedback(shaping, first, fmt), targets, input_precision="ieee")
        # The product rounds in another order, which could tip a tie away from the level that was fed forward.
        spread = tl.broadcast_to(block[:, None, :], (seen.shape[0], fmt.padded // BLOCK, BLOCK))
        here = tl.arange(0, fmt.padded)[None, :] // BLOCK == first // BLOCK
        targets = tl.where(here, tl.reshape(spread, seen.shape), targets)
    return targets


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
def _block_of(rows: tl.tensor, first: tl.tensor) -> tl.tensor:
    blocks = tl.reshape(rows, (rows.shape[0], rows.shape[1] // BLOCK, BLOCK))
    return tl.sum(tl.where(tl.arange(0, blocks.shape[1])[None, :, None] == first // BLOCK, blocks, 0.0), 1)


@triton.jit
def _feedback(shaping: tl.tensor, first: tl.tensor, fmt: Format) -> tl.tensor:
    """[BLOCK, padded]: those rows of U, less its diagonal."""
    source, target = first + tl.arange(0, BLOCK)[:, None], tl.arange(0, fmt.padded)[None, :]
    return tl.load(shaping + target * fmt.width + source, (target > source) & (target < fmt.width), 0.0)
