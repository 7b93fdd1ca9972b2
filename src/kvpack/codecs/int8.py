"""int8: vLLM's `int8_per_token_head` numbers.

scale = max(amax / 127, 1e-6), and x * (1 / scale) is rounded half away from zero. A page is the codes plus 128, in
the order of `lanes.py`, then 64 float32 scales.
"""

import torch
from torch import Tensor

from kvpack.codecs.base import Codec, PageContext, join_bytes, reinterpret
from kvpack.codecs.lanes import pack_codes, unpack_codes
from kvpack.methods.pages import PAGE_TOKENS

ZERO_CODE = 128


class Int8Codec(Codec):
    def quantize(self, rows: Tensor, context: PageContext) -> list[Tensor]:
        # Dividing by a tensor keeps torch from multiplying by a rounded reciprocal on GPUs.
        scales = (rows.abs().amax(-1, keepdim=True) / rows.new_tensor(127)).clamp_min(1e-6)
        scaled = (rows * scales.reciprocal()).nan_to_num()
        whole = scaled.trunc()
        levels = whole + (2 * (scaled - whole)).trunc()
        return [(levels.clamp(-128, 127) + ZERO_CODE).to(torch.uint8), scales]

    def dequantize(self, fields: list[Tensor], context: PageContext) -> Tensor:
        codes, scales = fields
        return (codes.float() - ZERO_CODE) * scales

    def to_bytes(self, fields: list[Tensor], context: PageContext) -> Tensor:
        codes, scales = fields
        return join_bytes(pack_codes(codes, 8, context.side), scales)

    def from_bytes(self, pages: Tensor, context: PageContext) -> list[Tensor]:
        codes, scales = pages.split([PAGE_TOKENS * context.width, PAGE_TOKENS * 4], -1)
        return [unpack_codes(codes, 8, context.side, context.width), reinterpret(scales, torch.float32)[..., None]]
