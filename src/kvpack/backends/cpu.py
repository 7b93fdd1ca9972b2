"""The native backend: one call into the C++ kernels does a layer's attention, its append and its sealing.

The native side reads and checks the tensors itself, because a short step cannot spare the time to do that here.
"""

from __future__ import annotations

import ctypes
from functools import cache

from torch import Tensor, bfloat16, float16, float32, get_num_threads
from torch.utils.dlpack import to_dlpack

from kvpack import _native
from kvpack.backends.call import AttentionOptions, PagedKV, Pool
from kvpack.backends.isa import instruction_set
from kvpack.backends.openmp import openmp_function
from kvpack.plumbing.notices import warn_once

NO_OPTIONS = AttentionOptions()
# Where `step` takes long chunks in place of torch. With AVX-512 torch may have 16-bit arithmetic, and NEON is untimed.
PROMPT_DTYPES = {"avx2": (float32, bfloat16, float16), "avx512": (float32,)}

_native.view_tensors_with(getattr(Tensor, "__dlpack_c_exchange_api__", None), to_dlpack)


def find_openmp() -> int | None:
    """The address of GOMP_parallel."""
    run_team = openmp_function("GOMP_parallel")
    return ctypes.cast(run_team, ctypes.c_void_p).value if run_team else None


@cache
def share_torch_threads() -> None:
    """The kernels link no OpenMP runtime. They use the one that torch runs on, and with it torch's pool of threads."""
    if run_team := find_openmp():
        _native.share_threads(run_team)
    else:
        warn_once("The CPU kernels use one thread, because this build of torch has no OpenMP runtime to share.")


def describe_pool(pool: Pool) -> _native._Pool:
    method = pool.method
    head_bits = method.head_bits or (int(method.bits),) * pool.kv_heads
    facts = str(method.family), str(method.kernel_format), method.scale_block, head_bits
    return *facts, pool.width, pool.pages, pool.scale, pool.exact


class CpuKernels:
    def __init__(self, kv: PagedKV) -> None:
        share_torch_threads()
        self.kv = kv  # keeps alive the memory whose addresses are bound
        self.prompt_dtypes = PROMPT_DTYPES.get(instruction_set(), ())
        sequences, table_width = kv.block_table.shape
        self.bound = _native.bind(
            instruction_set(),
            describe_pool(kv.keys),
            describe_pool(kv.values),
            sequences,
            table_width,
            kv.block_table,
            kv.sequences,
            kv.balance,
            kv.moment,
            kv.frozen,
            kv.encodes_when_full,
        )

    def attend(
        self,
        q: Tensor,
        out: Tensor,
        lse: Tensor | None,
        options: AttentionOptions,
        ahead: bool,
        selected: Tensor | None = None,
    ) -> None:
        bound, latent = self.bound, self.kv.latent
        if selected is None and not latent:
            _native.run(bound, q, None, None, out, lse, options, ahead, get_num_threads())
        else:
            _native.run_latent(bound, q, None, None, out, lse, options, ahead, latent, selected, get_num_threads())

    def store(self, k: Tensor, v: Tensor, q: Tensor | None) -> None:
        _native.run(self.bound, None if self.kv.latent else q, k, v, None, None, NO_OPTIONS, True, get_num_threads())

    def step(
        self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, options: AttentionOptions, selected: Tensor | None = None
    ) -> None:
        if selected is None and not self.kv.latent:
            _native.run(self.bound, q, k, v, out, None, options, True, get_num_threads())
        else:
            _native.run_latent(
                self.bound, q, k, v, out, None, options, True, self.kv.latent, selected, get_num_threads()
            )

    def unevenness(self, slot: int, page: int) -> float:
        """That of `codecs.statistics`, for a page of keys in the exact rows. In torch it would slow decoding."""
        return _native.unevenness(self.bound, slot, page)


def read_memory(parts: Tensor, streams: int) -> int:
    """For benchmarks: each row of uint8 `parts` is read as that many streams. Returns the XOR of all 32-bit words."""
    share_torch_threads()
    return _native.read_memory(instruction_set(), parts, streams, get_num_threads())


def bind(kv: PagedKV) -> CpuKernels:
    return CpuKernels(kv)
