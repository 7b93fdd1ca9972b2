"""The stage of a write that knows each standard format: from float32 [tokens, padded] to the bytes of its codec.

Divisions that decide a code are `div_rn`, because `/` compiles to an approximation.
"""

import triton
import triton.language as tl

from kvpack.backends.triton.device.arguments import PAGE, Format, Page, store_rows
from kvpack.backends.triton.device.decode import after_codes, float_type
from kvpack.backends.triton.device.lanes import store_codes
from kvpack.backends.triton.device.numbers import from_e4m3, largest_magnitude, narrow, power_of_two, to_fp8
from kvpack.codecs import fp4

MIDPOINTS = tl.constexpr(fp4.MIDPOINTS)


@triton.jit
def encode_tile(page: Page, first: tl.tensor, x: tl.tensor, fresh: tl.tensor, scale: tl.tensor, fmt: Format) -> None:
    tokens = first + tl.arange(0, x.shape[0])
    if fmt.family == "float":
        rows = page.at.to(tl.pointer_type(float_type(fmt.name))) + tokens * fmt.width
        store_rows(rows, narrow(x, float_type(fmt.name)), fresh, fmt)
    elif fmt.family == "fp8":
        codes = to_fp8(tl.div_rn(x, scale), 3 if fmt.name == "fp8_e4m3" else 2, fmt.writes_fp8)
        store_rows(page.at + tokens * fmt.width, codes, fresh, fmt)
    elif fmt.family == "int8":
        scales = tl.div_rn(largest_magnitude(x, 1), 127.0)
        scales = tl.where(scales < 1e-6, 1e-6, scales)
        scaled = x * tl.div_rn(tl.full(scales.shape, 1.0, tl.float32), scales)
        scaled = tl.where(scaled != scaled, 0.0, scaled)
        whole = scaled.to(tl.int32)
        levels = whole + (2.0 * (scaled - whole.to(tl.float32))).to(tl.int32)
        store_codes(page, first, levels + 128, fresh, fmt)
        tl.store(after_codes(page, fmt, tl.float32) + tokens[:, None], scales, fresh[:, None])
    else:
        _encode_fp4(page, first, x, fresh, scale, fmt)


@triton.jit
def _encode_fp4(page: Page, first: tl.tensor, x: tl.tensor, fresh: tl.tensor, scale: tl.tensor, fmt: Format) -> None:
    count: tl.constexpr = x.shape[0]
    blocks = tl.reshape(x, (count, fmt.padded // fmt.block, fmt.block))
    amax = largest_magnitude(blocks, 2)
    finite = amax < float("inf")
    if fmt.name == "nvfp4":
        scale_bytes = tl.where(finite, to_fp8(tl.div_rn(amax, 6.0 * scale), 3, fmt.writes_fp8), 0x7F).to(tl.uint8)
        scales = from_e4m3(scale_bytes, fmt.reads_fp8).to(tl.float32) * scale
        scaled = tl.where(scales > 0, tl.div_rn(blocks, scales), 0.0)
    else:
        if fmt.name == "mxfp4":
            biased = tl.maximum((amax.to(tl.int32, bitcast=True) >> 23) - 2, 0)
        else:
            biased = (tl.maximum(tl.div_rn(amax, 6.0), 1e-10).to(tl.int32, bitcast=True) + 0x7FFFFF) >> 23
        scale_bytes = tl.where(finite, biased, 0xFF).to(tl.uint8)
        scaled = tl.where(finite, blocks * power_of_two(127 - biased), 0.0)

    codes = scaled.to(tl.int32, bitcast=True) >> 28 & 8
    magnitude = tl.abs(scaled)
    for below in tl.static_range(7):
        if fmt.name == "fp4_mx_block16" or below % 2 == 1:
            codes += (magnitude >= MIDPOINTS[below]).to(tl.int32)
        else:
            codes += (magnitude > MIDPOINTS[below]).to(tl.int32)

    store_codes(page, first, tl.reshape(codes, (count, fmt.padded)), fresh, fmt)
    block = tl.arange(0, fmt.padded // fmt.block)[None, :]
    addresses = after_codes(page, fmt, tl.uint8) + block * PAGE + first + tl.arange(0, count)[:, None]
    scale_bytes = tl.reshape(scale_bytes, (count, fmt.padded // fmt.block))
    tl.store(addresses, scale_bytes, fresh[:, None] & (block < fmt.width // fmt.block))
