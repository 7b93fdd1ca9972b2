"""Gathers the facts once, has the policy decide, and freezes the outcome."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from kvpack.backends import isa
from kvpack.methods import CacheSpec, LayerFormat, is_auto
from kvpack.methods.spellings import normalized
from kvpack.notices import logger
from kvpack.planning.capacity import bytes_per_token
from kvpack.planning.checkpoint import Checkpoint, ModelSource, is_loaded, read_checkpoint
from kvpack.planning.devices import Device
from kvpack.planning.directive import read_directive
from kvpack.planning.dtypes import checkpoint_dtype, running_dtype
from kvpack.planning.engines import ENGINES
from kvpack.planning.engines.base import Deployment, Engine
from kvpack.planning.geometry import read_geometry
from kvpack.planning.policy import decide
from kvpack.planning.remarks import backend_reason, quality_warnings, scale_notes
from kvpack.planning.result import CheckpointFacts, LayerPlan, Plan
from kvpack.planning.rig import assemble_rig
from kvpack.text import quoted

if TYPE_CHECKING:
    import torch

Devices: TypeAlias = "str | Device | torch.device | Iterable[str | Device | torch.device]"
#: "auto", a format, formats by side or layer, or the path of a plan file.
CacheDtype: TypeAlias = "str | os.PathLike[str] | CacheSpec | LayerFormat | torch.dtype"

#: What `without` may name, by normalized spelling.
LIBRARIES = {
    **dict.fromkeys(("flashinfer", "flash_infer", "flashinfer_python"), "flashinfer"),
    **dict.fromkeys(("flash_attn", "flash_attention", "flashattention"), "flash-attn"),
    **dict.fromkeys(("tokenspeed_mla", "tokenspeed"), "tokenspeed-mla"),
    "triton": "triton",
    "aiter": "aiter",
}


@dataclass(frozen=True)
class Facts:
    engine: Engine
    checkpoint: Checkpoint
    deployment: Deployment
    notes: list[str]


def plan(
    model: ModelSource,
    devices: Devices | None = None,
    kv_cache_dtype: CacheDtype | None = "auto",
    engine: str = "kvpack",
    *,
    tensor_parallel_size: int | None = None,
    pipeline_parallel_size: int | None = None,
    data_parallel_size: int | None = None,
    without: str | Iterable[str] | None = (),
    dtype: str | torch.dtype | None = None,
    revision: str | None = None,
    log: bool = True,
) -> Plan:
    """Choose the cache format and the attention backend, or raise ValueError with the reasons.

    `model` is a folder, a config file, a hub name, a dict, a transformers config or a loaded model. `devices` lists the
    visible ones, as in "2xV100,T4"; left out, they are a loaded model's own, or this machine's. `without` names
    libraries that the engine lacks. `dtype` is what the model runs in. With `log`, an ignored directive is logged as
    one info line, and each of the plan's warnings as a warning.
    """
    request = None if is_auto(kv_cache_dtype) else CacheSpec.parse(kv_cache_dtype)
    sizes = (tensor_parallel_size, pipeline_parallel_size, data_parallel_size)
    return conclude(gather(model, devices, engine, sizes, without, dtype, revision), request, log)


def is_kv_cache_dtype_supported(
    name: CacheDtype | None,
    model: ModelSource | None = None,
    devices: Devices | None = None,
    engine: str = "kvpack",
    **options: Any,
) -> bool:
    """True exactly when `plan` succeeds with these arguments. Without a model, a plain Llama stands in."""
    try:
        plan(_PLAIN_LLAMA if model is None else model, devices, name, engine, **{**options, "log": False})
    except ValueError:
        return False
    return True


_PLAIN_LLAMA = {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}


def gather(
    model: Any,
    devices: Any,
    engine_name: str,
    sizes: tuple[Any, Any, Any],
    without: Any,
    dtype: Any,
    revision: str | None,
) -> Facts:
    engine = ENGINES.get(normalized(str(engine_name)))
    if engine is None:
        raise ValueError(f"Unknown engine {quoted(engine_name)}. Available: {list(ENGINES)}")
    absent = _libraries(without)
    checkpoint = read_checkpoint(model, revision)
    geometry = read_geometry(checkpoint.config)
    rig = assemble_rig(model, devices, sizes, geometry.layers, splits_heads=engine.serves)
    saved = checkpoint_dtype(checkpoint)
    if is_auto(dtype) and is_loaded(model) and not engine.serves:
        dtype = getattr(model, "dtype", None)
    model_dtype, notes = running_dtype(dtype, saved, rig, keeps_float32=not engine.serves)
    directive = read_directive(checkpoint, geometry.layers, model_dtype)
    for library in engine.missing_libraries() - absent:
        absent.add(library)
        notes.append(f"{engine.title} is installed here without {library}.")

    instruction_set = None
    if any(device.vendor == "cpu" for device in rig.devices):
        instruction_set = isa.instruction_set()
    has_amx = instruction_set is not None and engine.name == "sglang" and _has_amx()
    deployment = Deployment(geometry, directive, rig, saved, model_dtype, frozenset(absent), instruction_set, has_amx)
    return Facts(
        engine, checkpoint, deployment, [*directive.notes, *checkpoint.notes, *rig.notes, *notes, *geometry.notes]
    )


def _libraries(without: Any) -> set[str]:
    entries = without if isinstance(without, Iterable) and not isinstance(without, str) else [without or ""]
    names = [name for entry in entries for name in re.split(r"[,\s]+", str(entry)) if name]
    if unknown := next((name for name in names if normalized(name) not in LIBRARIES), None):
        raise ValueError(f"Unknown library {quoted(unknown)} for --without. Available: {sorted({*LIBRARIES.values()})}")
    return {LIBRARIES[normalized(name)] for name in names}


def _has_amx() -> bool:
    try:
        return "amx_tile" in Path("/proc/cpuinfo").read_text()
    except OSError:
        return False


def conclude(facts: Facts, request: CacheSpec | None, log: bool) -> Plan:
    engine, checkpoint, deployment = facts.engine, facts.checkpoint, facts.deployment
    decision = decide(engine, deployment, request)
    spec, launch, directive, rig = decision.spec, decision.launch, deployment.directive, deployment.rig
    warnings = list(dict.fromkeys([*rig.warnings, *launch.warnings, *quality_warnings(engine, deployment, spec)]))
    if log:
        if decision.ignored:
            logger.info("%s", decision.reason)
        for warning in warnings:
            logger.warning("%s", warning)
    reasons = [
        decision.reason,
        backend_reason(engine, deployment, decision),
        *facts.notes,
        *launch.notes,
        *scale_notes(deployment, spec),
    ]

    layers = []
    for index, layer in enumerate(deployment.model.layers):
        backend = launch.layer_backends.get((layer, spec.for_layer(index)), launch.backend) if layer.cached else None
        layers.append(LayerPlan(index, layer, spec.for_layer(index) if backend else None, backend, backend))
    return Plan(
        kv_cache_dtype=spec.name,
        checkpoint_directive=None if directive.unknown else directive.name,
        cache_dtype_from_checkpoint=decision.from_checkpoint,
        backend=launch.backend,
        bytes_per_token=bytes_per_token(deployment.model.layers, spec),
        bytes_per_token_16bit=int(bytes_per_token(deployment.model.layers, CacheSpec.parse("float16"))),
        reasons=list(dict.fromkeys(reasons + warnings)),
        rejected=decision.rejected | launch.rejected,
        engine_args=launch.args,
        warnings=warnings,
        engine=engine.name,
        engine_version=engine.version,
        model_dtype=deployment.model_dtype,
        devices=[str(device) for device in rig.devices],
        tensor_parallel_size=rig.tensor,
        pipeline_parallel_size=rig.pipeline,
        data_parallel_size=rig.data,
        spec=spec,
        layers=tuple(layers),
        checkpoint=CheckpointFacts(
            checkpoint.name,
            checkpoint.folder,
            checkpoint.hub_name,
            checkpoint.revision,
            deployment.model.model_type,
            directive.producer,
            directive.declares_scales,
            directive.per_head_scales,
        ),
    )
