"""`plan`: has the facts gathered and the policy decide, and freezes the outcome."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

from kvpack.methods import CacheSpec, LayerFormat, is_auto
from kvpack.methods.registry import KV_CACHE_QUANT_REGISTRY
from kvpack.methods.spellings import normalized
from kvpack.planning.comparison import compare_formats
from kvpack.planning.engines import engine_named
from kvpack.planning.engines.base import DEFAULT_CONTEXT, Deployment
from kvpack.planning.fitting import most_faithful, why_nothing_fits
from kvpack.planning.footprint import Footprint, bytes_per_token
from kvpack.planning.gathering import Devices, gather, with_sizes
from kvpack.planning.model.checkpoint import ModelLike
from kvpack.planning.model.gguf import is_gguf
from kvpack.planning.model.section import as_number, whole_number
from kvpack.planning.policy import Decision, decide, runnable_formats
from kvpack.planning.remarks import cautions, explanations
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
    context, batch = whole_number("context", context, MAX_COUNT), whole_number("batch", batch, MAX_COUNT)
    memory, weights = whole_number("memory", memory, MAX_MEMORY), whole_number("weights", weights, MAX_MEMORY)
    if memory_share is not None and not 0 < as_number(memory_share, default=0) <= 1:
        raise ValueError(f"memory_share must be above 0 and at most 1, such as 0.9, not {quoted(memory_share)}.")
    sizes = (tensor_parallel_size, pipeline_parallel_size, data_parallel_size)
    deployment = gather(runner, model, devices, sizes, without, dtype, revision)
    if fit and context is None:
        context = deployment.model.max_context or DEFAULT_CONTEXT
    deployment = replace(deployment, context=context, batch=batch, memory_share=memory_share and float(memory_share))
    if context or batch or memory or memory_share or weights or compare:
        deployment = with_sizes(deployment, model, memory, weights)

    best = most_faithful(deployment) if deployment.sized else None
    chosen = (best or _refuse_fit(deployment)) if fit else _as_requested(deployment, request)
    recommended = None
    if best and best.spec.name != chosen.spec.name and (deployment.has_job or not chosen.footprint.holds_job):
        recommended = _freeze(deployment, best, best)
    result = _freeze(deployment, chosen, best, widths, recommended)
    if log:
        if chosen.ignored:
            logger.info("%s", chosen.reason)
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


def _as_requested(deployment: Deployment, request: CacheSpec | None) -> Decision:
    """In the first layout that runs it and holds the job, or else in the first."""
    first = decide(deployment, request)
    for layout in deployment.layouts[1:] if deployment.has_job and not first.footprint.holds_job else ():
        with suppress(ValueError):
            if (other := decide(layout, request)).footprint.holds_job:
                return other
    return first


def _refuse_fit(deployment: Deployment) -> NoReturn:
    if not runnable_formats(deployment):
        decide(deployment, CacheSpec.parse(deployment.model_dtype))  # raises, with the engine's reasons
    raise ValueError(f"Cannot choose a format by fit. {why_nothing_fits(deployment)}")


def _why_this_layout(first: Deployment, chosen: Decision) -> list[str]:
    if len(first.layouts) == 1 or not chosen.footprint.holds_job:
        return []
    why = "No layout that holds the job splits the heads further, which is what makes an answer fastest."
    if chosen.deployment is not first:
        copies = any(layer.kv_heads < first.rig.tensor for _, layer in first.cached_layers)
        why += f" On {first.rig}{' ranks would keep copies of KV heads, and' * copies} only "
        why += f"{Footprint(first, chosen.spec).holding} would fit."
    return [why]


def _freeze(
    asked: Deployment,
    chosen: Decision,
    best: Decision | None,
    widths: CacheSpec | None = None,
    recommended: Plan | None = None,
) -> Plan:
    deployment, spec, launch = chosen.deployment, chosen.spec, chosen.launch
    engine, checkpoint, directive, rig = asked.engine, asked.checkpoint, asked.directive, deployment.rig
    warnings = list(dict.fromkeys(cautions(chosen) + (fit_warnings(chosen, best) if asked.sized else [])))
    reasons = explanations(chosen) + _why_this_layout(asked, chosen)
    comparison = compare_formats(chosen, best) if asked.sized else None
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
        cache_dtype_from_checkpoint=chosen.from_checkpoint,
        backend=launch.backend,
        bytes_per_token=bytes_per_token(deployment, spec),
        bytes_per_token_16bit=int(bytes_per_token(deployment, CacheSpec.parse("float16"))),
        reasons=list(dict.fromkeys(reasons + warnings)),
        rejected=chosen.ignored | launch.rejected,
        engine_args=launch.args,
        warnings=warnings,
        engine=engine.name,
        engine_version=engine.version,
        model_dtype=deployment.model_dtype,
        devices=[str(device) for device in rig.devices],
        tensor_parallel_size=rig.tensor,
        pipeline_parallel_size=rig.pipeline,
        data_parallel_size=rig.data,
        command=command_for(chosen),
        environment=launch.environment | engine.device_variables(rig),
        obstacle=why_not_start(chosen),
        needs=launch.needs,
        verdict=verdict(chosen, best) if asked.sized else None,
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
            deployment.model.max_context,
            checkpoint.gguf.path if checkpoint.gguf else None,
        ),
    )
