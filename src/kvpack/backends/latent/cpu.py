"""Latent and sparse attention on the C++ kernels of csrc/latent."""

from torch import Tensor, get_num_threads

from kvpack import _native
from kvpack.backends.call import AttentionOptions, PagedKV
from kvpack.backends.cpu import CpuKernels


class CpuLatentKernels:
    def __init__(self, kv: PagedKV) -> None:
        self.ordinary, self.latent = CpuKernels(kv), kv.latent

    def attend(
        self,
        q: Tensor,
        out: Tensor,
        lse: Tensor | None,
        options: AttentionOptions,
        ahead: bool,
        selected: Tensor | None = None,
    ) -> None:
        bound = self.ordinary.bound
        _native.run_latent(bound, q, None, None, out, lse, options, ahead, self.latent, selected, get_num_threads())

    def store(self, k: Tensor, v: Tensor, q: Tensor | None) -> None:
        self.ordinary.store(k, v, None if self.latent else q)

    def step(
        self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, options: AttentionOptions, selected: Tensor | None = None
    ) -> None:
        bound = self.ordinary.bound
        _native.run_latent(bound, q, k, v, out, None, options, True, self.latent, selected, get_num_threads())


def bind(kv: PagedKV) -> CpuLatentKernels:
    return CpuLatentKernels(kv)
