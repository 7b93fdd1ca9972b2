"""The backend's side of `kvpack.backends.call`."""

import torch
from torch import Tensor

from kvpack.backends.call import AttentionOptions, PagedKV
from kvpack.backends.triton import operators
from kvpack.backends.triton.launches import Memory
from kvpack.backends.triton.runner import card_of


class TritonKernels:
    """No call waits for the device or reads a tensor's values on the host, so each can be captured in a CUDA graph."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory

    def attend(self, q: Tensor, out: Tensor, lse: Tensor | None, options: AttentionOptions, ahead: bool) -> None:
        attend = operators.attend_operator if torch.compiler.is_compiling() else operators.attend
        attend(*self.memory, q, None, None, out, lse, ahead, *options)

    def store(self, k: Tensor, v: Tensor, q: Tensor | None) -> None:
        store = operators.store_operator if torch.compiler.is_compiling() else operators.store
        store(*self.memory, k, v, q)

    def step(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, options: AttentionOptions) -> None:
        attend = operators.attend_operator if torch.compiler.is_compiling() else operators.attend
        attend(*self.memory, q, k, v, out, None, True, *options)
        self.store(k, v, q)


def memory_of(kv: PagedKV) -> Memory:
    keys, values = kv.keys, kv.values
    if keys.method.kernel_format is None or values.method.kernel_format is None:
        raise ValueError(f"{keys.method.name}/{values.method.name} has only a torch codec. Use backend='torch'.")
    for pages in (keys.pages, values.pages):
        if pages.stride(2) != 1 or any(size % 4 for size in (pages.storage_offset(), *pages.stride()[:2])):
            raise ValueError(
                f"Pages must be dense and begin at multiples of 4 bytes, but a pool has the strides {pages.stride()} "
                f"and the offset {pages.storage_offset()}."
            )
    dense = (
        keys.scale,
        values.scale,
        keys.exact,
        values.exact,
        kv.balance,
        kv.moment,
        kv.sequences,
        kv.block_table[:1],
    )
    if not all(tensor is None or tensor.is_contiguous() for tensor in dense):
        raise ValueError("Scales, exact rows, statistics, spans and each row of the block table must be contiguous.")
    return Memory(
        *(keys.method.kernel_format, values.method.kernel_format, keys.pages, values.pages, keys.scale, values.scale),
        *(keys.exact, values.exact, kv.balance, kv.moment, kv.block_table, kv.sequences),
    )


def bind(kv: PagedKV) -> TritonKernels:
    card_of(kv.sequences.device)  # refuses before anything is written
    return TritonKernels(memory_of(kv))
