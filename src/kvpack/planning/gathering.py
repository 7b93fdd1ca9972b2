"""Reads all the facts that a decision needs, once: the checkpoint, the devices and what is installed."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeAlias

from kvpack.backends import isa
from kvpack.methods import is_auto
from kvpack.methods.spellings import normalized
from kvpack.planning.dtypes import checkpoint_dtype, running_dtype
from kvpack.planning.engines.base import Deployment, Engine
from kvpack.planning.hardware.detection import has_amx
from kvpack.planning.hardware.devices import Device
from kvpack.planning.hardware.rig import assemble_rig, with_memory
from kvpack.planning.model.checkpoint import ModelLike, is_loaded, read_checkpoint
from kvpack.planning.model.directive import read_directive
from kvpack.planning.model.geometry import read_geometry
from kvpack.planning.model.weights import Weights, measure_weights
from kvpack.plumbing.text import quoted

if TYPE_CHECKING:
    import torch

Devices: TypeAlias = "str | Device | torch.device | Iterable[str | Device | torch.device]"

#: What `without` may name, by normalized spelling.
LIBRARIES = {
    **dict.fromkeys(("flashinfer", "flash_infer", "flashinfer_python"), "flashinfer"),
    **dict.fromkeys(("flash_attn", "flash_attention", "flashattention"), "flash-attn"),
    **dict.fromkeys(("tokenspeed_mla", "tokenspeed"), "tokenspeed-mla"),
    "triton": "triton",
    "aiter": "aiter",
}


def gather(
    engine: Engine,
    model: ModelLike,
    devices: Devices | None,
    sizes: Sequence[int | None] = (None, None, None),
    without: str | Iterable[str] | None = None,
    dtype: str | torch.dtype | None = None,
    revision: str | None = None,
) -> Deployment:
    """`sizes` are the tensor, pipeline and data parallel sizes."""
    absent = _libraries(without)
    checkpoint = read_checkpoint(model, revision)
    geometry = read_geometry(checkpoint)
    devices = "cpu" if devices in (None, "auto") and checkpoint.gguf else devices
    rig = assemble_rig(model, devices, sizes, geometry.layers, splits_heads=engine.serves)
    saved = checkpoint_dtype(checkpoint)
    if checkpoint.gguf:  # llama.cpp chooses its own arithmetic, and its unquantized cache is this
        saved = dtype = "float16"
    if is_auto(dtype) and is_loaded(model) and not engine.serves:
        dtype = getattr(model, "dtype", None)
    model_dtype, cause = running_dtype(dtype, saved, rig, engine, checkpoint.config.word("model_type"))
    notes = [f"The model runs in {model_dtype}, because {cause}. --dtype chooses another type."] if cause else []
    directive = read_directive(checkpoint, geometry.layers, model_dtype)
    for library in engine.missing_libraries() - absent:
        absent.add(library)
        notes.append(f"{engine.title} is installed here without {library}.")

    cpu = next((device for device in rig.devices if device.vendor == "cpu"), None)
    instruction_set = (cpu.instruction_set or isa.instruction_set()) if cpu else None
    notes = [*directive.notes, *checkpoint.notes, *rig.notes, *notes]
    return Deployment(
        engine,
        geometry,
        directive,
        rig,
        saved,
        model_dtype,
        frozenset(absent),
        instruction_set,
        instruction_set == "avx512" and engine.name == "sglang" and has_amx(),
        checkpoint,
        revision,
        tuple(notes),
        dtype_given=not is_auto(dtype),
    )


def with_sizes(deployment: Deployment, model: Any, memory: int | None, weights: int | None) -> Deployment:
    """Adds the memory of each device and the size of the weights. Those that the user gave come first."""
    if is_loaded(model):
        weights = weights or sum(weight.numel() * weight.element_size() for weight in model.parameters())
    found = Weights(weights) if weights else weights_in(deployment, deployment.engine.weight_dtype(deployment))
    rig = with_memory(deployment.rig, memory)
    return replace(deployment, rig=rig, sized=True, weights=found, memory_given=memory is not None)


def weights_in(deployment: Deployment, dtype: str) -> Weights | None:
    return measure_weights(deployment.checkpoint, deployment.saved_dtype, dtype, not deployment.model.unread)


def _libraries(without: Any) -> set[str]:
    entries = without if isinstance(without, Iterable) and not isinstance(without, str) else [without or ""]
    names = [name for entry in entries for name in re.split(r"[,\s]+", str(entry)) if name]
    if unknown := next((name for name in names if normalized(name) not in LIBRARIES), None):
        raise ValueError(f"Unknown library {quoted(unknown)} for --without. Available: {sorted({*LIBRARIES.values()})}")
    return {LIBRARIES[normalized(name)] for name in names}
