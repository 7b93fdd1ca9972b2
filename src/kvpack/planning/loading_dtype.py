"""The dtype in which the commands load a model when none is named. They then plan with it, as with any `--dtype`."""

import platform
import sys
from pathlib import Path
from typing import Any

import psutil

from kvpack.notices import logger
from kvpack.planning.devices import Device
from kvpack.planning.planner import gather
from kvpack.planning.weights import measure_weights

#: The share of the free memory that weights may take when they are widened.
MEMORY_SHARE = 0.6
_CPU_FLAGS = {
    "bfloat16": {"avx512_bf16", "amx_bf16", "bf16"},
    "float16": {"avx512_fp16", "amx_fp16", "asimdhp"},
}


def loading_dtype(model: Any, device: Device) -> str:
    """The plan's dtype for that device, unless this machine's processor would have to emulate it."""
    facts = gather(model, [device], "kvpack", (None, None, None), (), None, None)
    planned, saved = facts.deployment.model_dtype, facts.deployment.saved_dtype
    if saved not in (None, planned):
        logger.info("Running in %s on %s, not in the checkpoint's %s. --dtype overrides this.", planned, device, saved)
    if device.vendor != "cpu" or planned not in _CPU_FLAGS or _CPU_FLAGS[planned] & _cpu_flags():
        return planned
    weights = measure_weights(facts.checkpoint, facts.deployment.model.layers, saved, "float32")
    if weights is None or weights.size > MEMORY_SHARE * psutil.virtual_memory().available:
        logger.warning(
            f"Running in {planned}, which is slow on this processor, because float32 may not fit in memory. "
            "--dtype float32 overrides this."
        )
        return planned
    logger.info(
        f"Choosing --dtype float32, because this processor has no {planned} arithmetic. "
        f"--dtype {planned} is slower and takes half the memory."
    )
    return "float32"


def _cpu_flags() -> set[str]:
    if sys.platform == "darwin" and platform.machine() == "arm64":
        return {"asimdhp"}
    try:
        return set(Path("/proc/cpuinfo").read_text().split())
    except OSError:
        return set()
