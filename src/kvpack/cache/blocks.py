"""Reference-counted blocks. A block has a key page and a value page in every layer that shares the pool."""

from collections import deque
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvpack.cache.config import LayerConfig
from kvpack.cache.memory import DeviceMemory, ReservedMemory

Blocks = NDArray[np.int32]

# Free blocks that stay in memory, since windows and speculation soon want them again.
IDLE_BLOCKS = 4


class BlockPool:
    """Copies of a cache share one. Hold `lock` around every use, kernels included: growing may move the pages."""

    def __init__(self, lock: Any, preallocates: bool) -> None:
        self.lock, self._preallocates = lock, preallocates
        self.references = np.zeros(0, np.int32)
        #: Rises whenever a layer's pages get another address.
        self.moves = 0
        self._memories: dict[int, list[DeviceMemory | ReservedMemory]] = {}  # by layer: keys and values
        self._capacity = 0
        self._idle: list[int] = []
        self._discarded: list[int] = []
        self._abandoned: deque[Blocks] = deque()

    def pages(self, config: LayerConfig, device: torch.device) -> tuple[Tensor, Tensor]:
        """A layer's keys and values. They are made, or moved to `device`, if need be."""
        held = self._memories.get(config.layer)
        if held is None or held[0].device != device:
            lazy = device.type == "cpu" and not self._preallocates
            made = [ReservedMemory(shape) if lazy else DeviceMemory(shape, device) for shape in config.block_shapes]
            for side, memory in enumerate(made):
                memory.grow(self._capacity)
                if held is not None:
                    memory.blocks[: self._capacity] = held[side].blocks[: self._capacity]
            self.moves += held is not None
            self._memories[config.layer] = held = made
        return held[0].blocks, held[1].blocks

    def reserve(self, count: int) -> None:
        """Make room, so that nothing moves while this many more blocks are allocated."""
        self._collect()
        capacity = int(np.count_nonzero(self.references)) + count
        if capacity > self._capacity:
            memories = self._all_memories()
            self.moves += any(capacity > len(memory.blocks) for memory in memories)
            for memory in memories:
                memory.grow(capacity)
            self._capacity = capacity

    def allocate(self, count: int) -> list[int]:
        """All or nothing."""
        self.reserve(count)
        known = len(self.references)
        if (fresh := count - len(self._idle) - len(self._discarded)) > 0:
            self.references = np.concatenate([self.references, np.zeros(fresh, np.int32)])
            self._discarded[:0] = reversed(range(known, known + fresh))
        blocks = [(self._idle or self._discarded).pop() for _ in range(count)]
        self.references[blocks] = 1
        return blocks

    def duplicate(self, block: int) -> int:
        (copy,) = self.allocate(1)
        for memory in self._all_memories():
            memory.blocks[copy] = memory.blocks[block]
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
        """Release now, or once the pool is not in use. For finalizers, which can run in the middle of any call."""
        self._abandoned.append(blocks)
        if not self.lock._is_owned() and self.lock.acquire(blocking=False):
            try:
                self._collect()
            finally:
                self.lock.release()

    def nbytes(self, layer: int, held: int) -> int:
        """Of `held` blocks in one layer, and of those that take up memory though nobody holds them."""
        self._collect()
        used = int(np.count_nonzero(self.references))
        return sum(
            memory.block_bytes * (held + (len(self._idle) if memory.returns_memory else len(memory.blocks) - used))
            for memory in self._memories.get(layer, ())
        )

    def _all_memories(self) -> list[DeviceMemory | ReservedMemory]:
        return [memory for pair in self._memories.values() for memory in pair]

    def _counts(self, blocks: Blocks) -> Blocks:
        return np.bincount(blocks[blocks >= 0], minlength=len(self.references)).astype(np.int32)

    def _collect(self) -> None:
        while self._abandoned:
            self.release(self._abandoned.popleft())

    def _discard_idle(self) -> None:
        free = np.array(sorted(self._idle + self._discarded))
        for run in np.split(free, np.flatnonzero(np.diff(free) > 1) + 1):
            for memory in self._all_memories():
                memory.discard(int(run[0]), int(run[-1]) + 1)
        self._idle, self._discarded = [], free[::-1].tolist()
