"""Readable torch definitions of the built-in formats' bytes. Every kernel is tested against these."""

import torch

from kvpack.codecs.base import Codec
from kvpack.codecs.floats import FloatCodec
from kvpack.codecs.fp4 import MxBlock16Codec, Mxfp4Codec, Nvfp4Codec
from kvpack.codecs.int8 import Int8Codec
from kvpack.codecs.pack import PackCodec

CODECS: dict[str, Codec] = {
    "float32": FloatCodec(torch.float32),
    "float16": FloatCodec(torch.float16),
    "bfloat16": FloatCodec(torch.bfloat16),
    "fp8_e4m3": FloatCodec(torch.float8_e4m3fn, scaled=True),
    "fp8_e5m2": FloatCodec(torch.float8_e5m2, scaled=True),
    "int8": Int8Codec(),
    "nvfp4": Nvfp4Codec(),
    "fp4_mx_block16": MxBlock16Codec(),
    "mxfp4": Mxfp4Codec(),
    "pack8": PackCodec(8),
    "pack4": PackCodec(4),
    "pack3": PackCodec(3),
    "pack2": PackCodec(2),
}
