"""`plan`: has the facts gathered and the policy decide, and freezes the outcome."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeAlias

from kvpack.methods import CacheSpec, LayerFormat, is_auto
from kvpack.methods.registry import KV_CACHE_QUANT_REGISTRY
from kvpack.methods.spellings import normalized
from kvpack.planning.comparison import compare_formats
from kvpack.planning.engines import engine_named
from kvpack.planning.engines.base import DEFAULT_CONTEXT, Deployment, Engine
from kvpack.planning.fitting import Fit, fits, holding, layouts, most_faithful, where, why_nothing_fits
from kvpack.planning.footprint import bytes_per_token
from kvpack.planning.gathering import Devices, gather, with_sizes
from kvpack.planning.model.checkpoint import ModelLike
from kvpack.planning.model.gguf import is_gguf
from kvpack.planning.model.section import as_number
from kvpack.planning.policy import Decision, decide, runnable_formats
from kvpack.planning.remarks import backend_reason, model_warnings, scale_notes, size_notes
from kvpack.planning.result import CheckpointFacts, LayerPlan, Plan
from kvpack.planning.verdict import command_for, fit_warnings, verdict, why_not_start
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
    memory_share: float | None = None,
    weights: int | None = None,
    widths: CacheSpec | None = None,
    compare: bool = False,
    log: bool = True,
) -> Plan:
    """Choose the cache format and the attention backend, or raise ValueError with the reasons.

    `model` is a folder, a config file, a hub name, a dict, a transformers config or a loaded model. `devices` lists the
    visible ones, as in "2xV100,T4"; left out, they are a loaded model's own, or this machine's. `without` names
    libraries that the engine lacks. `dtype` is what the model runs in.

    `batch` sequences of `context` tokens should fit beside `weights` bytes, in `memory_share` of the `memory` bytes of
    each device. The format "fit" is the most faithful one that holds them, and by default one sequence of the model's
    longest context. With "fit", any of those or `compare`, the plan has a `verdict` and a `comparison` of all formats.

    `widths` is what a mix was measured to. The plan then has them in its layers, under the name of the mix.

    With `log`, an ignored directive is logged as one info line, and each of the plan's warnings as a warning.
    """
    fit = is_fit(kv_cache_dtype)
    runner = engine_named(engine, is_gguf(model))
    request = None if fit or is_auto(kv_cache_dtype) else runner.parse(kv_cache_dtype)
    context, batch = _count("context", context, MAX_COUNT), _count("batch", batch, MAX_COUNT)
    memory, weights = _count("memory", memory, MAX_MEMORY), _count("weights", weights, MAX_MEMORY)
    if memory_share is not None and not 0 < as_number(memory_share, default=0) <= 1:
        raise ValueError(f"memory_share must be above 0 and at most 1, such as 0.9, not {quoted(memory_share)}.")
    sizes = (tensor_parallel_size, pipeline_parallel_size, data_parallel_size)
    deployment = gather(runner, model, devices, sizes, without, dtype, revision)
    if fit and context is None:
        context = deployment.model.max_context or DEFAULT_CONTEXT
    rig = deployment.rig if context or batch else replace(deployment.rig, alternatives=())
    deployment = replace(
        deployment, rig=rig, context=context, batch=batch, memory_share=memory_share and float(memory_share)
    )
    if sized := bool(context or batch or memory or memory_share or weights or compare):
        deployment = with_sizes(runner, model, deployment, memory, weights)
    best = most_faithful(runner, deployment) if sized else None

    chosen, decision = _by_fit(runner, deployment, best) if fit else _as_requested(runner, deployment, request, sized)
    recommended = None
    if best and best.spec.name != decision.spec.name and (chosen.has_job or not fits(runner, chosen, decision.spec)):
        recommended = _freeze(runner, *_by_fit(runner, deployment, best), sized, best)
    result = _freeze(runner, chosen, decision, sized, best, widths, recommended)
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


def _as_requested(
    engine: Engine, deployment: Deployment, request: CacheSpec | None, sized: bool
) -> tuple[Deployment, Decision]:
    """In the first layout that runs it and holds the job, or else in the first."""
    decision = decide(engine, deployment, request)
    for layout in layouts(deployment) if sized else ():
        with suppress(ValueError):
            if fits(engine, layout, decision.spec):
                return _explained(engine, deployment, layout, decision.spec), decide(engine, layout, request)
    return deployment, decision


def _by_fit(engine: Engine, deployment: Deployment, best: Fit | None) -> tuple[Deployment, Decision]:
    if best is None:
        if not runnable_formats(engine, deployment):
            decide(engine, deployment, CacheSpec.parse(deployment.model_dtype))  # raises, with the engine's reasons
        raise ValueError(f"Cannot choose a format by fit. {why_nothing_fits(engine, deployment)}")
    reason = f"{best.spec.name} is the most faithful format that fits {deployment.request}."
    return _explained(engine, deployment, *best), replace(decide(engine, *best), reason=reason)


def _explained(engine: Engine, first: Deployment, chosen: Deployment, spec: CacheSpec) -> Deployment:
    """With a note on why this layout won."""
    if not first.rig.alternatives:
        return chosen
    why = "No layout that holds the job splits the heads further, which is what makes an answer fastest."
    if chosen is not first:
        copies = any(layer.kv_heads < first.rig.tensor for _, layer in first.cached_layers)
        why += f" On {where(first)}{' ranks would keep copies of KV heads, and' * copies} only "
        why += f"{holding(engine, first, spec)} would fit."
    return replace(chosen, notes=(*chosen.notes, why))


def _freeze(
    engine: Engine,
    deployment: Deployment,
    decision: Decision,
    sized: bool,
    best: Fit | None,
    widths: CacheSpec | None = None,
    recommended: Plan | None = None,
) -> Plan:
    spec, launch, checkpoint = decision.spec, decision.launch, deployment.checkpoint
    directive, rig = deployment.directive, deployment.rig
    warnings = [*rig.warnings, *launch.warnings, *model_warnings(engine, deployment, spec)]
    warnings = list(dict.fromkeys(warnings + (fit_warnings(engine, deployment, decision, best) if sized else [])))
    reasons = [
        decision.reason,
        backend_reason(engine, deployment, decision),
        *deployment.notes,
        *filter(None, [launch.needs, *launch.notes]),
        *scale_notes(deployment, spec),
        *size_notes(engine, deployment, spec),
    ]
    comparison = compare_formats(engine, deployment, decision, best.spec.name if best else None) if sized else None
    if comparison and comparison.widest_mix not in (None, spec.name):
        reasons.append(f"{comparison.widest_mix} is the widest mix that fits, and runs if you name it.")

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
        command=command_for(engine, deployment, decision),
        environment=launch.environment | engine.device_variables(rig),
        obstacle=why_not_start(engine, deployment, decision),
        needs=launch.needs,
        verdict=verdict(engine, deployment, decision, best) if sized else None,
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
