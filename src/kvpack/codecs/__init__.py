"""Readable torch definitions of the built-in formats' bytes. Every kernel is tested against these."""

from kvpack.codecs.floats import FloatCodec
from kvpack.codecs.fp4 import MxBlock16Codec, Mxfp4Codec, Nvfp4Codec
from kvpack.codecs.headwise import HeadwiseCodec
from kvpack.codecs.int8 import Int8Codec
from kvpack.codecs.pack import PackCodec

__all__ = ["FloatCodec", "HeadwiseCodec", "Int8Codec", "MxBlock16Codec", "Mxfp4Codec", "Nvfp4Codec", "PackCodec"]
