"""The search for what fits: over formats by their faithfulness, over parallel layouts, and over more cards."""

from dataclasses import replace

from kvpack.planning.engines.base import Deployment
from kvpack.planning.footprint import bytes_per_token, free_bytes
from kvpack.planning.hardware.rig import Rig, split
from kvpack.planning.policy import Decision, runnable_formats
from kvpack.planning.quality import mean_kl, measuring_cost, ruined_keys

#: `fit` starts no longer measurement on a CPU, in seconds of processor time.
LONGEST_MEASUREMENT = 3600
_MOST_CARDS = 64


def most_faithful(deployment: Deployment) -> Decision | None:
    """Of all formats and layouts that fit. A ruinous format, or one on the slow backend, is the last resort."""
    ranked = []
    for option in _options(deployment):
        if (kl := mean_kl(option.spec, deployment.model_dtype)) is not None and not option.launch.obstacle:
            doubts = bool(ruined_keys(deployment.model, option.spec)), option.launch.backend == "torch"
            ranked.append(((*doubts, kl, bytes_per_token(deployment, option.spec)), option))
    for _, option in sorted(ranked, key=lambda entry: entry[0]):
        if option.footprint.holds_job and (not option.spec.needs_measuring or _can_measure(option.deployment)):
            reason = f"{option.spec.name} is the most faithful of the usual formats that fit {deployment.request}."
            return replace(option, reason=reason)
    return None


def _options(deployment: Deployment) -> list[Decision]:
    return [option for layout in deployment.layouts for option in runnable_formats(layout)]


def _can_measure(deployment: Deployment) -> bool:
    """What a mix gains on latents and shared layers has not been seen on a trained model, so the user must name it."""
    model, rig, cost = deployment.model, deployment.rig, measuring_cost(deployment)
    if not (cost and deployment.engine.measures) or model.latent or any(one.kind == "shared" for one in model.layers):
        return False
    too_slow = rig.on_cpu and cost.processor_seconds > LONGEST_MEASUREMENT
    return not too_slow and cost.memory_bytes <= rig.tensor * sum(free_bytes(deployment))


def what_is_unknown(deployment: Deployment) -> str | None:
    """What the answer depends on. Weights do not matter if the cache alone is too large in every format."""
    if not deployment.rig.memory:
        return "The memory of these devices is unknown: give it with --memory."
    if deployment.weights is None and any(option.footprint.holds_job is None for option in _options(deployment)):
        return "The size of the weights is unknown: give it with --weights, or name a model that has its files."
    return None


def why_nothing_fits(deployment: Deployment) -> str:
    """With what would: a shorter context, or more cards."""
    if unknown := what_is_unknown(deployment):
        return unknown
    engine, rig, weights, options = deployment.engine, deployment.rig, deployment.weights, _options(deployment)
    (context, batch), count = deployment.job, rig.tensor * rig.pipeline
    if weights and min(free_bytes(deployment)) <= 0:
        room = sum(engine.room(deployment, device) for device in rig.devices[:count])
        about = "about " * weights.estimated
        problem = f"The weights do not fit: they take {about}{_gib(weights.size)}, and {_gib(max(room, 0))} is usable."
    else:
        measured = [option for option in options if mean_kl(option.spec, deployment.model_dtype) is not None]
        best = max(measured or options, key=lambda option: option.footprint.longest_context(batch) or 0)
        smallest = f"The smallest, {best.spec.name}, holds {best.footprint.holding}"
        problem = f"No format fits {deployment.request}. {smallest}."
    while weights and rig.vendor != "cpu" and (count := 2 ** count.bit_length()) <= _MOST_CARDS:
        larger = Rig(rig.devices[:1] * count, 1, 1, 1, tuple(range(count)))
        if found := most_faithful(replace(deployment, rig=split(larger, deployment.model.layers, engine.serves))):
            return f"{problem} It would fit in {found.spec.name} on {found.deployment.rig}."
    if weights and count == 1:
        least = weights.size + min(option.footprint.total_bytes(context, batch) for option in options)
        return f"{problem} It takes at least {_gib(least)} of usable memory."
    return problem


def _gib(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB"
