"""The rotation of `kvpack.codecs.rotation`, as butterflies on float32 [rows, padded]."""

import triton
import triton.language as tl

from kvpack.backends.triton.device.arguments import Format
from kvpack.codecs.rotation import SIGN_BITS

SIGN_WORDS = tl.constexpr(tuple(SIGN_BITS >> first & 0xFFFFFFFF for first in range(0, 512, 32)))


@triton.jit
def rotate(x: tl.tensor, fmt: Format) -> tl.tensor:
    return _hadamard(x * _signs(fmt), fmt)


@triton.jit
def unrotate(x: tl.tensor, fmt: Format) -> tl.tensor:
    return _hadamard(x, fmt) * _signs(fmt)


@triton.jit
def _signs(fmt: Format) -> tl.tensor:
    channels = tl.arange(0, fmt.padded)[None, :].to(tl.uint32)
    word = tl.full((1, fmt.padded), 0, tl.uint32)
    for index in tl.static_range((fmt.width + 31) // 32):
        word = tl.where(channels // 32 == index, tl.full((), SIGN_WORDS[index], tl.uint32), word)
    return tl.where((word >> channels % 32 & 1) == 1, -1.0, 1.0)


@triton.jit
def _hadamard(x: tl.tensor, fmt: Format) -> tl.tensor:
    rows: tl.constexpr = x.shape[0]
    x *= fmt.block**-0.5
    for stage in tl.static_range(9):
        if (1 << stage) < fmt.block:
            pairs = tl.reshape(x, (rows, fmt.padded >> (stage + 1), 2, 1 << stage))
            # A sum along the pairs leaves every number in its thread, where `split` would move them all.
            bits = pairs.to(tl.int32, bitcast=True)
            partner = (tl.sum(bits, 2, keep_dims=True) - bits).to(tl.float32, bitcast=True)
            second = tl.arange(0, 2)[None, None, :, None] == 1
            x = tl.reshape(partner + tl.where(second, -pairs, pairs), (rows, fmt.padded))
    return x
