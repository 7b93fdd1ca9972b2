"""The native backend: one call into the C++ kernels does a layer's attention, its append and its sealing."""

import torch  # before the extension, so that both use one OpenMP runtime and one pool of threads
from torch import Tensor

from kvpack import _native
from kvpack.backends.call import AttentionOptions, PagedKV, Pool
from kvpack.backends.isa import instruction_set

# In the order of `Format` in csrc/call.h.
FORMATS = (
    *("float32", "float16", "bfloat16", "fp8_e4m3", "fp8_e5m2", "int8", "nvfp4", "fp4_mx_block16", "mxfp4"),
    *("pack8", "pack4", "pack3", "pack2"),
)
TENSOR_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}

Description = tuple[int, int, torch.Size, tuple[int, ...]]


def describe(tensor: Tensor) -> Description:
    """The native side checks the shape and the strides against the rest of the call."""
    if not tensor.is_cpu or tensor.dtype not in TENSOR_TYPES or not (address := tensor.data_ptr()):
        raise ValueError(
            f"The CPU kernels need plain float32, float16 or bfloat16 tensors on the cpu, not a "
            f"{type(tensor).__name__} of {tensor.dtype} {list(tensor.shape)} on {tensor.device}."
        )
    return address, TENSOR_TYPES[tensor.dtype], tensor.shape, tensor.stride()


def _floats_at(name: str, tensor: Tensor, shape: tuple[int, ...]) -> int:
    if not (tensor.is_cpu and tensor.dtype == torch.float32 and tensor.shape == shape and tensor.is_contiguous()):
        raise ValueError(f"{name} must be dense float32 {list(shape)}, not {tensor.dtype} {list(tensor.shape)}.")
    return tensor.data_ptr()


def _bind_pool(pool: Pool) -> _native.Pool:
    exact = None if pool.exact is None else describe(pool.exact)
    return _native.Pool(FORMATS.index(str(pool.method.kernel_format)), pool.width, pool.pages, pool.scale, exact)


class CpuKernels:
    def __init__(self, kv: PagedKV) -> None:
        self.kv = kv  # keeps the exact rows alive
        pools = _bind_pool(kv.keys), _bind_pool(kv.values)
        self._cache = _native.Cache(instruction_set(), *pools, kv.block_table, kv.sequences, kv.balance, kv.moment)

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
        self._cache.run(
            None if q is None else describe(q),
            None if k is None else describe(k),
            None if v is None else describe(v),
            None if out is None else describe(out),
            0 if lse is None or q is None else _floats_at("lse", lse, q.shape[:3]),
            options.scale_for(self.kv.keys.width),
            softcap or 0.0,
            window or 0,
            chunk or 0,
            0 if sinks is None or q is None else _floats_at("sinks", sinks, q.shape[1:2]),
            ahead,
            torch.get_num_threads(),
        )


def bind(kv: PagedKV) -> CpuKernels:
    return CpuKernels(kv)
