"""The hierarchical cache's tier in the host's memory, through which packed pages also reach its files."""

import zlib
from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.mem_cache.pool_host.base import HostKVCache
from sglang.srt.mem_cache.pool_host.common import ALLOC_MEMORY_FUNCS
from sglang.srt.runtime_context import get_memory
from torch import Tensor

from kvpack.integrations.sglang.pool import PackPool
from kvpack.methods.pages import PAGE_TOKENS

#: In a file, a page's bytes are followed by their CRC-32.
_CHECKSUM_BYTES = 4


class HostPool(HostKVCache):
    """A page has all of its layers in one piece, so it moves in one copy."""

    def __init__(self, pool: PackPool, gigabytes: float, label: str) -> None:
        self.device_pool, self._transfer_device = pool, pool.cache.device
        self.layer_num = self.target_layer_num = pool.layer_num
        #: SGLang puts this into every file's name, so pages of another format or other statistics are never found.
        self.storage_format_tag = f"kvpack-{pool.cache.digest()[:32]}"
        super().__init__(
            dtype=torch.uint8,
            device_capacity_tokens=pool.size,
            size_per_token=self.get_size_per_token(),
            start_layer=0,
            end_layer=pool.layer_num,
            host_to_device_ratio=get_memory().hicache_ratio,
            host_size=gigabytes,
            page_size=PAGE_TOKENS,
            layout=get_memory().hicache_mem_layout,
            pin_memory=pool.pages.is_cuda,
            device="cpu",
            pool_label=label,
        )

    def get_size_per_token(self) -> int:
        return -(-self.device_pool.pages.shape[1] // PAGE_TOKENS)

    def init_kv_buffer(self) -> Tensor:
        shape, allocate = (self.page_num, self.device_pool.pages.shape[1]), ALLOC_MEMORY_FUNCS[self.device_pool.device]
        return allocate(shape, torch.uint8, "cpu", self.pin_memory, self.allocator, shape[1])

    def _pairs(self, host_indices: Tensor, device_indices: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        numbers = (self._page_ids(indices).tolist() for indices in (host_indices, device_indices))
        for host, device in zip(*numbers, strict=True):
            yield self.kv_buffer[host], self.device_pool.pages[device]

    def backup_from_device_all_layer(self, _: Any, host_indices: Tensor, device_indices: Tensor, __: str) -> None:
        for host, device in self._pairs(host_indices, device_indices):
            host.copy_(device, non_blocking=True)

    def load_to_device_per_layer(
        self, _: Any, host_indices: Tensor, device_indices: Tensor, layer: int, __: str, is_draft: bool = False
    ) -> None:
        for host, device in self._pairs(host_indices, device_indices) if layer == 0 else ():
            device.copy_(host, non_blocking=True)

    def get_data_page(self, index: int, flat: bool = True) -> Tensor:
        return torch.cat([page := self.kv_buffer[index // PAGE_TOKENS], _checksum(page)])

    def get_dummy_flat_data_page(self) -> Tensor:
        return torch.empty(self.kv_buffer.shape[1] + _CHECKSUM_BYTES, dtype=torch.uint8)

    def set_from_flat_data_page(self, index: int, data_page: Tensor) -> None:
        self.kv_buffer[index // PAGE_TOKENS] = data_page[:-_CHECKSUM_BYTES]


def is_whole(stored: Tensor) -> bool:
    return torch.equal(stored[-_CHECKSUM_BYTES:], _checksum(stored[:-_CHECKSUM_BYTES]))


def _checksum(page: Tensor) -> Tensor:
    return torch.tensor([*zlib.crc32(page.numpy().data).to_bytes(_CHECKSUM_BYTES, "little")], dtype=torch.uint8)
