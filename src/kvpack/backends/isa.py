"""Which of the native kernels' instruction sets this process uses. Imports no torch."""

import os
import platform
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from kvpack.plumbing.notices import warn_once

# Each set, and what it falls back on.
FALLBACKS = {
    "avx512": ("avx512", "avx2", "portable"),
    "avx2": ("avx2", "portable"),
    "neon": ("neon", "portable"),
    "portable": ("portable",),
}


@cache
def runnable_instruction_sets() -> tuple[str, ...]:
    """Best first. Without the native module, no vector kernel runs."""
    if find_spec("kvpack._native") is None:
        return ("portable",)
    from kvpack import _native

    return tuple(name for name in FALLBACKS if _native.can_run(name))


def instruction_set() -> str:
    """The best one that this processor runs, up to the cap in KVPACK_CPU_ISA."""
    cap = os.environ.get("KVPACK_CPU_ISA", "").strip().lower()
    if not cap:
        return runnable_instruction_sets()[0]
    if cap not in FALLBACKS:
        raise ValueError(f"KVPACK_CPU_ISA is '{os.environ['KVPACK_CPU_ISA']}', but must be one of {sorted(FALLBACKS)}.")
    chosen = next(name for name in FALLBACKS[cap] if name in runnable_instruction_sets())
    if chosen != cap:
        warn_once(f"KVPACK_CPU_ISA is {cap}, which this processor cannot run. Using the {chosen} kernels.")
    return chosen


def processor_name() -> str:
    if sys.platform == "linux":
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
