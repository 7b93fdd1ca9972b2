"""Turns a method, a head size, a model dtype and an architecture into the constants that kernels are compiled for."""

from functools import cache

import torch
import triton
import triton.language as tl

from kvpack.backends.triton.device.arguments import BY_HEAD, Format
from kvpack.backends.triton.tuning import Architecture
from kvpack.methods import KVCacheQuantMethodBase
from kvpack.methods.pages import Side


@cache
def format_of(
    method: KVCacheQuantMethodBase, side: Side, width: int, dtype: torch.dtype, architecture: Architecture, paged: bool
) -> Format:
    family, name, bits = method.family, method.kernel_format or "", int(method.bits)
    if method.head_bits:
        name, bits = "pack by head", BY_HEAD.value
    operand = name if family == "float" else "float16"
    if operand not in architecture.operands:
        operand, exact_queries = "float32", True
    elif family == "pack":
        # Rotated queries never fit, but only next to 8-bit codes does their rounding show.
        exact_queries = bits not in (8, BY_HEAD.value)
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
        block=width & -width if family == "pack" else method.scale_block,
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
