"""The backend's side of `kvpack.backends.call`."""

import torch
from torch import Tensor

from kvpack.backends.call import AttentionOptions, PagedKV
from kvpack.backends.triton import operators
from kvpack.backends.triton.choosing import Chooser
from kvpack.backends.trust.trial import PROMPT


class TritonKernels:
    """Runs eager calls directly, and shows `torch.compile` the operators."""

    def __init__(self, kv: PagedKV) -> None:
        check_layout(kv)
        self.chooser, self.memory = Chooser(kv), operators.Memory.of(kv)
        self._shaping = None if kv.frozen is None else kv.frozen.shaping
        self._encodes_when_full = kv.encodes_when_full

    def attend(self, q: Tensor, out: Tensor, lse: Tensor | None, options: AttentionOptions, ahead: bool) -> None:
        if torch.compiler.is_compiling():
            operators.attend_operator(*self.memory, q, None, None, out, lse, ahead, *options, self._shaping)
        else:
            self.chooser.kernels_for(q).attend(q, out, lse, options, ahead)

    def store(self, k: Tensor, v: Tensor, q: Tensor | None) -> None:
        if torch.compiler.is_compiling():
            operators.store_operator(*self.memory, k, v, q, self._shaping, self._encodes_when_full)
        else:
            self.chooser.kernels_for(k if q is None else q, q is not None).store(k, v, q)

    def step(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, options: AttentionOptions) -> None:
        if torch.compiler.is_compiling():
            operators.attend_operator(*self.memory, q, k, v, out, None, True, *options, self._shaping)
            self.store(k, v, q)
        else:
            self.chooser.kernels_for(q).step(q, k, v, out, options)

    def unpack(self, index: int, first: int, last: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return self.chooser.kernels_of(dtype, 0, PROMPT).unpack(index, first, last, dtype)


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
