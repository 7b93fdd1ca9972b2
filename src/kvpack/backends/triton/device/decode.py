"""The stage of attention that knows each format: from a page's bytes to an operand of `tl.dot`.

A stored number is tile * the token's scale * the head's gain. Slots that are not `wanted` may hold any bytes, so such
values come back finite, with a scale of zero.
"""

import triton
import triton.language as tl

from kvpack.backends.triton.device.arguments import PAGE, Format, Page, Pool, Sequence, load_rows
from kvpack.backends.triton.device.lanes import LEVEL_GAIN, in_operand_order, load_levels
from kvpack.backends.triton.device.numbers import (
    as_operand,
    e4m3_pair_bits,
    from_e4m3,
    halves,
    power_of_two,
)

# An MX token's largest block scale becomes 2**12, so that 6 times it fits float16 with all the room left below.
MX_HEADROOM = tl.constexpr(12)


@triton.constexpr_function
def has_token_scales(family: str, name: str) -> bool:
    return family in ("int8", "pack", "fp4") and name != "nvfp4"


@triton.constexpr_function
def float_type(name: str) -> tl.dtype:
    return getattr(tl, name)


@triton.jit
def head_gain(pool: Pool, sequence: Sequence) -> tl.tensor:
    if pool.format.family == "fp8" or pool.format.name == "nvfp4":
        return tl.load(pool.scale + sequence.head)
    else:
        return tl.full(
            (), LEVEL_GAIN if pool.format.family == "pack" or pool.format.family == "int8" else 1.0, tl.float32
        )


@triton.jit
def after_codes(page: Page, fmt: Format, dtype: tl.constexpr) -> tl.tensor:
    """Where the scales begin."""
    return (page.at + PAGE * fmt.width // 8 * page.bits).to(tl.pointer_type(dtype))


@triton.jit
def load_mean(page: Page, fmt: Format, rows: tl.constexpr) -> tl.tensor:
    """float16 [rows, padded], with every row the same."""
    channels = tl.broadcast_to(tl.arange(0, fmt.padded)[None, :], (rows, fmt.padded))
    return tl.load(after_codes(page, fmt, tl.float16) + PAGE + channels, channels < fmt.width, 0.0)


@triton.jit
def decode_tile(page: Page, first: tl.tensor, wanted: tl.tensor, fmt: Format) -> tuple[tl.tensor, tl.tensor]:
    """Keys as [tokens, padded] or values as [padded, tokens], `in_operand_order`, and float32 scales [tokens]."""
    tokens = first + tl.arange(0, wanted.shape[0])
    scales = wanted.to(tl.float32)
    if fmt.family == "int8":
        tile = load_levels(page, first, fmt, wanted.shape[0])
        scales = tl.where(wanted, tl.load(after_codes(page, fmt, tl.float32) + tokens), 0.0)
    elif fmt.family == "pack":
        tile = load_levels(page, first, fmt, wanted.shape[0])
        bits = tl.load(after_codes(page, fmt, tl.uint16) + tokens).to(tl.uint32) << 15
        scales = tl.where(wanted, bits.to(tl.float32, bitcast=True), 0.0)
    elif fmt.family == "fp4":
        tile, scales = _decode_fp4(page, first, wanted, fmt)
    else:
        if fmt.side == "keys":
            wanted = tl.full(wanted.shape, True, tl.int1)  # a mask costs instructions, and these scores are dropped
        if fmt.family == "float":
            tile = load_rows(page.at.to(tl.pointer_type(float_type(fmt.name))) + tokens * fmt.width, wanted, fmt)
        else:
            tile = _decode_fp8(page, tokens, wanted, fmt)
        if fmt.side == "values":
            tile = tl.trans(tile)
    return as_operand(tile, fmt), scales


@triton.jit
def _decode_fp8(page: Page, tokens: tl.tensor, wanted: tl.tensor, fmt: Format) -> tl.tensor:
    if fmt.reads_fp8:
        codes = load_rows(page.at + tokens * fmt.width, wanted, fmt)
        return codes.to(tl.float8e4nv if fmt.name == "fp8_e4m3" else tl.float8e5, bitcast=True).to(tl.float16)
    else:
        columns = tl.arange(0, fmt.padded // 4)[None, :]
        addresses = page.at.to(tl.pointer_type(tl.uint32)) + tokens[:, None] * (fmt.width // 4) + columns
        words = tl.load(addresses, wanted[:, None] & (columns < fmt.width // 4), 0)
        pairs = tl.join(words << 8, words) & 0xFF00FF00
        # e5m2 is the high byte of a float16. e4m3 is scaled back here and not in the gain, because gfx90a's matrix
        # cores flush subnormal operands.
        numbers = halves(e4m3_pair_bits(pairs)) * 256.0 if fmt.name == "fp8_e4m3" else halves(pairs)
        return tl.reshape(tl.permute(numbers, (0, 1, 3, 2)), (tokens.shape[0], fmt.padded))


@triton.jit
def _decode_fp4(page: Page, first: tl.tensor, wanted: tl.tensor, fmt: Format) -> tuple[tl.tensor, tl.tensor]:
    count: tl.constexpr = wanted.shape[0]
    blocks = tl.arange(0, fmt.padded // fmt.block)[:, None]
    addresses = after_codes(page, fmt, tl.uint8) + blocks * PAGE + first + tl.arange(0, count)[None, :]
    scale_bytes = tl.where(wanted[None, :], tl.load(addresses, blocks < fmt.width // fmt.block, 0), 0)
    if fmt.name == "nvfp4":
        block_scales, scales = from_e4m3(scale_bytes, fmt.reads_fp8), wanted.to(tl.float32)
    else:
        exponents = scale_bytes.to(tl.int32) - 127
        largest = tl.max(exponents, 0)
        shared = tl.maximum(largest - MX_HEADROOM, -126)
        block_scales = power_of_two(tl.maximum(exponents - shared[None, :], -126)).to(tl.float16)
        scales = tl.where(wanted, tl.where(largest == 128, float("nan"), power_of_two(shared)), 0.0)
    spread = tl.broadcast_to(block_scales[:, None, :], (fmt.padded // fmt.block, fmt.block, count))
    factors = tl.reshape(spread, (fmt.padded, count))
    factors = in_operand_order(tl.trans(factors) if fmt.side == "keys" else factors, fmt)
    return load_levels(page, first, fmt, count) * factors, scales
