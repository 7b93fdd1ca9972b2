"""Online softmax over tiles, and the merge of partial results. Scores and log-sum-exps are in bits, not nats.

Tensor cores multiply float16, whose range is small. So each row of queries and of weights is scaled to just under
2**15 on its way in, and the factor is undone in float32.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from kvpack.backends.triton.device.arguments import Format, Page
from kvpack.backends.triton.device.decode import has_token_scales, load_mean
from kvpack.backends.triton.device.lanes import LEVEL_GAIN, depth_worths, has_raw_codes, in_operand_order, zero_code
from kvpack.backends.triton.device.numbers import largest_magnitude, power_of_two

LOG2_E = tl.constexpr(1.4426950408889634)
LIFT_BITS = tl.constexpr(14)
LIFT = tl.constexpr(2.0**14)
SMALLEST_UNIT = tl.constexpr(2.0**-112)


class Operands(NamedTuple):
    """Queries [rows, padded] as (high + low) * factor."""

    high: tl.tensor
    low: tl.tensor
    factor: tl.tensor  # [rows, 1]
    offset: tl.tensor  # [rows, 1]: what takes the zero code out of the products with raw codes


class Running(NamedTuple):
    peak: tl.tensor  # [rows]: the largest score
    totals: tl.tensor  # [rows, tile]: summed only at the end, which saves each tile a reduction across warps
    unit: tl.tensor  # [rows]: the largest weight * token scale
    sums: tl.tensor  # [rows, padded], in units of unit / LIFT


class Partial(NamedTuple):
    out: tl.tensor
    lse: tl.tensor


@triton.jit
def as_operands(q: tl.tensor, factor: tl.tensor, fmt: Format) -> Operands:
    q = in_operand_order(q, fmt)
    factors = tl.full((q.shape[0], 1), LOG2_E, tl.float32) * factor
    if fmt.operand == tl.float16:
        q, factors = _lifted(q, factors)
    raw: tl.constexpr = has_raw_codes(fmt.side, fmt.family, fmt.bits, fmt.transposed)
    if raw:
        worths = in_operand_order(depth_worths(fmt), fmt)
        q /= worths
    high = q.to(fmt.operand)
    low = (q - high.to(tl.float32)).to(fmt.operand)
    offset = factors * 0.0
    if raw:
        rounded = high.to(tl.float32) + low.to(tl.float32) if fmt.split_queries else high.to(tl.float32)
        factors /= LEVEL_GAIN
        offset = tl.sum(rounded * worths, 1, keep_dims=True) * factors * -zero_code(fmt.family, fmt.bits)
        factors *= 2.0**24
    return Operands(high, low, factors, offset)


@triton.jit
def mean_operands(q: tl.tensor, factor: tl.tensor, fmt: Format) -> Operands:
    """For `score_mean`. A page's mean may be far larger than its keys' spread, so these keep 22 bits or more."""
    factors = tl.full((q.shape[0], 1), LOG2_E, tl.float32) * factor
    if fmt.transposed:
        q, factors = _lifted(q, factors)
        high = q.to(tl.float16)
        return Operands(high, (q - high.to(tl.float32)).to(tl.float16), factors, factors)
    else:
        return Operands(q, q, factors, factors)


@triton.jit
def score_mean(q: Operands, page: Page, fmt: Format) -> tl.tensor:
    """[rows, 1]: what the page's mean adds to each of its scores."""
    if fmt.transposed:
        means = tl.broadcast_to(load_mean(page, fmt, 1), (16, fmt.padded))
        products = _multiply(q.high, means, tl.full((q.high.shape[0], 16), 0.0, tl.float32), fmt)
        return tl.sum(_multiply(q.low, means, products, fmt), 1, keep_dims=True) * (q.factor / 16)
    else:
        return tl.sum(q.high * load_mean(page, fmt, q.high.shape[0]).to(tl.float32), 1, keep_dims=True) * q.factor


@triton.jit
def _lifted(q: tl.tensor, factors: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    exponent = (largest_magnitude(q, 1).to(tl.int32, bitcast=True) >> 23) - 127
    shift = tl.maximum(exponent - LIFT_BITS, -100)
    return q * power_of_two(-shift), factors * power_of_two(shift)


@triton.jit
def _multiply(rows: tl.tensor, tile: tl.tensor, sums: tl.tensor, fmt: Format) -> tl.tensor:
    """sums + rows @ tile.T"""
    if fmt.transposed:
        return tl.trans(tl.dot(tile, tl.trans(rows), tl.trans(sums), input_precision=fmt.precision))
    else:
        return tl.dot(rows, tl.trans(tile), sums, input_precision=fmt.precision)


@triton.jit
def score(q: Operands, keys: tl.tensor, scales: tl.tensor, fmt: Format) -> tl.tensor:
    if fmt.operand == tl.float32 and fmt.precision == "ieee":
        # The keys pass through shared memory. Left to itself, Triton waits for them only after each thread has
        # fetched whole rows of queries, which spills.
        tl.debug_barrier()
    products = _multiply(q.high, keys, tl.full((q.high.shape[0], keys.shape[0]), 0.0, tl.float32), fmt)
    if fmt.split_queries:
        products = _multiply(q.low, keys, products, fmt)
    scores = products * q.factor
    if has_raw_codes(fmt.side, fmt.family, fmt.bits, fmt.transposed):
        scores += q.offset
    if has_token_scales(fmt.family, fmt.name):
        scores *= scales[None, :]
    return scores


@triton.jit
def soft_cap(scores: tl.tensor, cap: tl.tensor) -> tl.tensor:
    x = scores * (1.0 / cap / LOG2_E)
    tanh = 1.0 - 2.0 / (tl.exp2(x * (2.0 * LOG2_E)) + 1.0)
    # That form cancels near zero, where a large cap would magnify its error.
    return tl.where(tl.abs(x) < 0.03, scores * (1.0 - x * x / 3.0), tanh * cap * LOG2_E)


@triton.jit
def begin(rows: tl.constexpr, tile: tl.constexpr, fmt: Format) -> Running:
    return Running(
        tl.full((rows,), -float("inf"), tl.float32),
        tl.full((rows, tile), 0.0, tl.float32),
        tl.full((rows,), SMALLEST_UNIT if has_token_scales(fmt.family, fmt.name) else 1.0, tl.float32),
        tl.full((rows, fmt.padded), 0.0, tl.float32),
    )


@triton.jit
def accumulate(running: Running, scores: tl.tensor, values: tl.tensor, scales: tl.tensor, fmt: Format) -> Running:
    """`scores` is -inf where a token is not visible."""
    peak = tl.maximum(running.peak, tl.max(scores, 1))
    base = tl.where(peak == -float("inf"), 0.0, peak)
    decay, weights = tl.exp2(running.peak - base), tl.exp2(scores - base[:, None])
    totals = running.totals * decay[:, None] + weights
    unit = running.unit
    if has_token_scales(fmt.family, fmt.name):
        weights *= scales[None, :]
        unit = tl.maximum(tl.maximum(unit * decay, tl.max(weights, 1)), SMALLEST_UNIT)
        inverse = 1.0 / unit
        decay *= running.unit
        decay *= inverse
        weights *= (inverse * LIFT if fmt.operand == tl.float16 else inverse)[:, None]
    elif fmt.operand == tl.float16:
        weights *= LIFT
    sums = _multiply(in_operand_order(weights.to(fmt.operand), fmt), values, running.sums * decay[:, None], fmt)
    return Running(peak, totals, unit, sums)


@triton.jit
def normalize(running: Running, gain: tl.tensor, fmt: Format) -> Partial:
    total = tl.sum(running.totals, 1)
    factor = tl.where(total == 0.0, 0.0, (gain / LIFT if fmt.operand == tl.float16 else gain) / total)
    return Partial(running.sums * factor[:, None] * running.unit[:, None], running.peak + tl.log2(total))


@triton.jit
def merge(one: Partial, other: Partial) -> Partial:
    peak = tl.maximum(one.lse, other.lse)
    base = tl.where(peak == -float("inf"), 0.0, peak)
    weight, other_weight = tl.exp2(one.lse - base), tl.exp2(other.lse - base)
    total = weight + other_weight
    inverse = tl.where(total == 0.0, 0.0, 1.0 / total)
    out = one.out * (weight * inverse)[:, None] + other.out * (other_weight * inverse)[:, None]
    return Partial(out, base + tl.log2(total))


@triton.jit
def merge_all(parts: Partial) -> Partial:
    """`merge` along the first axis."""
    peak = tl.max(parts.lse, 0)
    base = tl.where(peak == -float("inf"), 0.0, peak)
    weights = tl.exp2(parts.lse - base[None, :])
    total = tl.sum(weights, 0)
    inverse = tl.where(total == 0.0, 0.0, 1.0 / total)
    return Partial(tl.sum(parts.out * weights[:, :, None], 0) * inverse[:, None], base + tl.log2(total))
