"""The decision itself: facts in, a format and a launch out. Nothing here reads a file, a device or the environment."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

from kvpack.methods import CacheSpec, KVCacheQuantMethodBase, LayerFormat, available_methods
from kvpack.methods.by_head import Mix
from kvpack.planning.engines.base import Deployment, Launch, Unsupported
from kvpack.planning.footprint import Footprint
from kvpack.planning.hardware.devices import Device, describe_devices

#: The AMD architectures that have FP8 arithmetic.
_FAST_AMD = ("gfx940", "gfx941", "gfx942", "gfx950", "gfx1200", "gfx1201", "gfx1250")


@dataclass(frozen=True)
class Decision:
    """A format that runs in a deployment."""

    deployment: Deployment
    spec: CacheSpec
    launch: Launch
    reason: str = ""
    from_checkpoint: bool = False
    #: A directive that was ignored, with why. `reason` is then the one line to log.
    ignored: dict[str, str] = field(default_factory=dict)

    @cached_property
    def footprint(self) -> Footprint:
        return Footprint(self.deployment, self.spec)


def decide(deployment: Deployment, request: CacheSpec | None) -> Decision:
    """`request` is None for `auto`."""
    directive, dtype = deployment.directive, deployment.model_dtype
    if request is not None:
        request = _as_stored(deployment, request)
        source = "comes from the plan file" if request.plan_file else "was requested"
        if directive.name not in (None, request.name):
            source += f", in place of the checkpoint's {directive.name}"
        return _run_or_refuse(deployment, request, f"{request.name} {source}.")
    if directive.unknown:
        raise ValueError(
            f"{directive.unknown} The checkpoint's {directive.file} asks for it: override that with "
            f"--kv-cache-dtype {dtype}, or another format."
        )
    plain = CacheSpec(LayerFormat.parse(dtype))
    if directive.name is None:
        return _run_or_refuse(deployment, plain, f"The checkpoint asks for no cache format, so auto keeps {dtype}.")

    asked = _run(deployment, directive.spec) if directive.spec else str(directive.unstorable)
    obstacle = _why_not_honour(deployment, asked)
    if isinstance(asked, Decision) and obstacle is None:
        reason = f"The checkpoint's {directive.file} asks for {directive.name}, and every device has a fast path."
        return replace(asked, reason=reason, from_checkpoint=True)
    # Only a flag that would work is offered.
    if isinstance(asked, Decision):
        override = f"To use it anyway, pass --kv-cache-dtype {directive.name}."
    elif working := [other.spec.name for other in runnable_formats(deployment) if other.spec.default.quantized]:
        override = f"To quantize anyway, pass --kv-cache-dtype {'int8' if 'int8' in working else working[0]}."
    else:
        override = f"No quantized format runs here; --kv-cache-dtype {dtype} silences this."
    reason = (
        f"Ignoring the checkpoint's {directive.name} cache directive on {describe_devices(deployment.rig.devices)} and "
        f"keeping {dtype}: {obstacle}. {override}"
    )
    return replace(_run_or_refuse(deployment, plain, reason), ignored={directive.name: str(obstacle)})


def runnable_formats(deployment: Deployment, methods: Iterable[KVCacheQuantMethodBase] | None = None) -> list[Decision]:
    """Each of these methods, or of the registered ones, that would run if it were requested for all layers."""
    methods = [*available_methods(), Mix(4), *deployment.engine.own_methods] if methods is None else methods
    attempts = (_run(deployment, CacheSpec(LayerFormat(method, method))) for method in methods)
    return [attempt for attempt in attempts if isinstance(attempt, Decision)]


def _as_stored(deployment: Deployment, request: CacheSpec) -> CacheSpec:
    request.check_shapes(deployment.model.cache_shapes)
    formats = {stored for _, stored in deployment.stored(request)}
    return replace(request, default=formats.pop(), exceptions=()) if len(formats) == 1 else request


def _run(deployment: Deployment, spec: CacheSpec) -> Decision | str:
    """Or a clause that says why it does not run."""
    if not deployment.cached_layers and spec.name != deployment.model_dtype:
        return "the model has no attention layer that stores keys and values"
    try:
        return Decision(deployment, spec, deployment.engine.launch_for(deployment, spec))
    except Unsupported as error:
        return str(error)


def _run_or_refuse(deployment: Deployment, spec: CacheSpec, reason: str) -> Decision:
    if isinstance(attempt := _run(deployment, spec), Decision):
        return replace(attempt, reason=reason)
    engine, working = deployment.engine, [other.spec.name for other in runnable_formats(deployment)]
    advice = f"These would work: {', '.join(working)}." if working else "No other format would work either."
    raise ValueError(
        f"{engine.title} {engine.version} cannot run {spec.name} on {describe_devices(deployment.rig.devices)}: "
        f"{attempt}. {advice}"
    )


def _why_not_honour(deployment: Deployment, asked: Decision | str) -> str | None:
    slow = next(filter(None, (_why_no_fast_path(device, deployment) for device in deployment.rig.kinds)), None)
    if isinstance(asked, str):
        return deployment.directive.unstorable or slow or asked
    if not slow and "torch" in asked.launch.layer_backends.values():
        return "only the slow torch backend could read it here"
    return slow or deployment.engine.why_not_directive(deployment)


def _why_no_fast_path(device: Device, deployment: Deployment) -> str | None:
    if device.vendor == "cpu":
        return "this CPU has no vector kernels for it" if deployment.instruction_set == "portable" else None
    if device.before_ampere:
        return f"{device.architecture} is older than Ampere and has no fast path for it"
    return None if device.sm or device.gfx in _FAST_AMD else f"{device.architecture} has no fast path for it"
