"""A launch of the kernel, with its arguments laid out once."""

import ctypes
from ctypes import c_float, c_int, c_int64, c_void_p
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from kvpack.backends.call import PagedKV, Pool
from kvpack.backends.cuda.driver import Function
from kvpack.backends.cuda.program import KERNEL_NAME, MAX_WARPS, QUERIES_PER_WARP, Variant, compiled
from kvpack.backends.heads import head_table
from kvpack.methods.pages import Side


class Settings(NamedTuple):
    """The last fields of `Arguments`."""

    scale: float
    softcap: float
    row_tokens: int
    group: int
    after_stored: int
    window: int
    chunk: int
    least_share: int


class PoolArguments(ctypes.Structure):
    _fields_ = (("pages", c_void_p), ("heads", c_void_p), ("block_stride", c_int64), ("head_stride", c_int64))


class Arguments(ctypes.Structure):
    """As in source/arguments.cuh."""

    _fields_ = (
        *((name, c_void_p) for name in ("q", "workspace")),
        *((name, PoolArguments) for name in ("keys", "values")),
        *((name, c_void_p) for name in ("balance", "spans", "table")),
        *((f"{name}_stride", c_int64) for name in ("q_batch", "q_head", "q_token", "balance_slot", "table")),
        *((name, c_float) for name in Settings._fields[:2]),
        *((name, c_int) for name in Settings._fields[2:]),
    )


def warps_for(queries: int) -> int:
    """In a block, for a KV head with so many queries."""
    return min(-(-queries // QUERIES_PER_WARP), MAX_WARPS)


class Sweep:
    """Fills the workspace as Triton's `attend_pages` does. The cache must outlive it."""

    def __init__(self, variant: Variant, kv: PagedKV, q: Tensor, settings: Settings, warps: int, splits: int) -> None:
        self.variant, self.device = variant, q.device
        self.grid, self.threads = (len(kv.sequences), kv.keys.kv_heads, splits), 32 * warps
        balance = kv.balance if kv.frozen is None else kv.frozen.balance
        slot_stride = kv.balance.stride(0) if kv.frozen is None and kv.balance is not None else 0
        self.arguments = Arguments(
            *(None, None, _pool_arguments(kv.keys, "keys"), _pool_arguments(kv.values, "values")),
            *(_address(balance), kv.sequences.data_ptr(), kv.block_table.data_ptr()),
            *(*q.stride()[:3], slot_stride, kv.block_table.stride(0), *settings),
        )
        self._pointers = (c_void_p * 1)(ctypes.addressof(self.arguments))
        self._function = load(variant, q.device)

    def __call__(self, q: Tensor, workspace: Tensor) -> None:
        self.arguments.q, self.arguments.workspace = q.data_ptr(), workspace.data_ptr()
        self._function.launch(self.grid, self.threads, current_stream(self.device), self._pointers)


@cache
def load(variant: Variant, device: torch.device) -> Function:
    with torch.cuda.device(device):
        return Function(compiled(variant).cubin, KERNEL_NAME, torch.cuda.current_device())


def current_stream(device: torch.device) -> int:
    return torch.cuda.current_stream(device).cuda_stream


def _pool_arguments(pool: Pool, side: Side) -> PoolArguments:
    return PoolArguments(pool.pages.data_ptr(), _address(head_table(pool, side)), *pool.pages.stride()[:2])


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()
