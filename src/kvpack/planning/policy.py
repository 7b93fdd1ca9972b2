"""The decision itself: facts in, a format and a launch out. Nothing here reads a file, a device or the environment."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from kvpack.methods import CacheSpec, KVCacheQuantMethodBase, LayerFormat, available_methods
from kvpack.methods.by_head import Mix
from kvpack.planning.engines.base import Deployment, Engine, Launch, Unsupported
from kvpack.planning.hardware.devices import Device, describe_devices

#: The AMD architectures that have FP8 arithmetic.
_FAST_AMD = ("gfx940", "gfx941", "gfx942", "gfx950", "gfx1200", "gfx1201", "gfx1250")


@dataclass
class Decision:
    spec: CacheSpec
    launch: Launch
    reason: str
    from_checkpoint: bool = False
    #: `reason` tells of a directive that was ignored, and is the one line to log.
    ignored: bool = False
    rejected: dict[str, str] = field(default_factory=dict)


def decide(engine: Engine, deployment: Deployment, request: CacheSpec | None) -> Decision:
    """`request` is None for `auto`."""
    directive = deployment.directive
    if request is not None:
        request = _as_stored(deployment, request)
        overruled = (
            f", in place of the checkpoint's {directive.name}" if directive.name not in (None, request.name) else ""
        )
        source = "comes from the plan file" if request.plan_file else "was requested"
        return Decision(request, _launch_or_refuse(engine, deployment, request), f"{request.name} {source}{overruled}.")

    plain = CacheSpec(LayerFormat.parse(deployment.model_dtype))
    if directive.unknown:
        raise ValueError(
            f"{directive.unknown} The checkpoint's {directive.file} asks for it: override that with "
            f"--kv-cache-dtype {plain.name}, or another format."
        )
    if directive.name is None:
        reason = f"The checkpoint asks for no cache format, so auto keeps the model's {plain.name}."
        return Decision(plain, _launch_or_refuse(engine, deployment, plain), reason)

    obstacle = _why_not_honour(engine, deployment)
    if directive.spec is not None and obstacle is None:
        reason = (
            f"The checkpoint's {directive.file} asks for {directive.name}, and every device has a fast path for it."
        )
        return Decision(directive.spec, _launch(engine, deployment, directive.spec), reason, from_checkpoint=True)
    launch = _launch_or_refuse(engine, deployment, plain)
    reason = (
        f"Ignoring the checkpoint's {directive.name} cache directive on {describe_devices(deployment.rig.devices)} and "
        f"keeping {plain.name}: {obstacle}. {_override(engine, deployment)}"
    )
    return Decision(plain, launch, reason, ignored=True, rejected={directive.name: str(obstacle)})


def runnable_formats(
    engine: Engine, deployment: Deployment, methods: Iterable[KVCacheQuantMethodBase] | None = None
) -> list[tuple[CacheSpec, Launch]]:
    """Each of these methods, or of the registered ones, that would run if it were requested for all layers."""
    found = []
    for method in [*available_methods(), Mix(4), *engine.own_methods()] if methods is None else methods:
        spec = CacheSpec(LayerFormat(method, method))
        try:
            found.append((spec, _launch(engine, deployment, spec)))
        except Unsupported:
            continue
    return found


def _as_stored(deployment: Deployment, request: CacheSpec) -> CacheSpec:
    request.check_shapes([layer.shape for layer in deployment.model.layers])
    formats = {stored for _, stored in deployment.stored(request)}
    return replace(request, default=formats.pop(), exceptions=()) if len(formats) == 1 else request


def _launch(engine: Engine, deployment: Deployment, spec: CacheSpec) -> Launch:
    if not deployment.cached_layers and spec.name != deployment.model_dtype:
        raise Unsupported("the model has no attention layer that stores keys and values")
    return engine.launch_for(deployment, spec)


def _launch_or_refuse(engine: Engine, deployment: Deployment, spec: CacheSpec) -> Launch:
    try:
        return _launch(engine, deployment, spec)
    except Unsupported as error:
        working = [other.name for other, _ in runnable_formats(engine, deployment)]
        advice = f"These would work: {', '.join(working)}." if working else "No other format would work either."
        raise ValueError(
            f"{engine.title} {engine.version} cannot run {spec.name} on "
            f"{describe_devices(deployment.rig.devices)}: {error}. {advice}"
        ) from None


def _why_not_honour(engine: Engine, deployment: Deployment) -> str | None:
    spec = deployment.directive.spec
    if spec is None:
        return deployment.directive.unstorable
    for device in deployment.rig.kinds:
        if reason := _why_no_fast_path(device, deployment):
            return reason
    try:
        launch = _launch(engine, deployment, spec)
    except Unsupported as error:
        return str(error)
    if "torch" in launch.layer_backends.values():
        return "only the slow torch backend could read it here"
    return engine.why_not_directive(deployment)


def _why_no_fast_path(device: Device, deployment: Deployment) -> str | None:
    if device.vendor == "nvidia":
        return (
            f"{device.architecture} is older than Ampere and has no fast path for it" if device.before_ampere else None
        )
    if device.vendor == "cpu":
        return "this CPU has no vector kernels for it" if deployment.instruction_set == "portable" else None
    return None if device.architecture in _FAST_AMD else f"{device.architecture} has no fast path for it"


def _override(engine: Engine, deployment: Deployment) -> str:
    """Only a flag that would work is offered."""
    directive = deployment.directive
    try:
        if directive.spec is not None:
            _launch(engine, deployment, directive.spec)
            return f"To use it anyway, pass --kv-cache-dtype {directive.name}."
    except Unsupported:
        pass
    working = [spec.name for spec, _ in runnable_formats(engine, deployment) if spec.default.quantized]
    if not working:
        return f"No quantized format runs here; --kv-cache-dtype {deployment.model_dtype} silences this."
    return f"To quantize anyway, pass --kv-cache-dtype {'int8' if 'int8' in working else working[0]}."
