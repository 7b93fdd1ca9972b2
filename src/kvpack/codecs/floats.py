"""float32, float16, bfloat16, fp8_e4m3 and fp8_e5m2.

A page is [64 tokens][width] numbers of the type. FP8 stores x / scale. Rounding is to nearest even, and types with a
smaller range than float32's saturate.
"""

import torch
from torch import Tensor

from kvpack.codecs.base import Codec, PageContext, join_bytes, reinterpret
from kvpack.methods.pages import PAGE_TOKENS


def saturating_cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype in (torch.float32, torch.bfloat16):
        return x.to(dtype)
    # torch's own casts overflow to infinity or NaN, depending on the type and the version.
    largest = torch.finfo(dtype).max
    return x.clamp(-largest, largest).to(dtype)


class FloatCodec(Codec):
    def __init__(self, dtype: torch.dtype, scaled: bool) -> None:
        self.dtype, self.scaled = dtype, scaled

    def quantize(self, rows: Tensor, context: PageContext) -> list[Tensor]:
        numbers = saturating_cast(rows / context.scale if self.scaled else rows, self.dtype)
        return [numbers.contiguous().view(torch.uint8)]

    def dequantize(self, fields: list[Tensor], context: PageContext) -> Tensor:
        rows = reinterpret(fields[0], self.dtype).float()
        return rows * context.scale if self.scaled else rows

    def to_bytes(self, fields: list[Tensor], context: PageContext) -> Tensor:
        return join_bytes(*fields)

    def from_bytes(self, pages: Tensor, context: PageContext) -> list[Tensor]:
        return [pages.unflatten(-1, (PAGE_TOKENS, -1))]
