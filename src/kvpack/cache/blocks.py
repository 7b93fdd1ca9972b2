"""A key pool and a value pool with reference-counted blocks. Copies of a cache share one `BlockPool`."""

import threading
from collections import deque

import numpy as np
import torch
from numpy.typing import NDArray

from kvpack.cache.memory import DeviceMemory, ReservedMemory

Blocks = NDArray[np.int32]

# Free blocks that stay in memory, since windows and speculation soon want them again.
IDLE_BLOCKS = 4


class BlockPool:
    """Hold `lock` around every use, kernels included: growing may move the pools."""

    def __init__(self, kv_heads: int, page_bytes: tuple[int, int], device: torch.device, preallocate: int = 0) -> None:
        lazy = device.type == "cpu" and not preallocate
        self.keys, self.values = (
            ReservedMemory((kv_heads, size)) if lazy else DeviceMemory((kv_heads, size), device) for size in page_bytes
        )
        self.block_bytes = kv_heads * sum(page_bytes)
        self.lock = threading.RLock()
        self.references = np.zeros(0, np.int32)
        self._idle: list[int] = []
        self._discarded: list[int] = []
        self._abandoned: deque[Blocks] = deque()
        self.keys.grow(preallocate)
        self.values.grow(preallocate)

    def allocate(self, count: int) -> list[int]:
        """All or nothing."""
        self._collect()
        known = len(self.references)
        if (fresh := count - len(self._idle) - len(self._discarded)) > 0:
            self.keys.grow(known + fresh)
            self.values.grow(known + fresh)
            self.references = np.concatenate([self.references, np.zeros(fresh, np.int32)])
            self._discarded[:0] = reversed(range(known, known + fresh))
        blocks = [(self._idle or self._discarded).pop() for _ in range(count)]
        self.references[blocks] = 1
        return blocks

    def make_private(self, block: int) -> int:
        """The block itself if nobody else holds it, or else a copy that takes over this reference."""
        if self.references[block] == 1:
            return block
        (copy,) = self.allocate(1)
        self.keys.blocks[copy] = self.keys.blocks[block]
        self.values.blocks[copy] = self.values.blocks[block]
        self.release(np.array([block], np.int32))
        return copy

    def retain(self, blocks: Blocks) -> None:
        """Here and in `release`, negative entries stand for no block."""
        self.references += self._counts(blocks)

    def release(self, blocks: Blocks) -> None:
        counts = self._counts(blocks)
        self.references -= counts
        self._idle += np.flatnonzero((counts > 0) & (self.references == 0))[::-1].tolist()
        if len(self._idle) > IDLE_BLOCKS:
            self._discard_idle()

    def abandon(self, blocks: Blocks) -> None:
        """Release later. For finalizers, which can run in the middle of any other call."""
        self._abandoned.append(blocks)

    def spare_blocks(self) -> int:
        """Blocks that take up memory though nobody holds them."""
        self._collect()
        if self.keys.returns_memory:
            return len(self._idle)
        return len(self.keys.blocks) - int(np.count_nonzero(self.references))

    def _counts(self, blocks: Blocks) -> Blocks:
        return np.bincount(blocks[blocks >= 0], minlength=len(self.references)).astype(np.int32)

    def _collect(self) -> None:
        while self._abandoned:
            self.release(self._abandoned.popleft())

    def _discard_idle(self) -> None:
        free = np.array(sorted(self._idle + self._discarded))
        for run in np.split(free, np.flatnonzero(np.diff(free) > 1) + 1):
            self.keys.discard(int(run[0]), int(run[-1]) + 1)
            self.values.discard(int(run[0]), int(run[-1]) + 1)
        self._idle, self._discarded = [], free[::-1].tolist()
