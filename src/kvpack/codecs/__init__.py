"""Readable torch definitions of the built-in formats' bytes. Every kernel is tested against these."""

from typing import Any

import torch

from kvpack.codecs.floats import FloatCodec
from kvpack.codecs.fp4 import MxBlock16Codec, Mxfp4Codec, Nvfp4Codec
from kvpack.codecs.headwise import HeadwiseCodec
from kvpack.codecs.int8 import Int8Codec
from kvpack.codecs.pack import PackCodec
from kvpack.methods.builtin import CODECS, PACK_METHODS, PackMethod

_FP4_CODECS: dict[str, Any] = {"nvfp4": Nvfp4Codec, "fp4_mx_block16": MxBlock16Codec, "mxfp4": Mxfp4Codec}


def _pack_codec(method: PackMethod) -> PackCodec | HeadwiseCodec:
    if method.head_bits:
        return HeadwiseCodec([PACK_METHODS[bits]() for bits in method.head_bits])
    return PackCodec(int(_built_in(method).bits))


def _built_in(method: object) -> Any:
    """A subclass that wraps a codec has a name of its own, and may count more bits than the codes have."""
    return next(base for base in type(method).__mro__ if vars(base).get("kernel_format"))


CODECS["float"] = CODECS["fp8"] = lambda method: FloatCodec(getattr(torch, method.dtype_name), method.family == "fp8")
CODECS["int8"] = lambda method: Int8Codec()
CODECS["fp4"] = lambda method: _FP4_CODECS[_built_in(method).kernel_format](method.scale_block)
CODECS["pack"] = _pack_codec
