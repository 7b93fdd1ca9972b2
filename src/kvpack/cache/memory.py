"""Growable arrays of blocks, each one address range."""

import contextlib
import math
import mmap
import resource
import sys

import torch
from torch import Tensor

RESERVED_BYTES = 2**30
GROWTH = 8
HUGE_PAGE = 2**21
# A huge page that is still filling wastes up to 2 MiB, which only a pool of this size can afford.
HUGE_TAIL_FROM = 2**26
MOVE_BYTES = 2**23
_NO_SWAP_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


class DeviceMemory:
    """An ordinary tensor. Accelerators offer torch no way to commit memory lazily, so growing has to copy."""

    returns_memory = False

    def __init__(self, block_shape: tuple[int, int], device: torch.device) -> None:
        self.device, self.block_bytes = device, math.prod(block_shape)
        self.blocks: Tensor = torch.zeros(0, *block_shape, dtype=torch.uint8, device=device)

    def grow(self, count: int) -> None:
        if count > len(self.blocks):
            with torch.inference_mode(False):
                grown = self.blocks.new_zeros(max(count, len(self.blocks) * 9 // 8), *self.blocks.shape[1:])
            grown[: len(self.blocks)] = self.blocks
            self.blocks = grown

    def discard(self, first: int, last: int) -> None:
        """A tensor cannot give back a part of itself."""


class ReservedMemory:
    """Address space that the system commits as it is written, so growing neither copies nor holds unused room."""

    returns_memory = True
    device = torch.device("cpu")

    def __init__(self, block_shape: tuple[int, int]) -> None:
        self._block_shape = block_shape
        self.block_bytes = math.prod(block_shape)
        self._used_bytes = self._huge_bytes = 0
        self._map = _reserve(self.block_bytes)
        self.blocks = self._view()

    def grow(self, count: int) -> None:
        needed = count * self.block_bytes
        if needed > len(self._map):
            self._enlarge(needed)
        self._used_bytes = max(self._used_bytes, needed)
        # Huge pages spare the kernels a TLB miss for every page of the cache.
        whole = needed // HUGE_PAGE * HUGE_PAGE
        if (huge := len(self._map) if needed >= HUGE_TAIL_FROM else whole) > self._huge_bytes:
            _advise(self._map, "MADV_HUGEPAGE", 0, huge)
            self._huge_bytes = huge

    def discard(self, first: int, last: int) -> None:
        """Give the memory of the blocks in [first, last) back to the system."""
        begin = -(-first * self.block_bytes // mmap.PAGESIZE) * mmap.PAGESIZE
        end = last * self.block_bytes // mmap.PAGESIZE * mmap.PAGESIZE
        _advise(self._map, "MADV_DONTNEED", begin, end)

    def _enlarge(self, needed: int) -> None:
        _advise(self._map, "MADV_NOHUGEPAGE", 0, len(self._map))  # Linux only remaps a range that is uniform
        self._huge_bytes = 0
        try:
            try:
                self._map.resize(_reservation_for(needed))  # moves page tables, not data
            except (SystemError, OSError, BufferError):
                self._move_to(_reserve(needed))
        finally:
            self.blocks = self._view()

    def _move_to(self, larger: mmap.mmap) -> None:
        """Where ranges cannot be remapped: copy piece by piece, releasing each, so that memory never doubles."""
        smaller, self._map = self._map, larger
        for begin in range(0, self._used_bytes, MOVE_BYTES):
            end = min(begin + MOVE_BYTES, self._used_bytes)
            larger[begin:end] = smaller[begin:end]
            _advise(smaller, "MADV_DONTNEED", begin, end)

    def _view(self) -> Tensor:
        count = len(self._map) // self.block_bytes
        with torch.inference_mode(False):
            flat = torch.frombuffer(self._map, dtype=torch.uint8, count=count * self.block_bytes)
            return flat.view(count, *self._block_shape)


def _reservation_for(needed: int) -> int:
    if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:  # the activations need that room
        return _tight(needed)
    return -(-max(RESERVED_BYTES, GROWTH * needed) // HUGE_PAGE) * HUGE_PAGE


def _tight(needed: int) -> int:
    return needed + needed // 4


def _reserve(needed: int) -> mmap.mmap:
    # The smaller size is for systems that refuse to overcommit.
    for size in (_reservation_for(needed), _tight(needed)):
        with contextlib.suppress(OSError):
            reserved = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_SWAP_RESERVE)
            _advise(reserved, "MADV_NOHUGEPAGE", 0, size)
            return reserved
    raise MemoryError(f"Cannot reserve {needed} bytes for the KV cache.")


def _advise(memory: mmap.mmap, advice: str, begin: int, end: int) -> None:
    # Advice only saves time or memory, and not every system takes it.
    if begin < end and hasattr(mmap, advice):
        with contextlib.suppress(OSError):
            memory.madvise(getattr(mmap, advice), begin, end - begin)
