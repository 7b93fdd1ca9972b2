"""Conversions between number formats that give the same bits on every card and in the interpreter."""

import triton
import triton.language as tl

from kvpack.backends.triton.device.arguments import Format

LARGEST_FLOAT16 = tl.constexpr(65504.0)


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.bfloat16:
        return (x.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        return x.to(tl.float32)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """float32 to a model dtype: to nearest even, and float16 saturates."""
    if dtype == tl.bfloat16:
        bits = x.to(tl.int32, bitcast=True)
        rounded = tl.where(x != x, 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
        return rounded.to(tl.int16).to(tl.bfloat16, bitcast=True)
    elif dtype == tl.float16:
        x = tl.where(x > LARGEST_FLOAT16, LARGEST_FLOAT16, x)
        return tl.where(x < -LARGEST_FLOAT16, -LARGEST_FLOAT16, x).to(tl.float16)
    else:
        return x


@triton.jit
def as_operand(x: tl.tensor, fmt: Format) -> tl.tensor:
    if fmt.operand == tl.float32:
        return widen(x)
    else:
        return x.to(fmt.operand)


@triton.jit
def finite_or_zero(x: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(x) < float("inf"), x, 0.0)


@triton.jit
def largest_magnitude(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """NaN wins, as in torch. A maximum of floats would skip it."""
    return tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, axis, keep_dims=True).to(tl.float32, bitcast=True)


@triton.jit
def power_of_two(exponent: tl.tensor) -> tl.tensor:
    """For exponents from -126 to 127."""
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def to_fp8(x: tl.tensor, mantissa_bits: tl.constexpr, hardware: tl.constexpr) -> tl.tensor:
    """The bytes of e4m3fn (3 mantissa bits) or e5m2 (2), rounded to nearest even and saturated."""
    bits = x.to(tl.int32, bitcast=True)
    if hardware:
        code = x.to(tl.float8e4nv if mantissa_bits == 3 else tl.float8e5).to(tl.uint8, bitcast=True).to(tl.int32)
    else:
        bias: tl.constexpr = 7 if mantissa_bits == 3 else 15
        largest: tl.constexpr = 0x43E00000 if mantissa_bits == 3 else 0x47600000  # 448 and 57344
        dropped: tl.constexpr = 23 - mantissa_bits
        magnitude = tl.minimum(bits & 0x7FFFFFFF, largest)
        rounding = 2 ** (dropped - 1) - 1 + (magnitude >> dropped & 1)
        normal = (magnitude - ((127 - bias) << 23) + rounding) >> dropped
        # Adding a number whose last place is worth one subnormal step lets the adder do the rounding.
        anchor: tl.constexpr = 2 ** (dropped + 1 - bias)
        subnormal = (magnitude.to(tl.float32, bitcast=True) + anchor).to(tl.int32, bitcast=True) & 0xFF
        code = tl.where(x != x, 0x7F, tl.where(magnitude < ((128 - bias) << 23), subnormal, normal))
    # The hardware drops the sign of a NaN, which torch keeps.
    return (code | (bits >> 24 & 0x80)).to(tl.uint8)


@triton.jit
def e4m3_pair_bits(pairs: tl.tensor) -> tl.tensor:
    """From a code in the high byte of each half of a uint32, to the float16 bits of value / 256."""
    magnitude = pairs & 0x7F007F00
    is_nan = (magnitude + 0x01000100) & 0x80008000
    return (pairs & 0x80008000) | ((magnitude | is_nan) >> 1)


@triton.jit
def from_e4m3(codes: tl.tensor, hardware: tl.constexpr) -> tl.tensor:
    """Bytes to float16, which holds them exactly."""
    if hardware:
        return codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        return e4m3_pair_bits(codes.to(tl.uint32) << 8).to(tl.uint16).to(tl.float16, bitcast=True) * 256.0


@triton.jit
def halves(pairs: tl.tensor) -> tl.tensor:
    """The two float16 numbers in each uint32, along a new last axis."""
    return tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).to(tl.float16, bitcast=True)
