"""How a step in a CUDA graph names its cache.

Reading a value would wait for the card, so such a handle names its cache by its address, which is never used again.
torch records a graph anew when a static input moves, so a new handle is also how it learns that the pages have moved.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache

import torch
from torch import Tensor

from kvpack.cache.operators import OWNERS
from kvpack.cache.store import Step
from kvpack.plumbing.private_torch import mark_static

HANDLE_BYTES, HANDLES_AT_ONCE = 16, 256
_LOCK = threading.Lock()


@dataclass
class Graphs:
    """What a cache remembers for the steps that run in a graph."""

    reserved: int = 0  # tokens for each sequence
    expected: int = 0  # where `generate` will stop
    _steps: list[Step] = field(default_factory=list)
    _handle: Tensor | None = None

    def handle_for(self, owner: object, steps: list[Step]) -> Tensor:
        if self._handle is None or steps != self._steps:
            with _LOCK, torch.inference_mode(False):
                handle = next(_unused_handles(steps[0].spans.device)).detach()
            mark_static(handle)
            OWNERS[-handle.data_ptr()], self._steps, self._handle = owner, steps, handle
        return self._handle


@cache
def _unused_handles(device: torch.device) -> Iterator[Tensor]:
    kept = []
    while True:
        kept.append(torch.zeros(HANDLES_AT_ONCE, HANDLE_BYTES, dtype=torch.uint8, device=device))
        yield from kept[-1]
