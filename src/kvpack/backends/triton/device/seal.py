"""Encodes tiles of the pack formats as `kvpack.codecs.pack` does, but without shaped rounding."""

import triton
import triton.language as tl

from kvpack.backends.triton.device.arguments import (
    PAGE,
    SINKS,
    Format,
    Pool,
    Rows,
    Sequence,
    exact_addresses,
    load_rows,
    row_addresses,
)
from kvpack.backends.triton.device.decode import after_codes
from kvpack.backends.triton.device.lanes import store_codes
from kvpack.backends.triton.device.numbers import finite_or_zero, largest_magnitude, widen
from kvpack.backends.triton.device.rotation import rotate
from kvpack.codecs import pack, rounding

CANDIDATES = tl.constexpr(rounding.CANDIDATES)
SMALLEST_ROW = tl.constexpr(rounding.SMALLEST_ROW)
NAN_SCALE = tl.constexpr(pack.NAN_SCALE)
GAUSSIAN_STEP = tl.constexpr(tuple(rounding.GAUSSIAN_STEP.get(bits, 0.0) for bits in range(5)))


@triton.jit
def unencoded_rows(pool: Pool, chunk: Rows, sequence: Sequence, positions: tl.tensor) -> tl.tensor:
    """float32 [tokens, padded] out of the exact rows and the chunk. Positions past the chunk's end are zero."""
    tokens = positions - sequence.length
    in_chunk = (tokens >= 0) & (tokens < sequence.tokens)
    rows = widen(load_rows(row_addresses(chunk, sequence, sequence.head, tokens), in_chunk, pool.format))
    if pool.format.family == "pack":
        held = load_rows(exact_addresses(pool, sequence, positions), tokens < 0, pool.format)
        rows = tl.where(in_chunk[:, None], rows, widen(held))
    return rows


@triton.jit
def page_mean(pool: Pool, chunk: Rows, sequence: Sequence, origin: tl.tensor, tile: tl.constexpr) -> tl.tensor:
    """float32 [1, padded], without the sinks."""
    sums = tl.full((tile, pool.format.padded), 0.0, tl.float32)
    for first in range(0, PAGE, tile):
        positions = origin + first + tl.arange(0, tile)
        rows = finite_or_zero(unencoded_rows(pool, chunk, sequence, positions))
        sums += tl.where(positions[:, None] >= SINKS, rows, 0.0)
    return tl.div_rn(tl.sum(sums, 0, keep_dims=True), tl.where(origin == 0, PAGE - SINKS, PAGE).to(tl.float32))


@triton.jit
def seal_tile(page: tl.tensor, first: tl.tensor, x: tl.tensor, fresh: tl.tensor, fmt: Format) -> None:
    """`x` is centred and balanced. Of a few step sizes, each row takes the one that errs least."""
    x = rotate(x, fmt)
    peak = largest_magnitude(x, 1)
    finite = peak < float("inf")
    usable = finite & (peak > SMALLEST_ROW)
    real = tl.arange(0, fmt.padded)[None, :] < fmt.width
    unit = tl.where(real, tl.where(usable, x / peak, 1.0), 0.0)
    energy = tl.sum(unit * unit, 1, keep_dims=True)

    best_step, best_gain, least = energy, energy, tl.full(peak.shape, float("inf"), tl.float32)
    for candidate in range(CANDIDATES):
        if fmt.bits == 8:
            step = tl.full(peak.shape, 1 / 128, tl.float32) * (1.0 + 0.01 * candidate)
        else:
            step = tl.sqrt_rn(energy / fmt.width) * (GAUSSIAN_STEP[fmt.bits] * (0.82 + 0.1 * candidate))
        residue = tl.where(real, unit - (_nearest_levels(unit, step, fmt) + 0.5) * step, 0.0)
        along = tl.sum(unit * residue, 1, keep_dims=True)
        gain = energy / (energy - along)
        error = gain * gain * (tl.sum(residue * residue, 1, keep_dims=True) - along * along / energy)
        better = (error < least) & (gain > 0)
        best_step, best_gain = tl.where(better, step, best_step), tl.where(better, gain, best_gain)
        least = tl.where(better, error, least)

    codes = tl.where(usable, _nearest_levels(unit, best_step, fmt).to(tl.int32) + 2 ** (fmt.bits - 1), 0)
    store_codes(page, first, codes, fresh, fmt)
    scales = ((best_gain * best_step * peak).to(tl.int32, bitcast=True) + 0x4000) >> 15
    scales = tl.where(usable, scales, tl.where(finite, 0, NAN_SCALE)).to(tl.uint16)
    tokens = first + tl.arange(0, x.shape[0])[:, None]
    tl.store(after_codes(page, fmt, tl.uint16) + tokens, scales, fresh[:, None])


@triton.jit
def _nearest_levels(unit: tl.tensor, step: tl.tensor, fmt: Format) -> tl.tensor:
    half: tl.constexpr = 2 ** (fmt.bits - 1)
    return tl.minimum(tl.maximum(tl.floor(unit * (1.0 / step)), -1.0 * half), half - 1.0)
