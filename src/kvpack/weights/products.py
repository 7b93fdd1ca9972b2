"""Float32 rows times the transpose of a 16-bit matrix [columns, depth], in float32 arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from kvpack import _native
from kvpack.backends.cpu import share_torch_threads
from kvpack.backends.isa import instruction_set
from kvpack.plumbing.private_torch import float32_linear

NARROW_DTYPES = (torch.bfloat16, torch.float16)
#: Up to here, the weights are widened in registers. Beyond, arithmetic outweighs reading, and torch's is faster.
FEW_ROWS = 64
#: How many weights are held in float32 at once.
WIDENED_AT_ONCE = 2**22
#: And how many for a few rows, so that they stay in the processor's cache.
WIDENED_BY_HEAD = 2**18


@cache
def kernel_for(dtype: torch.dtype) -> int:
    if dtype not in NARROW_DTYPES:
        raise ValueError(f"The weights must be bfloat16 or float16, not {dtype}.")
    share_torch_threads()
    return _native.find_multiply(instruction_set(), dtype == torch.bfloat16)


def multiply(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    """`linear` without gradients. The caller vouches for `matrix`, since this runs hundreds of times for a token."""
    *leading, depth = x.shape
    columns, matrix_depth = matrix.shape
    if depth != matrix_depth or x.dtype is not torch.float32 or not x.is_cpu:
        raise ValueError(f"Expected float32 [..., {matrix_depth}] on the cpu, not {_described(x)}.")
    if bias is not None and not (bias.shape == (columns,) and bias.dtype is torch.float32 and bias.is_cpu):
        raise ValueError(f"Expected a float32 bias [{columns}] on the cpu, not {_described(bias)}.")
    x = x.contiguous()
    if (rows := x.numel() // depth) > FEW_ROWS:
        return _multiply_widened(x.view(rows, depth), matrix, bias).view(*leading, columns)
    out, bias_address = x.new_empty(*leading, columns), 0 if bias is None else (bias := bias.contiguous()).data_ptr()
    kernel, threads = kernel_for(matrix.dtype), torch.get_num_threads()
    _native.multiply(
        kernel, threads, x.data_ptr(), out.data_ptr(), rows, depth, matrix.data_ptr(), bias_address, columns
    )
    return out


def bind_products(x: Tensor, matrices: list[Tensor], biases: list[Tensor | None]) -> tuple[Tensor, Callable[[], None]]:
    """A tensor for the products side by side, and a call that computes them from what `x` then holds.

    The caller keeps the tensors alive, and vouches for their shapes, dtypes and strides.
    """
    out, numbers = x.new_empty(len(x), sum(map(len, matrices))), list[int]()
    for matrix, bias in zip(matrices, biases, strict=True):
        numbers += matrix.data_ptr(), 0 if bias is None else bias.data_ptr(), len(matrix)
    kernel, threads = kernel_for(matrices[0].dtype), torch.get_num_threads()
    return out, partial(_native.multiply, kernel, threads, x.data_ptr(), out.data_ptr(), *x.shape, *numbers)


def multiply_by_head(rows: Tensor, matrices: Tensor, widen: bool) -> Tensor:
    """[batch, heads, tokens, depth] times [heads, depth, columns], which with `widen` are 16-bit weights."""
    flat = rows.transpose(0, 1).flatten(1, 2)
    if widen:
        product = _widening_bmm(flat.float(), matrices).to(rows.dtype)
    else:  # torch is twice as fast with the weights as they lie in memory
        product = flat @ matrices if matrices.stride(2) == 1 else (matrices.mT @ flat.mT).mT
    return product.unflatten(1, (len(rows), -1)).transpose(0, 1)


def _multiply_widened(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    bias = None if bias is None else bias.detach().contiguous()
    if matrix.numel() <= WIDENED_AT_ONCE:
        return _float32_linear(x, matrix.float(), bias)
    out = x.new_empty(len(x), len(matrix))
    for columns, wide in _widened_parts(matrix, WIDENED_AT_ONCE):
        out[:, columns] = _float32_linear(x, wide, None if bias is None else bias[columns])
    return out


def _float32_linear(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    """On AMD's processors oneDNN beats MKL, which torch would take: by a third with AVX-512, and a tenth with AVX2."""
    return float32_linear(x, matrix, bias, onednn=instruction_set() in ("avx2", "avx512"))


def _widened_parts(matrix: Tensor, at_once: int) -> Iterator[tuple[slice, Tensor]]:
    """Each part overwrites the one before."""
    first, parts = 0, matrix.chunk(-(-matrix.numel() // at_once))
    scratch = torch.empty_like(parts[0], dtype=torch.float32)
    for part in parts:
        yield slice(first, first + len(part)), scratch[: len(part)].copy_(part)
        first += len(part)


def _described(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"


@torch.library.custom_op("kvpack::linear", mutates_args=(), device_types="cpu")
def linear(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    """The operator that autograd and `torch.compile` see. No gradient goes to the matrix."""
    return multiply(x.detach(), matrix.contiguous(), bias)


@torch.library.custom_op("kvpack::linear_backward", mutates_args=(), device_types="cpu")
def _input_gradient(gradient: Tensor, matrix: Tensor) -> Tensor:
    rows = gradient.reshape(-1, len(matrix))
    total = rows.new_zeros(len(rows), matrix.shape[1])
    for columns, wide in _widened_parts(matrix, WIDENED_AT_ONCE):
        total.addmm_(rows[:, columns], wide)
    return total.view(*gradient.shape[:-1], matrix.shape[1])


@torch.library.custom_op("kvpack::widening_bmm", mutates_args=())
def _widening_bmm(rows: Tensor, matrices: Tensor) -> Tensor:
    """It is opaque, since a compiler would widen all the matrices at once."""
    out = rows.new_empty(*rows.shape[:2], matrices.shape[2])
    for heads, wide in _widened_parts(matrices, WIDENED_BY_HEAD):
        torch.bmm(rows[heads], wide, out=out[heads])
    return out


def _keep_matrix(ctx: Any, inputs: Sequence[Tensor], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None, Tensor | None]:
    (matrix,) = ctx.saved_tensors
    for_input, _, *for_bias = ctx.needs_input_grad
    return (
        _input_gradient(gradient, matrix) if for_input else None,
        None,
        gradient.reshape(-1, len(matrix)).sum(0) if any(for_bias) else None,
    )


linear.register_fake(lambda x, matrix, bias: x.new_empty(*x.shape[:-1], matrix.shape[0]))
linear.register_autograd(_backward, setup_context=_keep_matrix)
_widening_bmm.register_fake(lambda rows, matrices: rows.new_empty(*rows.shape[:2], matrices.shape[2]))
_widening_bmm.register_autograd(
    lambda ctx, gradient: (_widening_bmm(gradient, ctx.saved_tensors[0].mT), None), setup_context=_keep_matrix
)
_input_gradient.register_fake(lambda gradient, matrix: gradient.new_empty(*gradient.shape[:-1], matrix.shape[1]))
