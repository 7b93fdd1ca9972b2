"""Codes in the order of `kvpack.codecs.lanes`, which explains depths, lanes, groups and quads."""

import triton
import triton.language as tl

from kvpack.backends.triton.device.arguments import BY_HEAD, PAGE, Format, Page
from kvpack.backends.triton.device.numbers import halves
from kvpack.codecs.lanes import GROUP_DEPTH

# `load_levels` returns the levels of int8 and the pack formats divided by this.
LEVEL_GAIN = tl.constexpr(512.0)
WIDTHS = tl.constexpr(tuple(GROUP_DEPTH))
WIDTH_COUNT = tl.constexpr(len(GROUP_DEPTH))

#: bits -> for each word of a group, its pieces: (quad, lowest bit in the byte, lowest bit in the code, bits)
_PIECES = {
    **{bits: [[(quad, quad * bits, 0, bits) for quad in range(8 // bits)]] for bits in (2, 4, 8)},
    3: [
        [(0, 0, 0, 3), (1, 3, 0, 3), (6, 6, 0, 2)],
        [(2, 0, 0, 3), (3, 3, 0, 3), (7, 6, 0, 2)],
        [(4, 0, 0, 3), (5, 3, 0, 3), (6, 6, 2, 1), (7, 7, 2, 1)],
    ],
    5: [
        *([(word, 0, 0, 5), (5 + word, 5, 0, 3)] for word in range(3)),
        *([(word, 0, 0, 5), (2 + word, 5, 3, 2), (7, 7, word, 1)] for word in (3, 4)),
    ],
    6: [[(word, 0, 0, 6), (3, 6, 2 * word, 2)] for word in range(3)],
}


@triton.constexpr_function
def _group_depth(bits: int) -> int:
    return GROUP_DEPTH[bits or 8]


@triton.constexpr_function
def _group_words(bits: int) -> int:
    return len(_PIECES[bits])


@triton.constexpr_function
def _piece_table(bits: int, word: int, field: int) -> int:
    """One field of a word's pieces, with a nibble for each quad."""
    return sum(piece[field] << 4 * piece[0] for piece in _PIECES[bits][word])


@triton.constexpr_function
def _has_half_group(side: str, bits: int, width: int) -> bool:
    return side == "keys" and width % GROUP_DEPTH[bits] != 0


@triton.constexpr_function
def zero_code(family: str, bits: int) -> float:
    return 128.0 if family == "int8" else (2**bits - 1) / 2


@triton.constexpr_function
def has_raw_codes(side: str, family: str, bits: int, transposed: bool) -> bool:
    """Whether `load_levels` leaves each code as the subnormal code * `depth_worths` / 2**24, which saves a third of its
    instructions. Only NVIDIA's tiles are transposed, and its tensor cores keep subnormal operands."""
    return transposed and side == "keys" and family in ("pack", "int8") and bits != 0


@triton.jit
def depth_worths(fmt: Format) -> tl.tensor:
    """[1, padded]"""
    quad = tl.arange(0, fmt.padded)[None, :] % _group_depth(fmt.bits) // 4
    return (1 << quad * (fmt.bits if _group_words(fmt.bits) == 1 else 0)).to(tl.float32)


@triton.jit
def _piece(quad: tl.tensor, bits: tl.constexpr, word: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """What a word holds of each quad: the lowest bit in the byte and in the code, and a mask that may be zero."""
    in_byte = tl.full((), _piece_table(bits, word, 1), tl.uint32) >> 4 * quad & 15
    in_code = tl.full((), _piece_table(bits, word, 2), tl.uint32) >> 4 * quad & 15
    count = tl.full((), _piece_table(bits, word, 3), tl.uint32) >> 4 * quad & 15
    return in_byte, in_code, (1 << count) - 1


@triton.jit
def _word_addresses(
    page: Page, first: tl.tensor, fmt: Format, bits: tl.constexpr, tile: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For [lanes, groups]: the address of each group's first word, the distance to its next, and whether it exists."""
    depth: tl.constexpr = _group_depth(bits)
    words: tl.constexpr = _group_words(bits)
    base = page.at.to(tl.pointer_type(tl.uint32))
    if fmt.side == "keys":
        lane = first + tl.arange(0, tile)[:, None]
        group = tl.arange(0, (fmt.padded + depth - 1) // depth)[None, :]
        if _has_half_group(fmt.side, bits, fmt.width):
            lanes = tl.where(group == fmt.width // depth, PAGE // 2, PAGE)
            return base + group * (words * PAGE) + (lane & (lanes - 1)), lanes, group * depth < fmt.width
        else:
            return base + group * (words * PAGE) + lane, PAGE, group * depth < fmt.width
    else:
        lane = tl.arange(0, fmt.padded)[:, None]
        group = first // depth + tl.arange(0, (tile + depth - 1) // depth)[None, :]
        return base + group * (words * fmt.width) + lane, fmt.width, lane < fmt.width


@triton.jit
def _places(first: tl.tensor, fmt: Format, bits: tl.constexpr, tile: tl.constexpr, step: tl.constexpr) -> tl.tensor:
    """[1, 1, n]: every `step`th depth that a tile has within a group, of which it may cover only a part."""
    depth: tl.constexpr = _group_depth(bits)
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
def in_natural_order(x: tl.tensor, fmt: Format) -> tl.tensor:
    """The inverse of `in_operand_order`."""
    if fmt.family == "float" or fmt.family == "fp8":
        return x
    else:
        depth: tl.constexpr = _group_depth(fmt.bits) if _group_depth(fmt.bits) < x.shape[1] else x.shape[1]
        by_byte = tl.reshape(x, (x.shape[0], depth // 4, x.shape[1] // depth, 2, 2))
        return tl.reshape(tl.permute(by_byte, (0, 2, 1, 4, 3)), x.shape)


@triton.jit
def load_levels(page: Page, first: tl.tensor, fmt: Format, tile: tl.constexpr) -> tl.tensor:
    """float16 [lanes, depth] for `tile` tokens from `first` on. Padded channels hold arbitrary finite numbers."""
    if fmt.bits == BY_HEAD:
        levels = tl.full((tile, fmt.padded) if fmt.side == "keys" else (fmt.padded, tile), 0.0, tl.float16)
        for index in tl.static_range(WIDTH_COUNT):
            if page.bits == WIDTHS[index]:
                levels = _load_levels(page, first, fmt, WIDTHS[index], tile)
        return levels
    else:
        return _load_levels(page, first, fmt, fmt.bits, tile)


@triton.jit
def _load_levels(page: Page, first: tl.tensor, fmt: Format, bits: tl.constexpr, tile: tl.constexpr) -> tl.tensor:
    addresses, stride, exists = _word_addresses(page, first, fmt, bits, tile)
    quad = tl.permute(_places(first, fmt, bits, tile, 4), (0, 2, 1)) // 4
    if bits == 8:
        levels = _unpack(tl.load(addresses, exists, 0), tl.full((1, 1), 0, tl.uint32), fmt, bits)
    elif _group_words(bits) == 1:
        levels = _unpack(tl.load(addresses, exists, 0)[:, None, :], quad * bits, fmt, bits)
    else:
        if _has_half_group(fmt.side, bits, fmt.width):
            quad = tl.where(_is_late(stride, first + tl.arange(0, tile))[:, None, :], quad ^ 4, quad)
        codes = tl.full((1, 1, 1), 0, tl.uint32)
        for word in tl.static_range(_group_words(bits)):
            in_byte, in_code, mask = _piece(quad, bits, word)
            held = tl.load(addresses + word * stride, exists, 0)[:, None, :]
            codes = codes | (held >> in_byte & mask * 0x01010101) << in_code
        levels = _unpack(codes, tl.full((1, 1, 1), 0, tl.uint32), fmt, bits)
    if fmt.bits == BY_HEAD and bits != 8:
        levels = tl.permute(levels, (0, 2, 1, 3, 4))  # all widths take the order of 8 bits
    return tl.reshape(levels, (addresses.shape[0], fmt.padded if fmt.side == "keys" else tile))


@triton.jit
def _unpack(words: tl.tensor, lowest_bit: tl.tensor, fmt: Format, bits: tl.constexpr) -> tl.tensor:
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
        subnormal = halves(pairs & ((2**bits - 1) * 0x00010001 << lowest_bit))  # code * 2**(lowest_bit - 24)
        if has_raw_codes(fmt.side, fmt.family, fmt.bits, fmt.transposed):
            return subnormal
        else:
            factor = halves((30 - lowest_bit) * 0x04000400)  # 2**(15 - lowest_bit)
            return subnormal * factor - zero_code(fmt.family, bits) / LEVEL_GAIN


@triton.jit
def store_codes(page: Page, first: tl.tensor, codes: tl.tensor, fresh: tl.tensor, fmt: Format) -> None:
    """Write the `fresh` rows of codes [tokens, padded], and keep every other bit of the words that they share."""
    wanted = fresh[:, None] & (tl.arange(0, fmt.padded)[None, :] < fmt.width)
    # The low byte is the code and the next one its mask, so that both are rearranged at once.
    matrix = tl.where(wanted, codes | 0xFF00, 0).to(tl.uint32)
    if fmt.side == "values":
        matrix = tl.trans(matrix)
    if fmt.bits == BY_HEAD:
        for index in tl.static_range(WIDTH_COUNT):
            if page.bits == WIDTHS[index]:
                _store_matrix(page, first, matrix, fmt, WIDTHS[index], codes.shape[0])
    else:
        _store_matrix(page, first, matrix, fmt, fmt.bits, codes.shape[0])


@triton.jit
def _store_matrix(
    page: Page, first: tl.tensor, matrix: tl.tensor, fmt: Format, bits: tl.constexpr, tile: tl.constexpr
) -> None:
    place = _places(first, fmt, bits, tile, 1)
    matrix = tl.reshape(matrix, (matrix.shape[0], matrix.shape[1] // place.shape[2], place.shape[2]))
    addresses, stride, exists = _word_addresses(page, first, fmt, bits, tile)
    quad = place // 4
    if _has_half_group(fmt.side, bits, fmt.width):
        quad = tl.where(_is_late(stride, first + tl.arange(0, tile))[:, :, None], quad ^ 4, quad)
    for word in tl.static_range(_group_words(bits)):
        in_byte, in_code, mask = _piece(quad, bits, word)
        pieces = (matrix >> in_code & mask * 0x0101) << in_byte
        new = tl.sum((pieces & 0xFF) << place % 4 * 8, 2)
        replaced = tl.sum((pieces >> 8) << place % 4 * 8, 2)
        old = tl.load(addresses + word * stride, exists, 0)
        tl.store(addresses + word * stride, (old & (replaced ^ 0xFFFFFFFF)) | new, exists)
