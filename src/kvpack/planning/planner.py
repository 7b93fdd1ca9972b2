"""`plan`: has the facts gathered and the policy decide, and freezes the outcome."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeAlias

from kvpack.methods import CacheSpec, LayerFormat, is_auto
from kvpack.methods.registry import KV_CACHE_QUANT_REGISTRY
from kvpack.methods.spellings import normalized
from kvpack.planning.command import command_for, why_not_start
from kvpack.planning.comparison import DEFAULT_CONTEXT, Comparison, compare_formats, fit_warnings, why_nothing_fits
from kvpack.planning.engines import engine_named
from kvpack.planning.engines.base import Deployment, Engine
from kvpack.planning.footprint import bytes_per_token
from kvpack.planning.gathering import Devices, gather
from kvpack.planning.model.checkpoint import ModelLike, is_loaded
from kvpack.planning.model.gguf import is_gguf
from kvpack.planning.model.section import as_number
from kvpack.planning.model.weights import Weights, measure_weights
from kvpack.planning.policy import Decision, decide
from kvpack.planning.remarks import backend_reason, model_warnings, scale_notes, size_notes
from kvpack.planning.result import CheckpointFacts, LayerPlan, Plan
from kvpack.planning.room import Room, measure_room
from kvpack.plumbing.notices import logger
from kvpack.plumbing.text import quoted

if TYPE_CHECKING:
    import torch

#: "auto", "fit", a format, formats by side or layer, or the path of a plan file.
CacheDtype: TypeAlias = "str | os.PathLike[str] | CacheSpec | LayerFormat | torch.dtype"

MAX_COUNT = 2**32
MAX_MEMORY = 2**50


def plan(
    model: ModelLike,
    devices: Devices | None = None,
    kv_cache_dtype: CacheDtype | None = "auto",
    engine: str | None = None,
    *,
    tensor_parallel_size: int | None = None,
    pipeline_parallel_size: int | None = None,
    data_parallel_size: int | None = None,
    without: str | Iterable[str] | None = (),
    dtype: str | torch.dtype | None = None,
    revision: str | None = None,
    context: int | None = None,
    batch: int | None = None,
    memory: int | None = None,
    weights: int | None = None,
    widths: CacheSpec | None = None,
    compare: bool = False,
    log: bool = True,
) -> Plan:
    """Choose the cache format and the attention backend, or raise ValueError with the reasons.

    `model` is a folder, a config file, a hub name, a dict, a transformers config or a loaded model. `devices` lists the
    visible ones, as in "2xV100,T4"; left out, they are a loaded model's own, or this machine's. `without` names
    libraries that the engine lacks. `dtype` is what the model runs in.

    `batch` sequences of `context` tokens should fit beside the weights, in `memory` bytes on each device. The format
    "fit" is the most faithful one that holds them, and by default one sequence of the model's longest context. With
    "fit", any of those three or `compare`, the weights are sized and the plan has a `comparison` of all formats.

    `widths` is what a mix was measured to. The plan then has them in its layers, under the name of the mix.

    With `log`, an ignored directive is logged as one info line, and each of the plan's warnings as a warning.
    """
    fit = is_fit(kv_cache_dtype)
    runner = engine_named(engine, is_gguf(model))
    request = None if fit or is_auto(kv_cache_dtype) else runner.parse(kv_cache_dtype)
    context, batch = _count("context", context, MAX_COUNT), _count("batch", batch, MAX_COUNT)
    memory, weights = _count("memory", memory, MAX_MEMORY), _count("weights", weights, MAX_MEMORY)
    sizes = (tensor_parallel_size, pipeline_parallel_size, data_parallel_size)
    deployment = gather(runner, model, devices, sizes, without, dtype, revision)
    if fit and context is None:
        context = deployment.model.max_context or DEFAULT_CONTEXT
    deployment = replace(deployment, context=context, batch=batch)

    room = comparison = None
    if context or batch or memory or weights or compare:
        room = measure_room(deployment, Weights(weights) if weights else _weights(runner, model, deployment), memory)
    if room and fit:
        comparison = compare_formats(runner, deployment, room, None)
        decision = _decide_by_fit(runner, deployment, room, comparison)
    else:
        decision = decide(runner, deployment, request)
        comparison = compare_formats(runner, deployment, room, (decision.spec, decision.launch)) if room else None
    recommended = None
    if room and comparison and (context or batch) and comparison.recommended not in (None, decision.spec.name):
        better = _decide_by_fit(runner, deployment, room, comparison)
        recommended = _freeze(runner, deployment, better, room, comparison)
    result = _freeze(runner, deployment, decision, room, comparison, widths, recommended)
    if log:
        if decision.ignored:
            logger.info("%s", decision.reason)
        for warning in result.warnings:
            logger.warning("%s", warning)
    return result


def is_fit(kv_cache_dtype: object) -> bool:
    """A method that a program registered under this name keeps it."""
    named = isinstance(kv_cache_dtype, str) and normalized(kv_cache_dtype) == "fit"
    return named and "fit" not in KV_CACHE_QUANT_REGISTRY


def is_kv_cache_dtype_supported(
    name: CacheDtype | None,
    model: ModelLike | None = None,
    devices: Devices | None = None,
    engine: str | None = None,
    **options: Any,
) -> bool:
    """True exactly when `plan` succeeds with these arguments. Without a model, a plain Llama stands in."""
    try:
        plan(_PLAIN_LLAMA if model is None else model, devices, name, engine, **{**options, "log": False})
    except ValueError:
        return False
    return True


_PLAIN_LLAMA = {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}


def _count(name: str, value: object, limit: int) -> int | None:
    number = as_number(value, default=0)
    if value is not None and not (1 <= number <= limit and number.is_integer()):
        raise ValueError(f"{name} must be a whole number from 1 to {limit}, not {quoted(value)}.")
    return None if value is None else int(number)


def _weights(engine: Engine, model: Any, deployment: Deployment) -> Weights | None:
    if is_loaded(model):
        return Weights(sum(weight.numel() * weight.element_size() for weight in model.parameters()), estimated=False)
    return measure_weights(
        deployment.checkpoint, deployment.saved_dtype, engine.weight_dtype(deployment), not deployment.model.unread
    )


def _decide_by_fit(engine: Engine, deployment: Deployment, room: Room, comparison: Comparison) -> Decision:
    if not comparison.formats:
        decide(engine, deployment, CacheSpec.parse(deployment.model_dtype))  # raises, with the engine's reasons
    if comparison.recommended is None:
        raise ValueError(f"Cannot choose a format by fit. {why_nothing_fits(comparison, room)}")
    decision = decide(engine, deployment, engine.parse(comparison.recommended))
    return replace(
        decision, reason=f"{comparison.recommended} is the most faithful format that fits {comparison.request}."
    )


def _freeze(
    engine: Engine,
    deployment: Deployment,
    decision: Decision,
    room: Room | None,
    comparison: Comparison | None,
    widths: CacheSpec | None = None,
    recommended: Plan | None = None,
) -> Plan:
    spec, launch, checkpoint = decision.spec, decision.launch, deployment.checkpoint
    directive, rig = deployment.directive, deployment.rig
    warnings = [*rig.warnings, *launch.warnings, *model_warnings(engine, deployment, spec)]
    reasons = [
        decision.reason,
        backend_reason(engine, deployment, decision),
        *deployment.notes,
        *launch.notes,
        *scale_notes(deployment, spec),
        *size_notes(engine, deployment, spec),
    ]
    if room and comparison:
        asked = bool(deployment.context or deployment.batch)
        warnings += fit_warnings(comparison, room, spec.name, asked)
        if comparison.widest_mix not in (None, spec.name):
            reasons.append(
                f"{comparison.widest_mix} is the widest mix that fits. It gives each head the bits that it needs, and "
                "has to measure the model first, so it runs only if you name it."
            )
        if asked and room.weights is None:
            warnings.append("The size of the weights is unknown and counts as none, so less may fit.")
    warnings = list(dict.fromkeys(warnings))

    layers, stored = [], widths or spec
    stored.check_shapes(deployment.model.cache_shapes)
    for index, layer in enumerate(deployment.model.layers):
        backend = launch.layer_backends.get((layer, spec.for_layer(index)), launch.backend) if layer.cached else None
        layers.append(LayerPlan(index, layer, stored.for_layer(index) if backend else None, backend, backend))
    return Plan(
        kv_cache_dtype=spec.name,
        checkpoint_directive=None if directive.unknown else directive.name,
        cache_dtype_from_checkpoint=decision.from_checkpoint,
        backend=launch.backend,
        bytes_per_token=bytes_per_token(deployment, spec),
        bytes_per_token_16bit=int(bytes_per_token(deployment, CacheSpec.parse("float16"))),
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
        command=command_for(engine, deployment, spec, launch, room),
        environment=launch.environment | engine.device_variables(rig),
        obstacle=why_not_start(engine, deployment, spec, launch, room),
        comparison=comparison,
        recommended=recommended,
        context=deployment.context,
        batch=deployment.batch,
        spec=stored,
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
            deployment.model.max_context,
            checkpoint.gguf.path if checkpoint.gguf else None,
        ),
    )
