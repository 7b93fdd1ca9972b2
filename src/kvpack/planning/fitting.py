"""The search for what fits: over formats by their faithfulness, over parallel layouts, and over more cards."""

from dataclasses import replace
from typing import NamedTuple

from kvpack.methods import CacheSpec
from kvpack.planning.engines.base import Deployment, Engine
from kvpack.planning.footprint import Footprint, bytes_per_token, free_bytes
from kvpack.planning.hardware.devices import describe_devices
from kvpack.planning.hardware.rig import rig_of
from kvpack.planning.policy import runnable_formats
from kvpack.planning.quality import mean_kl, measuring_cost, ruined_keys

#: `fit` starts no longer measurement on a CPU, in seconds of processor time.
LONGEST_MEASUREMENT = 3600
_MOST_CARDS = 64


class Fit(NamedTuple):
    deployment: Deployment
    spec: CacheSpec


def layouts(deployment: Deployment) -> list[Deployment]:
    """The deployment itself, then the others that its devices allow if no parallel size was named."""
    return [deployment, *(replace(deployment, rig=rig) for rig in deployment.rig.alternatives)]


def fits(engine: Engine, deployment: Deployment, spec: CacheSpec) -> bool | None:
    """None where that depends on a memory or on weights of unknown size."""
    footprint = Footprint(engine, deployment, spec)
    if footprint.free and not footprint.fits(*deployment.job):
        return False
    return True if footprint.free and deployment.weights else None


def most_faithful(engine: Engine, deployment: Deployment) -> Fit | None:
    """Of all formats and layouts that fit. A ruinous format, or one on the slow backend, is the last resort."""
    ranked = []
    for order, layout in enumerate(layouts(deployment)):
        for spec, launch in runnable_formats(engine, layout):
            if (kl := mean_kl(spec, layout.model_dtype)) is not None and not launch.obstacle:
                doubts = bool(ruined_keys(layout.model, spec)), launch.backend == "torch"
                ranked.append(((*doubts, kl, bytes_per_token(layout, spec), order), Fit(layout, spec)))
    found = (fit for _, fit in sorted(ranked, key=lambda entry: entry[0]) if fits(engine, *fit))
    return next((fit for fit in found if not fit.spec.needs_measuring or _can_measure(engine, fit.deployment)), None)


def _can_measure(engine: Engine, deployment: Deployment) -> bool:
    """Latents and shared layers cannot be told apart by head, so a mix would gain nothing."""
    model, cost = deployment.model, measuring_cost(deployment)
    if not (cost and engine.measures) or any(layer.latent or layer.kind == "shared" for layer in model.layers):
        return False
    too_slow = deployment.rig.devices[0].vendor == "cpu" and cost.processor_seconds > LONGEST_MEASUREMENT
    return not too_slow and cost.memory_bytes <= deployment.rig.tensor * sum(free_bytes(engine, deployment))


def what_is_unknown(engine: Engine, deployment: Deployment) -> str | None:
    """What the answer depends on. Weights do not matter if the cache alone is too large in every format."""
    if not deployment.rig.memory:
        return "The memory of these devices is unknown: give it with --memory."
    if deployment.weights is None and any(fits(engine, *option) is None for option in _options(engine, deployment)):
        return "The size of the weights is unknown: give it with --weights, or name a model that has its files."
    return None


def _options(engine: Engine, deployment: Deployment) -> list[Fit]:
    return [Fit(layout, spec) for layout in layouts(deployment) for spec, _ in runnable_formats(engine, layout)]


def why_nothing_fits(engine: Engine, deployment: Deployment) -> str:
    """With what would: a shorter context, or more cards."""
    if unknown := what_is_unknown(engine, deployment):
        return unknown
    rig, weights, options = deployment.rig, deployment.weights, _options(engine, deployment)
    context, batch = deployment.job
    if weights and min(free_bytes(engine, deployment)) <= 0:
        room = sum(engine.room(deployment, device) for device in rig.devices[: rig.tensor * rig.pipeline])
        about = "about " * weights.estimated
        problem = f"The weights do not fit: they take {about}{_gib(weights.size)}, and {_gib(max(room, 0))} is usable."
    else:
        measured = [option for option in options if mean_kl(option.spec, deployment.model_dtype) is not None]
        best = max(measured or options, key=lambda one: Footprint(engine, *one).longest_context(batch) or 0)
        problem = (
            f"No format fits {deployment.request}. The smallest, {best.spec.name}, holds {holding(engine, *best)}."
        )
    count = rig.tensor * rig.pipeline
    while weights and rig.devices[0].vendor != "cpu" and (count := 2 ** count.bit_length()) <= _MOST_CARDS:
        larger = rig_of(rig.devices[:1] * count, deployment.model.layers, engine.serves)
        if found := most_faithful(engine, replace(deployment, rig=larger)):
            return f"{problem} It would fit in {found.spec.name} on {where(found.deployment)}."
    if weights and count == 1:
        least = weights.size + min(Footprint(engine, *option).total_bytes(context, batch) for option in options)
        return f"{problem} It takes at least {_gib(least)} of usable memory."
    return problem


def holding(engine: Engine, deployment: Deployment, spec: CacheSpec) -> str:
    """As much of the job as fits, with shorter sequences or with fewer."""
    footprint, (context, batch) = Footprint(engine, deployment, spec), deployment.job
    fewer = f", or {count:,} x {context:,}" if (count := footprint.most_sequences(context)) else ""
    return f"{batch:,} x {footprint.longest_context(batch) or 0:,}{fewer}"


def where(deployment: Deployment) -> str:
    rig = deployment.rig
    sizes = zip(("-tp", "-pp", "-dp"), (rig.tensor, rig.pipeline, rig.data), strict=True)
    split = " ".join(f"{flag} {size}" for flag, size in sizes if size > 1)
    return describe_devices(device.name for device in rig.devices) + (f" with {split}" if split else "")


def _gib(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB"
