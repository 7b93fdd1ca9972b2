"""The backend's side of `kvpack.backends.call`."""

import torch
from torch import Tensor

from kvpack.backends.call import AttentionOptions, PagedKV
from kvpack.backends.reference import ReferenceKernels
from kvpack.backends.triton.choosing import Chooser
from kvpack.backends.triton.operators import call, flattened
from kvpack.plumbing.notices import warn_once


class TritonKernels:
    """Runs eager calls directly, and shows `torch.compile` the operator."""

    def __init__(self, kv: PagedKV) -> None:
        check_layout(kv)
        self.kv, self._chooser, self._flat = kv, Chooser(kv), flattened(kv)

    def attend(
        self,
        q: Tensor,
        out: Tensor,
        lse: Tensor | None,
        options: AttentionOptions,
        ahead: bool,
        selected: Tensor | None = None,
    ) -> None:
        if selected is not None:
            self._sparse().attend(q, out, lse, options, ahead, selected)
        elif torch.compiler.is_compiling():
            call(*self._flat, q, None, None, out, lse, ahead, *options)
        else:
            self._chooser.attending(q).attend(q, out, lse, options, ahead)

    def store(self, k: Tensor, v: Tensor, q: Tensor | None) -> None:
        if torch.compiler.is_compiling():
            call(*self._flat, q, k, v, None, None, True, *AttentionOptions())
        else:
            self._chooser.writing(k.dtype).store(k, v, q)

    def step(
        self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, options: AttentionOptions, selected: Tensor | None = None
    ) -> None:
        if selected is not None:
            self._sparse().step(q, k, v, out, options, selected)
        elif torch.compiler.is_compiling():
            call(*self._flat, q, k, v, out, None, True, *options)
        else:
            self._chooser.attending(q).step(q, k, v, out, options)

    def unpack(self, index: int, first: int, last: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return self._chooser.writing(dtype).unpack(index, first, last, dtype)

    def warm_up(self, heads: int, dtype: torch.dtype) -> bool:
        """Check and compile every kind of call with so many query heads, and leave the cache as it is.

        Returns whether decode steps can be captured in a CUDA graph, which the torch backend cannot.
        """
        return self._chooser.warm_up(heads, dtype)

    def _sparse(self) -> ReferenceKernels:
        warn_once("Attention to selected tokens has no GPU kernel, so it runs on the slow torch backend.")
        return ReferenceKernels(self.kv)


def check_layout(kv: PagedKV) -> None:
    keys, values = kv.keys, kv.values
    if keys.method.kernel_format is None or values.method.kernel_format is None:
        raise ValueError(f"{keys.method.name}/{values.method.name} has only a torch codec. Use backend='torch'.")
    for pages in (keys.pages, values.pages):
        if pages.stride(2) != 1 or any(size % 4 for size in (pages.storage_offset(), *pages.stride()[:2])):
            raise ValueError(
                f"Pages must be dense and begin at multiples of 4 bytes, but a pool has the strides {pages.stride()} "
                f"and the offset {pages.storage_offset()}."
            )
    statistics = kv.frozen or (kv.balance, kv.moment)
    exact = (pool.exact[:1] for pool in (keys, values) if pool.exact is not None)
    dense = (keys.scale, values.scale, *exact, *statistics, kv.sequences, kv.block_table[:1])
    if not all(tensor is None or tensor.is_contiguous() for tensor in dense):
        raise ValueError("Scales, statistics, spans, a slot's exact rows and a row of the block table must be dense.")


def bind(kv: PagedKV) -> TritonKernels:
    return TritonKernels(kv)
