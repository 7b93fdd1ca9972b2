"""Codes in the order of `kvpack.codecs.lanes`, which explains depths, lanes, groups and quads."""

import triton
import triton.language as tl

from kvpack.backends.triton.device.arguments import PAGE, Format
from kvpack.backends.triton.device.numbers import halves

# `load_levels` returns the levels of a pack format divided by this.
PACK_GAIN = tl.constexpr(512.0)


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
def _half_group_quads(quad: tl.tensor, stride: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """In the group of the 16 channels left over, the second half of the page has quads 4-7."""
    late = (stride < PAGE) & (tokens[:, None] >= PAGE // 2)
    return tl.where(late[:, :, None], quad ^ 4, quad)


@triton.jit
def load_levels(page: tl.tensor, first: tl.tensor, fmt: Format, tile: tl.constexpr) -> tl.tensor:
    """float16 [depth, lanes] for `tile` tokens from `first` on. Padded channels hold arbitrary finite numbers."""
    addresses, stride, exists = _word_addresses(page, first, fmt, tile)
    word = tl.load(addresses, exists, 0)
    if fmt.bits == 8:
        quads = word
    elif fmt.bits != 3:
        quads = word[:, :, None] >> (tl.arange(0, 8 // fmt.bits) * fmt.bits).to(tl.uint32)[None, None, :]
    else:
        second, third = tl.load(addresses + stride, exists, 0), tl.load(addresses + 2 * stride, exists, 0)
        quad = _places(first, fmt, tile, 4) // 4
        if _has_half_group(fmt.side, fmt.bits, fmt.width):
            quad = _half_group_quads(quad, stride, first + tl.arange(0, tile))
        q6 = (word >> 6 & 0x03030303) | (third >> 4 & 0x04040404)
        q7 = (second >> 6 & 0x03030303) | (third >> 5 & 0x04040404)
        fourth = q6 | q7 << 3
        low = tl.where(quad < 2, word[:, :, None], second[:, :, None])
        quads = tl.where(quad < 4, low, tl.where(quad < 6, third[:, :, None], fourth[:, :, None])) >> quad % 2 * 3
    quads = tl.reshape(quads, (word.shape[0], (fmt.padded if fmt.side == "keys" else tile) // 4))

    # Integer-to-float instructions are slow, so codes are put straight into the mantissa of a float16.
    pairs = quads[:, :, None] >> (tl.arange(0, 2) * 8).to(tl.uint32)[None, None, :]
    mask: tl.constexpr = (2**fmt.bits - 1) * 0x00010001
    if fmt.family == "int8":
        levels = halves((pairs & mask) | 0x64006400) - (1024.0 + 128.0)
    elif fmt.family == "fp4":
        # E2M1 in the top bit and the lowest exponent bits of a float16 is its value / 2**14.
        levels = halves((pairs << 9 & 0x0E000E00) | (pairs << 12 & 0x80008000)) * 16384.0
    else:
        subnormal = halves(pairs & mask)  # code * 2**-24
        levels = subnormal * (2**24 / PACK_GAIN) - (2**fmt.bits - 1) / 2 / PACK_GAIN
    return tl.trans(levels)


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
        quad = _half_group_quads(quad, stride, first + tl.arange(0, tile))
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
