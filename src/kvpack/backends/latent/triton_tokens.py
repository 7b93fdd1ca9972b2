"""Reads any tokens of a pool as float32 rows [tokens, padded], whichever pages they lie in. Unwanted rows are zero."""

import triton
import triton.language as tl

from kvpack.backends.triton.device.arguments import (
    PAGE,
    SINKS,
    Format,
    Pool,
    Rows,
    Sequence,
    Statistics,
    exact_addresses,
    load_balance,
    load_rows,
    row_addresses,
)
from kvpack.backends.triton.device.decode import float_type
from kvpack.backends.triton.device.numbers import from_e4m3, power_of_two, widen
from kvpack.backends.triton.device.rotation import unrotate


@triton.constexpr_function
def _group_quads(bits: int) -> int:
    return {2: 4, 3: 8, 4: 2, 5: 8, 6: 4, 8: 1}[bits]


@triton.jit
def _field(words: tl.tensor, wanted: tl.tensor, shift: tl.tensor, bits: tl.constexpr) -> tl.tensor:
    return tl.load(words, wanted, 0) >> shift & (2**bits - 1) * 0x01010101


@triton.jit
def _load_quads(
    words: tl.tensor, stride: tl.tensor, quad: tl.tensor, wanted: tl.tensor, bits: tl.constexpr
) -> tl.tensor:
    """A code in each byte. `words` is a group's first word, in the terms of `kvpack.codecs.lanes`."""
    if bits == 3:
        whole = quad < 6
        low = _field(words + tl.where(whole, quad // 2, quad - 6) * stride, wanted, tl.where(whole, quad % 2 * 3, 6), 3)
        high = _field(words + 2 * stride, wanted & ~whole, quad, 1)
        return tl.where(whole, low, low & 0x03030303 | high << 2)
    elif bits == 5:
        whole, last = quad < 5, quad == 7
        low = _field(words + quad % 5 * stride, wanted, quad // 5 * 5, 5)
        third = _field(words + tl.where(quad == 6, 4, 3) * stride, wanted & ~whole, tl.where(last, 7, 5), 1)
        fourth = _field(words + tl.where(quad == 5, 3, 4) * stride, wanted & ~whole, tl.where(last, 7, 6), 1)
        return tl.where(whole, low, low & 0x07070707 | third << 3 | fourth << 4)
    elif bits == 6:
        codes = _field(words + quad * stride, wanted & (quad < 3), 0, 6)
        for word in tl.static_range(3):
            codes |= _field(words + word * stride, wanted & (quad == 3), 6, 2) << 2 * word
        return codes
    else:
        return _field(words, wanted, quad * bits, bits)


@triton.jit
def _load_codes(pages: tl.tensor, token: tl.tensor, wanted: tl.tensor, fmt: Format) -> tl.tensor:
    """`pages`, `token` and `wanted` are [tokens, 1]."""
    quads: tl.constexpr = _group_quads(fmt.bits)
    group_words: tl.constexpr = quads * fmt.bits // 8
    words = pages.to(tl.pointer_type(tl.uint32))
    if fmt.side == "keys":
        quad = tl.arange(0, fmt.padded // 4)[None, :]
        words += quad // quads * (group_words * PAGE)
        wanted &= quad < fmt.width // 4
        if quads == 8 and fmt.width % 32 != 0:
            lanes = tl.where(quad >= fmt.width // 32 * 8, PAGE // 2, PAGE)
            packed = _load_quads(words + token % lanes, lanes, quad % quads + token // lanes * 4, wanted, fmt.bits)
        else:
            packed = _load_quads(words + token, PAGE, quad % quads, wanted, fmt.bits)
        even, odd = tl.join(packed, packed >> 16), tl.join(packed >> 8, packed >> 24)
        return tl.reshape(tl.join(even, odd), (token.shape[0], fmt.padded)) & 0xFF
    else:
        channel = tl.arange(0, fmt.padded)[None, :]
        words += token // (4 * quads) * (group_words * fmt.width) + channel
        packed = _load_quads(words, fmt.width, token // 4 % quads, wanted & (channel < fmt.width), fmt.bits)
        return packed >> token % 4 * 8 & 0xFF


@triton.jit
def _after_codes(pages: tl.tensor, fmt: Format, dtype: tl.constexpr) -> tl.tensor:
    return (pages + PAGE * fmt.width // 8 * fmt.bits).to(tl.pointer_type(dtype))


@triton.jit
def pages_of(pool: Pool, blocks: tl.tensor, sequence: Sequence, positions: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    block = tl.load(blocks + positions // PAGE, wanted, 0).to(tl.int64)
    return pool.pages + block * pool.block_stride + sequence.head * pool.head_stride


@triton.jit
def load_means(pages: tl.tensor, wanted: tl.tensor, fmt: Format) -> tl.tensor:
    return widen(load_rows(_after_codes(pages, fmt, tl.float16) + PAGE, wanted, fmt))


@triton.jit
def read_pages(pool: Pool, sequence: Sequence, pages: tl.tensor, positions: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """A pack format's rows are in the basis of its codes, and lack the mean."""
    fmt: tl.constexpr = pool.format
    token = positions % PAGE
    if fmt.family == "float":
        return widen(load_rows(pages.to(tl.pointer_type(float_type(fmt.name))) + token * fmt.width, wanted, fmt))
    elif fmt.family == "fp8":
        codes = load_rows(pages + token * fmt.width, wanted, fmt)
        if fmt.name == "fp8_e4m3":
            numbers = from_e4m3(codes, fmt.reads_fp8)
        else:
            numbers = (codes.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
        return numbers.to(tl.float32) * tl.load(pool.scale + sequence.head)
    else:
        channel = tl.arange(0, fmt.padded)[None, :]
        codes = _load_codes(pages[:, None], token[:, None], wanted[:, None], fmt)
        if fmt.family == "fp4":
            # E2M1 in the top bit and the lowest exponent bits of a float16 is its value / 2**14.
            levels = ((codes & 7) << 9 | (codes & 8) << 12).to(tl.uint16).to(tl.float16, bitcast=True) * 16384.0
            places = (_after_codes(pages, fmt, tl.uint8) + token)[:, None] + channel // fmt.block * PAGE
            scale_bytes = tl.load(places, wanted[:, None] & (channel < fmt.width), 0)
            if fmt.name == "nvfp4":
                scales = from_e4m3(scale_bytes, fmt.reads_fp8).to(tl.float32) * tl.load(pool.scale + sequence.head)
            else:
                scales = power_of_two(scale_bytes.to(tl.int32) - 127)  # byte 255 is infinite, and its codes are zero
            return levels.to(tl.float32) * scales
        else:
            if fmt.family == "int8":
                scales = tl.load(_after_codes(pages, fmt, tl.float32) + token, wanted, 0.0)
            else:
                scale_bits = tl.load(_after_codes(pages, fmt, tl.uint16) + token, wanted, 0).to(tl.uint32) << 15
                scales = scale_bits.to(tl.float32, bitcast=True)
            zero: tl.constexpr = 128 if fmt.family == "int8" else (2**fmt.bits - 1) / 2
            # Integer-to-float instructions are slow, so a code becomes the low bits of 2**23.
            levels = (codes | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0 - zero
            return tl.where(channel < fmt.width, levels * scales[:, None], 0.0)


@triton.jit
def read_tokens(
    pool: Pool,
    chunk: Rows,
    statistics: Statistics,
    blocks: tl.tensor,
    sequence: Sequence,
    positions: tl.tensor,
    wanted: tl.tensor,
    sealed_too: tl.constexpr,
) -> tl.tensor:
    """In the model's basis, from pages, exact rows or the new chunk. Unless `sealed_too`, no wanted token is sealed."""
    fmt: tl.constexpr = pool.format
    new = positions >= sequence.length
    addresses = row_addresses(chunk, sequence, sequence.head, positions - sequence.length)
    paged = wanted & ~new
    if fmt.family == "pack":
        paged &= (positions >= SINKS) & (positions < sequence.sealed)
        exact = load_rows(exact_addresses(pool, sequence, positions), wanted & ~new & ~paged, fmt)
        rows = widen(tl.where(new[:, None], load_rows(addresses, wanted & new, fmt), exact))
    else:
        rows = widen(load_rows(addresses, wanted & new, fmt))
    if sealed_too or fmt.family != "pack":
        pages = pages_of(pool, blocks, sequence, positions, paged)
        decoded = read_pages(pool, sequence, pages, positions, paged)
        if fmt.family == "pack":
            decoded = unrotate(decoded, fmt)
            if fmt.side == "keys":
                decoded = decoded * load_balance(statistics, sequence, fmt) + load_means(pages, paged, fmt)
        rows += decoded
    return rows
