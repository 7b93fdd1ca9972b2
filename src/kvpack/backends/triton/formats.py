"""Turns a method, a head size, a model dtype and an architecture into the constants that kernels are compiled for."""

from functools import cache

import torch
import triton
import triton.language as tl

from kvpack.backends.triton.device.arguments import Format
from kvpack.backends.triton.tuning import Architecture
from kvpack.pages import Side

#: name -> family, bits and the channels that share a scale
LAYOUTS = {
    "float32": ("float", 32, 0),
    "float16": ("float", 16, 0),
    "bfloat16": ("float", 16, 0),
    "fp8_e4m3": ("fp8", 8, 0),
    "fp8_e5m2": ("fp8", 8, 0),
    "int8": ("int8", 8, 0),
    "nvfp4": ("fp4", 4, 16),
    "fp4_mx_block16": ("fp4", 4, 16),
    "mxfp4": ("fp4", 4, 32),
    **{f"pack{bits}": ("pack", bits, 0) for bits in (8, 4, 3, 2)},
}


@cache
def format_of(name: str, side: Side, width: int, dtype: torch.dtype, architecture: Architecture, paged: bool) -> Format:
    family, bits, block = LAYOUTS[name]
    operand = name if family == "float" else "float16"
    if operand not in architecture.operands:
        operand, exact_queries = "float32", True
    elif family == "pack":
        exact_queries = bits < 8  # rotated queries never fit, but only next to 8-bit codes does their rounding show
    else:
        exact_queries = dtype == torch.bfloat16 or (dtype == torch.float16 and operand == "float16")
    # Three TF32 products match float32's precision, but need more registers than rows in the model's dtype have left.
    tf32 = architecture.tf32 and operand == "float32" and paged and width <= 256
    constants = Format(
        name=name,
        family=family,
        side=side,
        bits=bits,
        width=width,
        padded=triton.next_power_of_2(width),
        block=width & -width if family == "pack" else block,
        operand=getattr(tl, operand),
        precision="tf32x3" if tf32 else "ieee",
        split_queries=not exact_queries,
        reads_fp8=architecture.reads_fp8,
        writes_fp8=architecture.writes_fp8,
        transposed=False,
    )
    return Format(*map(tl.constexpr, constants))


def transposed(fmt: Format) -> Format:
    return fmt._replace(transposed=tl.constexpr(True))
