"""pack8, pack6, pack5, pack4, pack3 and pack2.

    value = unrotate((code - (2**bits - 1) / 2) * scale)
    key   = unrotate((code - (2**bits - 1) / 2) * scale) * balance + mean

A page is the codes in the order of `lanes.py`, then 64 scales, then, for keys, the page's mean as `width` float16
numbers. A scale is bits 15-30 of a float32: scales have no sign, and this spans the range of every input type. The
sinks, which are read from the exact rows, are stored as if they were zero after centring.
"""

import torch
from torch import Tensor

from kvpack.codecs.base import Codec, PageContext, join_bytes, reinterpret, splice
from kvpack.codecs.floats import saturating_cast
from kvpack.codecs.lanes import pack_codes, unpack_codes
from kvpack.codecs.rotation import rotation_matrix
from kvpack.codecs.rounding import round_rows, shaping_for
from kvpack.codecs.statistics import page_means, shaping_factors
from kvpack.methods.pages import PAGE_TOKENS, SINK_TOKENS

NAN_SCALE = 0xFF80


def narrow_scales(scales: Tensor) -> Tensor:
    return torch.where(scales.isnan(), NAN_SCALE, (scales.view(torch.int32) + 0x4000) >> 15).to(torch.int16)


def widen_scales(scales: Tensor) -> Tensor:
    return ((scales.int() & 0xFFFF) << 15).view(torch.float32)


class PackCodec(Codec):
    """The fields are codes and scales, and for keys the mean, which is [heads, pages, 1, width]."""

    def __init__(self, bits: int) -> None:
        self.bits = bits

    def quantize(self, rows: Tensor, context: PageContext) -> list[Tensor]:
        means = [saturating_cast(page_means(rows, context.positions), torch.float16)] if context.side == "keys" else []
        return self._quantize_around(means, rows, context) + means

    def extend(self, pages: Tensor, kept: int, rows: Tensor, context: PageContext) -> Tensor:
        codes, scales, *means = self.from_bytes(pages, context)
        fields = splice([codes, scales], kept, self._quantize_around(means, rows, context))
        return self.to_bytes(fields + means, context)

    def _quantize_around(self, means: list[Tensor], rows: Tensor, context: PageContext) -> list[Tensor]:
        rotation, shaping = rotation_matrix(context.width, rows.device), None
        if means:
            assert context.balance is not None
            rows = (rows - means[0].float()) / context.balance
            if context.shaping is not None:
                shaping = shaping_for(context.shaping)
            elif context.query_moment is not None:
                shaping = shaping_for(shaping_factors(context.balance[:, 0, 0], context.query_moment))
        rows = torch.where((context.positions >= SINK_TOKENS)[..., None], rows, 0)
        codes, scales = round_rows(rows @ rotation, self.bits, shaping)
        return [codes, narrow_scales(scales)]

    def dequantize(self, fields: list[Tensor], context: PageContext) -> Tensor:
        codes, scales, *means = fields
        levels = codes.float() - (2**self.bits - 1) / 2
        rows = levels @ rotation_matrix(context.width, codes.device).mT * widen_scales(scales)
        if not means:
            return rows
        assert context.balance is not None
        return rows * context.balance + means[0].float()

    def to_bytes(self, fields: list[Tensor], context: PageContext) -> Tensor:
        codes, *rest = fields
        return join_bytes(pack_codes(codes, self.bits, context.side), *rest)

    def from_bytes(self, pages: Tensor, context: PageContext) -> list[Tensor]:
        scales_at = PAGE_TOKENS * context.width * self.bits // 8
        codes, scales, mean = pages.tensor_split([scales_at, scales_at + 2 * PAGE_TOKENS], -1)
        fields = [
            unpack_codes(codes, self.bits, context.side, context.width),
            reinterpret(scales, torch.int16)[..., None],
        ]
        return [*fields, reinterpret(mean, torch.float16)[:, :, None]] if context.side == "keys" else fields
