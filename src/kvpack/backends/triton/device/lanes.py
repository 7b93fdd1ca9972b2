"""Codes in the order of `kvpack.codecs.lanes`, which explains depths, lanes, groups and quads."""

import triton
import triton.language as tl

from kvpack.backends.triton.device.arguments import PAGE, Format
from kvpack.backends.triton.device.numbers import halves

# `load_levels` returns the levels of int8 and the pack formats divided by this.
LEVEL_GAIN = tl.constexpr(512.0)


@triton.constexpr_function
def _group_depth(bits: int) -> int:
    return 32 if bits == 3 else 32 // bits


@triton.constexpr_function
def _has_half_group(side: str, bits: int, width: int) -> bool:
    return side == "keys" and bits == 3 and width % 32 != 0


@triton.jit
def _word_addresses(
    page: tl.tensor, first: tl.tensor, fmt: Format, tile: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For [lanes, groups]: the address of each group's first word, the distance to its next, and whether it exists."""
    depth: tl.constexpr = _group_depth(fmt.bits)
    words: tl.constexpr = 3 if fmt.bits == 3 else 1
    base = page.to(tl.pointer_type(tl.uint32))
    if fmt.side == "keys":
        lane = first + tl.arange(0, tile)[:, None]
        group = tl.arange(0, (fmt.padded + depth - 1) // depth)[None, :]
        if _has_half_group(fmt.side, fmt.bits, fmt.width):
            lanes = tl.where(group == fmt.width // depth, PAGE // 2, PAGE)
            return base + group * (words * PAGE) + (lane & (lanes - 1)), lanes, group * depth < fmt.width
        else:
            return base + group * (words * PAGE) + lane, PAGE, group * depth < fmt.width
    else:
        lane = tl.arange(0, fmt.padded)[:, None]
        group = first // depth + tl.arange(0, (tile + depth - 1) // depth)[None, :]
        return base + group * (words * fmt.width) + lane, fmt.width, lane < fmt.width


@triton.jit
def _places(first: tl.tensor, fmt: Format, tile: tl.constexpr, step: tl.constexpr) -> tl.tensor:
    """[1, 1, n]: every `step`th depth that a tile has within a group, of which it may cover only a part."""
    depth: tl.constexpr = _group_depth(fmt.bits)
    covered: tl.constexpr = fmt.padded if fmt.side == "keys" else tile
    places = tl.arange(0, (depth if depth < covered else covered) // step)[None, None, :] * step
    if fmt.side == "values" and covered < depth:
        places += first % depth
    return places.to(tl.uint32)


@triton.jit
def _is_late(stride: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """[lanes, groups]. In the group of the 16 channels left over, the second half of the page has quads 4-7."""
    return (stride < PAGE) & (tokens[:, None] >= PAGE // 2)


@triton.jit
def in_operand_order(x: tl.tensor, fmt: Format) -> tl.tensor:
    """Reorder the depths of [n, depth] as `load_levels` has them, if this format has codes in lanes.

    A dot product does not care about the order. In this one, each word is unpacked by one thread, straight into the
    register pairs that tensor cores take.
    """
    if fmt.family == "float" or fmt.family == "fp8":
        return x
    else:
        depth: tl.constexpr = _group_depth(fmt.bits) if _group_depth(fmt.bits) < x.shape[1] else x.shape[1]
        by_byte = tl.reshape(x, (x.shape[0], x.shape[1] // depth, depth // 4, 2, 2))
        return tl.reshape(tl.permute(by_byte, (0, 2, 1, 4, 3)), x.shape)


@triton.jit
def load_levels(page: tl.tensor, first: tl.tensor, fmt: Format, tile: tl.constexpr) -> tl.tensor:
    """float16 [lanes, depth] for `tile` tokens from `first` on. Padded channels hold arbitrary finite numbers."""
    addresses, stride, exists = _word_addresses(page, first, fmt, tile)
    word = tl.load(addresses, exists, 0)
    quad = tl.permute(_places(first, fmt, tile, 4), (0, 2, 1)) // 4
    if fmt.bits == 8:
        levels = _unpack(word, tl.full((1, 1), 0, tl.uint32), fmt)
    elif fmt.bits != 3:
        levels = _unpack(word[:, None, :], quad * fmt.bits, fmt)
    else:
        second, third = tl.load(addresses + stride, exists, 0), tl.load(addresses + 2 * stride, exists, 0)
        q6 = (word >> 6 & 0x03030303) | (third >> 4 & 0x04040404)
        q7 = (second >> 6 & 0x03030303) | (third >> 5 & 0x04040404)
        fourth, lowest_bit = q6 | q7 << 3, quad % 2 * 3
        if _has_half_group(fmt.side, fmt.bits, fmt.width):
            quad = tl.where(_is_late(stride, first + tl.arange(0, tile))[:, None, :], quad ^ 4, quad)
        low = tl.where(quad < 2, word[:, None, :], second[:, None, :])
        levels = _unpack(
            tl.where(quad < 4, low, tl.where(quad < 6, third[:, None, :], fourth[:, None, :])), lowest_bit, fmt
        )
    return tl.reshape(levels, (word.shape[0], fmt.padded if fmt.side == "keys" else tile))


@triton.jit
def _unpack(words: tl.tensor, lowest_bit: tl.tensor, fmt: Format) -> tl.tensor:
    """[...] to [..., 2, 2]: the codes at `lowest_bit` of bytes 0 and 2, then those of bytes 1 and 3.

    Integer-to-float instructions are slow, so codes are put straight into the bits of a float16, two at a time.
    """
    pairs = tl.expand_dims(words, -1) >> (tl.arange(0, 2) * 8).to(tl.uint32)
    # Everything has one shape from here on. Otherwise Triton sends the unpacked tile through shared memory.
    pairs, lowest_bit = tl.broadcast(pairs, tl.expand_dims(lowest_bit, -1))
    if fmt.family == "fp4":
        # E2M1 in the top bit and the lowest exponent bits of a float16 is its value / 2**14.
        return halves((pairs << 9 - lowest_bit & 0x0E000E00) | (pairs << 12 - lowest_bit & 0x80008000)) * 16384.0
    else:
        subnormal = halves(pairs & ((2**fmt.bits - 1) * 0x00010001 << lowest_bit))  # code * 2**(lowest_bit - 24)
        factor = halves((30 - lowest_bit) * 0x04000400)  # 2**(15 - lowest_bit)
        zero: tl.constexpr = 128 if fmt.family == "int8" else (2**fmt.bits - 1) / 2
        return subnormal * factor - zero / LEVEL_GAIN


@triton.jit
def store_codes(page: tl.tensor, first: tl.tensor, codes: tl.tensor, fresh: tl.tensor, fmt: Format) -> None:
    """Write the `fresh` rows of codes [tokens, padded], and keep every other bit of the words that they share."""
    tile: tl.constexpr = codes.shape[0]
    wanted = fresh[:, None] & (tl.arange(0, fmt.padded)[None, :] < fmt.width)
    # The low byte is the code and the next one its mask, so that both are rearranged at once.
    matrix = tl.where(wanted, codes | ((2**fmt.bits - 1) << 8), 0).to(tl.uint32)
    if fmt.side == "values":
        matrix = tl.trans(matrix)
    place = _places(first, fmt, tile, 1)
    matrix = tl.reshape(matrix, (matrix.shape[0], matrix.shape[1] // place.shape[2], place.shape[2]))

    addresses, stride, exists = _word_addresses(page, first, fmt, tile)
    quad = place // 4
    if _has_half_group(fmt.side, fmt.bits, fmt.width):
        quad = tl.where(_is_late(stride, first + tl.arange(0, tile))[:, :, None], quad ^ 4, quad)
    for word in tl.static_range(3 if fmt.bits == 3 else 1):
        if fmt.bits != 3:
            pieces = matrix << quad * fmt.bits
        elif word < 2:
            pieces = tl.where(quad == 6 + word, (matrix & 0x0303) << 6, 0)
        else:
            pieces = tl.where(quad >= 6, (matrix >> 2 & 0x0101) << quad, 0)
        if fmt.bits == 3:
            pieces = tl.where(quad // 2 == word, matrix << quad % 2 * 3, pieces)
        new = tl.sum((pieces & 0xFF) << place % 4 * 8, 2)
        replaced = tl.sum((pieces >> 8) << place % 4 * 8, 2)
        old = tl.load(addresses + word * stride, exists, 0)
        tl.store(addresses + word * stride, (old & (replaced ^ 0xFFFFFFFF)) | new, exists)
