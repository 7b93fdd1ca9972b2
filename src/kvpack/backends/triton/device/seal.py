"""Encodes tiles of the pack formats as `kvpack.codecs.pack` does."""

import triton
import triton.language as tl

from kvpack.backends.triton.device.arguments import (
    PAGE,
    SINKS,
    Format,
    Page,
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
from kvpack.backends.triton.device.shaping import CANDIDATES, SLOTS, shaped_levels
from kvpack.codecs import pack, rounding

SMALLEST_ROW = tl.constexpr(rounding.SMALLEST_ROW)
NAN_SCALE = tl.constexpr(pack.NAN_SCALE)
GAUSSIAN_STEP = tl.constexpr(tuple(rounding.GAUSSIAN_STEP.get(bits, 0.0) for bits in range(8)))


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
def seal_tile(page: Page, first: tl.tensor, x: tl.tensor, fresh: tl.tensor, shaping: tl.tensor, fmt: Format) -> None:
    """`x` is centred and balanced. Of a few step sizes, each row takes the one that errs least.

    `shaping` is this head's factors, or None.
    """
    x = rotate(x, fmt)
    peak = largest_magnitude(x, 1)
    finite = peak < float("inf")
    usable = finite & (peak > SMALLEST_ROW)
    real = tl.arange(0, fmt.padded)[None, :] < fmt.width
    unit = tl.where(real, tl.where(usable, x / peak, 1.0), 0.0)
    deviation = tl.sqrt_rn(tl.sum(unit * unit, 1, keep_dims=True) / fmt.width)
    if shaping is None:  # noqa: SIM114  (this test is made at compile time)
        codes, scale = _round_plainly(unit, deviation, page.bits, fmt)
    elif tl.load(shaping) == 0.0:
        codes, scale = _round_plainly(unit, deviation, page.bits, fmt)
    else:
        codes, scale = _round_shaped(unit, deviation, page.bits, shaping, fmt)

    store_codes(page, first, tl.where(usable, codes, 0), fresh, fmt)
    scales = ((scale * peak).to(tl.int32, bitcast=True) + 0x4000) >> 15
    scales = tl.where(usable, scales, tl.where(finite, 0, NAN_SCALE)).to(tl.uint16)
    tokens = first + tl.arange(0, x.shape[0])[:, None]
    tl.store(after_codes(page, fmt, tl.uint16) + tokens, scales, fresh[:, None])


@triton.jit
def _round_plainly(unit: tl.tensor, deviation: tl.tensor, bits: tl.tensor, fmt: Format) -> tuple[tl.tensor, tl.tensor]:
    real, half = tl.arange(0, fmt.padded)[None, :] < fmt.width, (1 << bits - 1).to(tl.float32)
    energy = tl.sum(unit * unit, 1, keep_dims=True)
    best_levels, scale = tl.full(unit.shape, 0.0, tl.float32), tl.full(energy.shape, 0.0, tl.float32)
    least = tl.full(energy.shape, float("inf"), tl.float32)
    for candidate in range(CANDIDATES):
        step = _step(deviation, bits, candidate)
        levels = tl.minimum(tl.maximum(tl.floor(unit * (1.0 / step)), -half), half - 1.0)
        residue = tl.where(real, unit - (levels + 0.5) * step, 0.0)
        along, power = tl.sum(unit * residue, 1, keep_dims=True), tl.sum(residue * residue, 1, keep_dims=True)
        gain, error = _judged(energy, along, power)
        better = error < least
        best_levels, scale = tl.where(better, levels, best_levels), tl.where(better, gain * step, scale)
        least = tl.minimum(error, least)
    return (best_levels + half).to(tl.int32), scale


@triton.jit
def _round_shaped(
    unit: tl.tensor, deviation: tl.tensor, bits: tl.tensor, shaping: tl.tensor, fmt: Format
) -> tuple[tl.tensor, tl.tensor]:
    slot, half = tl.arange(0, SLOTS)[None, :], (1 << bits - 1).to(tl.float32)
    steps = _step(deviation, bits, slot)
    levels, along, power = shaped_levels(unit, steps, half, shaping, fmt)
    energy = tl.sum(tl.where(slot == CANDIDATES, power, 0.0), 1, keep_dims=True)  # the error of rounding all to zero
    gain, error = _judged(energy, along, power)
    error = tl.where(slot < CANDIDATES, error, float("inf"))
    least = tl.min(error, 1, keep_dims=True)
    best = tl.min(tl.where((error == least) & (least < float("inf")), slot, CANDIDATES), 1, keep_dims=True)
    scale = tl.sum(tl.where((slot == best) & (slot < CANDIDATES), gain * steps, 0.0), 1, keep_dims=True)
    picks = tl.arange(0, levels.shape[0])[None, :] == tl.arange(0, unit.shape[0])[:, None] * SLOTS + best
    return (tl.dot(picks.to(fmt.operand), levels, input_precision="ieee") + half).to(tl.int32), scale


@triton.jit
def _judged(energy: tl.tensor, along: tl.tensor, power: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The gain that keeps x . x_hat = x . x, and the error with it, which is infinite if there is no such gain."""
    gain = energy / (energy - along)
    error = gain * gain * (power - along * along / energy)
    return gain, tl.where((gain > 0) & (error < float("inf")), error, float("inf"))


@triton.jit
def _step(deviation: tl.tensor, bits: tl.tensor, candidate: tl.tensor) -> tl.tensor:
    gaussian = tl.full((), 0.0, tl.float32)
    for width in tl.static_range(2, 7):
        gaussian = tl.where(bits == width, GAUSSIAN_STEP[width], gaussian)
    return tl.where(bits == 8, (1.0 + 0.01 * candidate) / 128, deviation * (gaussian * (0.82 + 0.1 * candidate)))
