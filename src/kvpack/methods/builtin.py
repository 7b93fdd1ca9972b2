"""The built-in formats. Their bytes are defined by the codecs in `kvpack.codecs`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from kvpack.methods.base import Family, KVCacheQuantMethodBase
from kvpack.methods.pages import PAGE_TOKENS, Side
from kvpack.methods.registry import register_kv_cache_quant_method

if TYPE_CHECKING:
    from torch import Tensor

    from kvpack.codecs.base import PageContext

#: Makes a method's codec, by its family. Codecs need torch, so `kvpack.codecs` fills this in, and whoever has pages to
#: encode has imported that for their `PageContext`.
CODECS: dict[Family, Callable[[Any], Any]] = {}


class BuiltinMethod(KVCacheQuantMethodBase):
    exact_rows = False
    family: Family

    def codec(self) -> Any:
        return CODECS[self.family](self)

    def encode(self, rows: Tensor, context: PageContext) -> Tensor:
        return self.codec().encode(rows, context)

    def decode(self, pages: Tensor, context: PageContext) -> Tensor:
        return self.codec().decode(pages, context)

    def extend(self, pages: Tensor, kept: int, rows: Tensor, context: PageContext) -> Tensor:
        if self.kernel_format is None:
            return super().extend(pages, kept, rows, context)
        return self.codec().extend(pages, kept, rows, context)


class FloatMethod(BuiltinMethod):
    description = "Unquantized"
    family: Family = "float"
    dtype_name: str  # in torch


@register_kv_cache_quant_method("float32")
class Float32(FloatMethod):
    kernel_format = dtype_name = "float32"
    bits = 32


@register_kv_cache_quant_method("float16")
class Float16(FloatMethod):
    kernel_format = dtype_name = "float16"
    bits = 16


@register_kv_cache_quant_method("bfloat16")
class BFloat16(FloatMethod):
    kernel_format = dtype_name = "bfloat16"
    bits = 16


class Fp8Method(FloatMethod):
    family = "fp8"
    bits = 8
    static_scale = True


@register_kv_cache_quant_method("fp8_e4m3")
class Fp8E4M3(Fp8Method):
    description = "8-bit floats up to 448, with the checkpoint's static scales"
    kernel_format = "fp8_e4m3"
    dtype_name = "float8_e4m3fn"


@register_kv_cache_quant_method("fp8_e5m2")
class Fp8E5M2(Fp8Method):
    description = "8-bit floats up to 57344, with the checkpoint's static scales"
    kernel_format = "fp8_e5m2"
    dtype_name = "float8_e5m2"


@register_kv_cache_quant_method("int8")
class Int8(BuiltinMethod):
    description = "Symmetric integers, with a scale per token and head"
    kernel_format = "int8"
    family = "int8"
    bits = 8

    def page_bytes(self, width: int, side: Side) -> int:
        return PAGE_TOKENS * (width + 4)


class Fp4Method(BuiltinMethod):
    """E2M1 codes, with one scale byte per block of `scale_block` channels."""

    family = "fp4"
    bits = 4
    scale_block = 16

    def page_bytes(self, width: int, side: Side) -> int:
        return PAGE_TOKENS * (width // 2 + width // self.scale_block)


@register_kv_cache_quant_method("nvfp4")
class Nvfp4(Fp4Method):
    description = "4-bit floats in blocks of 16, with FP8 block scales under a static scale"
    kernel_format = "nvfp4"
    static_scale = True


@register_kv_cache_quant_method("fp4_mx_block16")
class Fp4MxBlock16(Fp4Method):
    description = "4-bit floats in blocks of 16, with power-of-two scales"
    kernel_format = "fp4_mx_block16"


@register_kv_cache_quant_method("mxfp4")
class Mxfp4(Fp4Method):
    description = "4-bit floats in blocks of 32, with power-of-two scales"
    kernel_format = "mxfp4"
    scale_block = head_dim_multiple = 32


class PackMethod(BuiltinMethod):
    description = "Centred, balanced and rotated integers, with the first and the newest tokens exact"
    family = "pack"
    exact_rows = True
    statistics = True

    def page_bytes(self, width: int, side: Side) -> int:
        scales, mean = 2 * PAGE_TOKENS, 2 * width if side == "keys" else 0
        return super().page_bytes(width, side) + scales + mean


@register_kv_cache_quant_method("pack8")
class Pack8(PackMethod):
    kernel_format = "pack8"
    bits = 8


@register_kv_cache_quant_method("pack6")
class Pack6(PackMethod):
    kernel_format = "pack6"
    bits = 6


@register_kv_cache_quant_method("pack5")
class Pack5(PackMethod):
    kernel_format = "pack5"
    bits = 5


@register_kv_cache_quant_method("pack4")
class Pack4(PackMethod):
    kernel_format = "pack4"
    bits = 4


@register_kv_cache_quant_method("pack3")
class Pack3(PackMethod):
    kernel_format = "pack3"
    bits = 3


@register_kv_cache_quant_method("pack2")
class Pack2(PackMethod):
    kernel_format = "pack2"
    bits = 2


#: By their bits, narrowest first.
PACK_METHODS = {int(method.bits): method for method in (Pack2, Pack3, Pack4, Pack5, Pack6, Pack8)}
