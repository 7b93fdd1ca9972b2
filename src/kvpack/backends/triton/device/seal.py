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
from kvpack.backends.triton.device.shaping import fed_forward, load_weights, nearest_levels, shaped_targets
from kvpack.codecs import pack, rounding

CANDIDATES = tl.constexpr(rounding.CANDIDATES)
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
    seen = tl.where(real, tl.where(usable, x / peak, 1.0), 0.0)
    deviation = tl.sqrt_rn(tl.sum(seen * seen, 1, keep_dims=True) / fmt.width)
    weights, half = real.to(tl.float32), (1 << page.bits - 1).to(tl.float32)
    if shaping is not None:
        shaped = tl.load(shaping) != 0.0
        if shaped:
            seen, weights = fed_forward(seen, shaping, fmt), load_weights(shaping, fmt)
    energy = tl.sum(weights * seen * seen, 1, keep_dims=True)

    best_levels, best_scale = tl.full(x.shape, 0.0, tl.float32), tl.full(peak.shape, 0.0, tl.float32)
    least = tl.full(peak.shape, float("inf"), tl.float32)
    for candidate in range(CANDIDATES):
        step, targets = _step(deviation, page.bits, candidate), seen
        if shaping is not None:  # noqa: SIM102  (the outer test is made at compile time)
            if shaped:
                targets = shaped_targets(seen, step, half, shaping, fmt)
        levels = nearest_levels(targets, 1.0 / step, half)
        residue = targets - (levels + 0.5) * step
        along = tl.sum(weights * seen * residue, 1, keep_dims=True)
        gain = energy / (energy - along)
        error = gain * gain * (tl.sum(weights * residue * residue, 1, keep_dims=True) - along * along / energy)
        better = (error < least) & (gain > 0)
        best_levels, best_scale = tl.where(better, levels, best_levels), tl.where(better, gain * step, best_scale)
        least = tl.where(better, error, least)

    store_codes(page, first, tl.where(usable, (best_levels + half).to(tl.int32), 0), fresh, fmt)
    scales = ((best_scale * peak).to(tl.int32, bitcast=True) + 0x4000) >> 15
    scales = tl.where(usable, scales, tl.where(finite, 0, NAN_SCALE)).to(tl.uint16)
    tokens = first + tl.arange(0, x.shape[0])[:, None]
    tl.store(after_codes(page, fmt, tl.uint16) + tokens, scales, fresh[:, None])


@triton.jit
def _step(deviation: tl.tensor, bits: tl.tensor, candidate: tl.tensor) -> tl.tensor:
    gaussian = tl.full((), 0.0, tl.float32)
    for width in tl.static_range(2, 7):
        gaussian = tl.where(bits == width, GAUSSIAN_STEP[width], gaussian)
    return tl.where(bits == 8, (1.0 + 0.01 * candidate) / 128, deviation * (gaussian * (0.82 + 0.1 * candidate)))
