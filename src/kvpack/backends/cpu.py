"""The native backend: one call into the C++ kernels does a layer's attention, its append and its sealing."""

import ctypes
from functools import cache

import torch
from torch import Tensor

from kvpack import _native
from kvpack.backends.call import AttentionOptions, PagedKV, Pool, Span
from kvpack.backends.isa import instruction_set
from kvpack.codecs.statistics import moment_size
from kvpack.notices import warn_once

# In the order of `Format` in csrc/call.h.
FORMATS = (
    *("float32", "float16", "bfloat16", "fp8_e4m3", "fp8_e5m2", "int8", "nvfp4", "fp4_mx_block16", "mxfp4"),
    *("pack8", "pack4", "pack3", "pack2"),
)
TENSOR_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}

Description = tuple[int, int, torch.Size, tuple[int, ...]]
PoolDescription = tuple[int, int, int, int, int, int, int, Description | None, int]


@cache
def _share_torch_threads() -> None:
    """The kernels link no OpenMP runtime. They use the one that torch loaded, and with it torch's pool of threads."""
    try:
        run_team = ctypes.CDLL(torch._C.__file__).GOMP_parallel  # the search includes the libraries that it needs
    except (AttributeError, OSError):
        warn_once("The CPU kernels use one thread, because this build of torch has no OpenMP runtime to share.")
    else:
        _native.share_threads(ctypes.cast(run_team, ctypes.c_void_p).value or 0)


def describe(tensor: Tensor) -> Description:
    """The native side checks the shape and the strides against the rest of the call."""
    kind = TENSOR_TYPES.get(tensor.dtype)
    if kind is None or not tensor.is_cpu or not (address := tensor.data_ptr()) or len(shape := tensor.shape) != 4:
        raise ValueError(
            f"The CPU kernels need plain float32, float16 or bfloat16 tensors with 4 axes on the cpu, not a "
            f"{type(tensor).__name__} of {tensor.dtype} {list(tensor.shape)} on {tensor.device}."
        )
    return address, kind, shape, tensor.stride()


def _address(name: str, tensor: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> int:
    """An array is never copied to make it fit, since the kernels' writes would be lost."""
    if tensor is None:
        return 0
    if not (tensor.is_cpu and tensor.dtype == dtype and tensor.shape == shape and tensor.is_contiguous()):
        given = f"{tensor.dtype} {list(tensor.shape)} with the strides {list(tensor.stride())} on {tensor.device}"
        raise ValueError(f"{name} must be a dense {dtype} {list(shape)} on the cpu, not {given}.")
    return tensor.data_ptr()


def _describe_pool(pool: Pool, kv_heads: int) -> PoolDescription:
    pages = pool.pages
    shaped = pages.dim() == 3 and pages.shape[1] == kv_heads and (not pages.numel() or pages.stride(2) == 1)
    if not (shaped and pages.is_cpu and pages.dtype == torch.uint8):
        raise ValueError(
            f"A pool must be uint8 [blocks, {kv_heads}, page_bytes] on the cpu, with a dense last axis, not "
            f"{pages.dtype} {list(pages.shape)} on {pages.device}."
        )
    return (
        FORMATS.index(str(pool.method.kernel_format)),
        pool.width,
        pages.data_ptr(),
        pages.shape[0],
        pages.stride(0),
        pages.stride(1),
        _address("A pool's scale", pool.scale, (kv_heads,)),
        None if pool.exact is None else describe(pool.exact),
        pages.shape[2],
    )


class CpuKernels:
    def __init__(self, kv: PagedKV) -> None:
        _share_torch_threads()
        self.kv = kv  # keeps alive the memory whose addresses are bound
        kv_heads, (sequences, table_width) = kv.keys.pages.shape[1], kv.block_table.shape
        heads = (0 if kv.keys.exact is None else len(kv.keys.exact), kv_heads)
        self._bound = _native.bind(
            instruction_set(),
            _describe_pool(kv.keys, kv_heads),
            _describe_pool(kv.values, kv_heads),
            kv_heads,
            sequences,
            table_width,
            _address("The block table", kv.block_table, (sequences, table_width), torch.int32),
            _address("The spans", kv.sequences, (sequences, len(Span._fields)), torch.int32),
            _address("The balance", kv.balance, (*heads, kv.keys.width)),
            _address("The moment", kv.moment, (*heads, moment_size(kv.keys.width))),
        )

    def attend(self, q: Tensor, out: Tensor, lse: Tensor | None, options: AttentionOptions, ahead: bool) -> None:
        self._run(q, None, None, out, lse, options, ahead)

    def store(self, k: Tensor, v: Tensor, q: Tensor | None) -> None:
        self._run(q, k, v, None, None, AttentionOptions(), True)

    def step(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, options: AttentionOptions) -> None:
        self._run(q, k, v, out, None, options, True)

    def _run(
        self,
        q: Tensor | None,
        k: Tensor | None,
        v: Tensor | None,
        out: Tensor | None,
        lse: Tensor | None,
        options: AttentionOptions,
        ahead: bool,
    ) -> None:
        _, window, chunk, softcap, sinks = options
        _native.run(
            self._bound,
            None if q is None else describe(q),
            None if k is None else describe(k),
            None if v is None else describe(v),
            None if out is None else describe(out),
            0 if lse is None or q is None else _address("lse", lse, q.shape[:3]),
            options.scale_for(self.kv.keys.width),
            softcap or 0.0,
            window or 0,
            chunk or 0,
            0 if sinks is None or q is None else _address("sinks", sinks, q.shape[1:2]),
            ahead,
            torch.get_num_threads(),
        )


def read_memory(parts: Tensor, streams: int) -> int:
    """For benchmarks: each row of uint8 `parts` is read as that many streams. Returns the XOR of all 32-bit words."""
    _share_torch_threads()
    rows, row_bytes = parts.shape
    address = _address("The memory to read", parts, (rows, row_bytes), torch.uint8)
    return _native.read_memory(instruction_set(), address, rows, row_bytes, streams, torch.get_num_threads())


def bind(kv: PagedKV) -> CpuKernels:
    return CpuKernels(kv)
