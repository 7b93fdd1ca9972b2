"""Runs launches on the card that holds the cache, or in Triton's interpreter."""

from functools import cache

import numpy as np
import torch
import triton
import triton.language as tl

from kvpack.backends.triton.device.write import write_chunk
from kvpack.backends.triton.launches import Card, Launch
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
    name = properties.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{properties.major}{properties.minor}"
    return Card(architecture_named(name), properties.multi_processor_count)


def run(launches: list[Launch], device: torch.device) -> None:
    # Triton launches on the current device. The interpreter computes in numpy, which warns where a card would not.
    with np.errstate(all="ignore") if INTERPRETED else torch.cuda.device(device):
        for kernel, grid, arguments, options in launches:
            kernel[grid](*arguments, **options)
