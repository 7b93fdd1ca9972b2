"""Runs launches on the card that holds the cache, or in Triton's interpreter."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache

import numpy as np
import torch
import triton
import triton.language as tl

from kvpack.backends.triton.device.entries import write_chunk
from kvpack.backends.triton.launches import Card, Launch, Tensors
from kvpack.backends.triton.tuning import INTERPRETER, architecture_named

# Triton decides this for each function as it is defined, its own included.
INTERPRETED = not isinstance(write_chunk, triton.JITFunction)


@cache
def card_of(device: torch.device) -> Card:
    if isinstance(tl.sum, triton.JITFunction) == INTERPRETED or (device.type != "cuda" and not INTERPRETED):
        raise ValueError(
            "TRITON_INTERPRET was changed after triton was imported. "
            "To run the triton backend on a CPU, set TRITON_INTERPRET=1 before Python starts."
        )
    if INTERPRETED:
        return Card(INTERPRETER, processors=2)
    properties = torch.cuda.get_device_properties(device)
    capability = None if torch.version.hip else 10 * properties.major + properties.minor
    name = f"sm_{capability}" if capability else properties.gcnArchName.split(":")[0]
    return Card(architecture_named(name), properties.multi_processor_count, capability)


def on_device(device: torch.device) -> AbstractContextManager[object]:
    # Triton launches on the current device. The interpreter computes in numpy, which warns where a card would not.
    return np.errstate(all="ignore") if INTERPRETED else torch.cuda.device(device)


class Launcher:
    """Only in the first call does Triton specialize the arguments and look up the kernel: most of a launch's cost."""

    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self._compiled: Callable[..., None] | None = None

    def __call__(self, tensors: Tensors) -> None:
        launch = self.launch
        if self._compiled is not None:
            self._compiled(*launch.arguments(tensors))
            return
        kernel = launch.kernel[launch.grid](*launch.arguments(tensors), **launch.options)
        if not INTERPRETED:
            self._compiled = kernel[launch.grid]
