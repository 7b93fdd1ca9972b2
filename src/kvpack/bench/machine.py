"""What the machine is, and how fast it can read its memory."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch

import kvpack
from kvpack.backends.selection import BACKENDS
from kvpack.cache.memory import HUGE_PAGE, ReservedMemory

STREAM_COUNTS = (1, 2, 4, 8)
ASSUMED_CACHE_BYTES = 2**26


def describe_machine(device: torch.device) -> dict[str, Any]:
    versions = {"kvpack": kvpack.__version__, "torch": torch.__version__}
    if device.type == "cuda":
        return {"device": torch.cuda.get_device_name(device), "instruction_set": None, **versions}
    from kvpack.backends.isa import instruction_set, processor_name  # a GPU is timed without the native kernels

    native = device.type == "cpu" and not BACKENDS["cpu"].missing()
    return {"device": processor_name(), "instruction_set": instruction_set() if native else None, **versions}


def half_dtype(device: torch.device) -> str:
    """The 16-bit type that models run in on an accelerator."""
    native = device.type == "cuda" and (bool(torch.version.hip) or torch.cuda.get_device_capability(device) >= (8, 0))
    return "bfloat16" if native else "float16"


def cold_bytes(device: torch.device) -> int:
    """So many bytes cannot stay in the processor's own caches."""
    if device.type == "cuda":
        return 4 * torch.cuda.get_device_properties(device).L2_cache_size
    sizes = [int(size.read_text().strip("K\n")) for size in Path("/sys/devices/system/cpu/cpu0/cache").glob("*/size")]
    return max(4 * (max(sizes) * 1024 if sizes else ASSUMED_CACHE_BYTES), 2**27)


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return psutil.virtual_memory().available
    torch.cuda.empty_cache()  # what the last case held would count as taken
    return torch.cuda.mem_get_info(device)[0]


def memory_readers(device: torch.device) -> tuple[int, dict[str, Callable[[], object]]]:
    """A size, and ways to read that many bytes. The fastest is the floor for any cache."""
    parts = cold_bytes(device) // HUGE_PAGE
    if device.type != "cpu":
        numbers = torch.ones(parts * HUGE_PAGE // 4, dtype=torch.float32, device=device)
        return numbers.nbytes, {"sum": numbers.sum}
    from kvpack.backends.cpu import read_memory

    memory = ReservedMemory((1, HUGE_PAGE))  # the same kind of memory as the pools
    memory.grow(parts)
    buffer = memory.blocks[:parts, 0].fill_(1)
    return buffer.nbytes, {f"{streams} streams": partial(read_memory, buffer, streams) for streams in STREAM_COUNTS}
