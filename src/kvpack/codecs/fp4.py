"""nvfp4, fp4_mx_block16 and mxfp4: E2M1 numbers in blocks that share a scale byte.

A page is the 4-bit codes in the order of `lanes.py`, then [width / block][64 tokens] scale bytes: the engines' numbers,
arranged for integer dot products. Codes 0-7 stand for 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and bit 3 is the sign. E2M1 has
no NaN, so a block that is not finite gets a NaN scale.
"""

from abc import abstractmethod

import torch
from torch import Tensor

from kvpack.codecs.base import Codec, PageContext, join_bytes, reinterpret
from kvpack.codecs.floats import saturating_cast
from kvpack.codecs.lanes import pack_codes, unpack_codes
from kvpack.methods.pages import PAGE_TOKENS

MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)


def round_to_e2m1(x: Tensor, ties_away: bool) -> Tensor:
    magnitude, midpoints = x.abs().contiguous(), x.new_tensor(MIDPOINTS)
    code = torch.bucketize(magnitude, midpoints, right=True)
    if not ties_away:
        below = torch.bucketize(magnitude, midpoints)
        code = torch.where(below % 2 == 0, below, code)
    return (code + 8 * x.signbit()).to(torch.uint8)


class Fp4Codec(Codec):
    ties_away = False
    nan_scale = 0xFF

    def __init__(self, block: int) -> None:
        self.block = block

    @abstractmethod
    def scale_bytes(self, amax: Tensor, context: PageContext) -> Tensor: ...

    def scales(self, scale_bytes: Tensor, context: PageContext) -> Tensor:
        """E8M0: 2 ** (byte - 127)."""
        powers = torch.where(scale_bytes == 0, 1 << 22, scale_bytes.int() << 23).view(torch.float32)
        return torch.where(scale_bytes == self.nan_scale, torch.nan, powers)

    def quantize(self, rows: Tensor, context: PageContext) -> list[Tensor]:
        blocks = rows.unflatten(-1, (-1, self.block))
        amax = blocks.abs().amax(-1)
        scale_bytes = torch.where(amax.isfinite(), self.scale_bytes(amax, context), self.nan_scale).to(torch.uint8)
        scales = self.scales(scale_bytes, context)[..., None]
        codes = round_to_e2m1(torch.where(scales > 0, blocks / scales, 0), self.ties_away).flatten(-2)
        return [codes, scale_bytes]

    def dequantize(self, fields: list[Tensor], context: PageContext) -> Tensor:
        codes, scale_bytes = fields
        magnitudes = torch.tensor(MAGNITUDES, dtype=torch.float32, device=codes.device)
        levels = torch.cat([magnitudes, -magnitudes])[codes.long()]
        return (levels.unflatten(-1, (-1, self.block)) * self.scales(scale_bytes, context)[..., None]).flatten(-2)

    def to_bytes(self, fields: list[Tensor], context: PageContext) -> Tensor:
        codes, scale_bytes = fields
        return join_bytes(pack_codes(codes, 4, context.side), scale_bytes.mT)

    def from_bytes(self, pages: Tensor, context: PageContext) -> list[Tensor]:
        codes, scale_bytes = pages.tensor_split([PAGE_TOKENS * context.width // 2], -1)
        return [unpack_codes(codes, 4, context.side, context.width), scale_bytes.unflatten(-1, (-1, PAGE_TOKENS)).mT]


class Nvfp4Codec(Fp4Codec):
    """The scale byte is e4m3(amax / (6 g)), where g is the static scale. Ties go to even."""

    nan_scale = 0x7F

    def scale_bytes(self, amax: Tensor, context: PageContext) -> Tensor:
        return saturating_cast(amax / (6 * context.scale), torch.float8_e4m3fn).view(torch.uint8)

    def scales(self, scale_bytes: Tensor, context: PageContext) -> Tensor:
        return reinterpret(scale_bytes, torch.float8_e4m3fn).float() * context.scale


class MxBlock16Codec(Fp4Codec):
    """SGLang's rule: the exponent is ceil(log2(max(amax / 6, 1e-10))), and ties go away from zero."""

    ties_away = True

    def scale_bytes(self, amax: Tensor, context: PageContext) -> Tensor:
        float_bits = (amax / amax.new_tensor(6)).clamp_min(1e-10).view(torch.int32)
        return (float_bits + 0x7FFFFF) >> 23


class Mxfp4Codec(Fp4Codec):
    """The Open Compute Project's rule: the exponent is floor(log2(amax)) - 2, and ties go to even."""

    def scale_bytes(self, amax: Tensor, context: PageContext) -> Tensor:
        return ((amax.view(torch.int32) >> 23) - 2).clamp_min(0)
