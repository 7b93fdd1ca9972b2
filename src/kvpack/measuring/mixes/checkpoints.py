"""A mix for an engine that loads the weights itself. The measurement is found by the checkpoint's files."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from pathlib import Path

from kvpack.measuring.mixes import store
from kvpack.measuring.mixes.space import allocate
from kvpack.methods import CacheSpec
from kvpack.planning import Plan
from kvpack.plumbing.extras import lack_of_transformers
from kvpack.plumbing.notices import logger
from kvpack.plumbing.text import one_line

_CHECKPOINT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")


def stored_mix(plan: Plan) -> CacheSpec | None:
    """The widths of a plan that `needs_measuring`, if `measure_mix` has seen this checkpoint. Loads no weights.

    Plan again with the result: `load_calibration` then gives its statistics.
    """
    measurement = store.recall(key) if (key := _key(plan)) else None
    return None if measurement is None else allocate(plan, measurement)


def measure_mix(plan: Plan, device: str = "auto") -> CacheSpec:
    """`stored_mix`, or else transformers loads the checkpoint in a process of its own, which gives its memory back.

    That process reuses what `kvpack.enable` has measured on the same weights.
    """
    if (spec := stored_mix(plan)) is not None:
        return spec
    facts = plan.checkpoint
    if facts.folder is None:
        raise ValueError(f"{plan.kv_cache_dtype} needs a checkpoint's weights. Name its folder, or its hub name.")
    if lack := lack_of_transformers():
        raise ValueError(
            f"Measuring this checkpoint for {plan.kv_cache_dtype} {lack}. "
            "Run `kvpack tune` in an environment that has it, and pass its plan file; or use pack4."
        )
    logger.info("Loading %s once, to measure it for %s.", one_line(facts.name), plan.kv_cache_dtype)
    with tempfile.TemporaryDirectory(prefix="kvpack-") as folder:
        result = Path(folder, "measurement.json")
        words = [facts.hub_name or facts.folder, facts.revision or "", plan.model_dtype, device, str(result)]
        if subprocess.run([sys.executable, "-m", "kvpack.inference.measuring", *words], check=False).returncode:
            raise ValueError(
                f"Could not measure {one_line(facts.name)} for {plan.kv_cache_dtype}, as the lines above say. "
                "Run `kvpack tune` where the model loads, and pass its plan file; or use pack4."
            )
        measurement = store.read_measurement(result, "")
    if key := _key(plan):
        store.keep(key, measurement)
    return allocate(plan, measurement)


def _key(plan: Plan) -> str | None:
    """None while a hub model's weights are not downloaded."""
    if plan.checkpoint.folder is None:
        return None
    folder = Path(plan.checkpoint.folder)
    weights = sorted(path for path in folder.iterdir() if path.suffix in _CHECKPOINT_SUFFIXES and path.exists())
    files = [path.resolve() for path in (*weights, *folder.glob("config.json"))]
    stamps = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    return store.key_of(stamps, plan.cache_shapes) if weights else None
