"""The decision itself: facts in, a format and a route out. Nothing here reads a file, a device or the environment."""

from dataclasses import dataclass, field

from kvpack.methods import CacheSpec, LayerFormat, available_methods
from kvpack.planning.devices import Device, describe_devices
from kvpack.planning.engines.base import Engine, Route, Situation, Unsupported

#: The AMD architectures that have FP8 arithmetic.
_FAST_AMD = ("gfx940", "gfx941", "gfx942", "gfx950", "gfx1200", "gfx1201", "gfx1250")


@dataclass
class Decision:
    spec: CacheSpec
    route: Route
    reason: str
    from_checkpoint: bool = False
    #: `reason` tells of a directive that was ignored, and is the one line to log.
    ignored: bool = False
    rejected: dict[str, str] = field(default_factory=dict)


def decide(engine: Engine, situation: Situation, request: CacheSpec | None) -> Decision:
    """`request` is None for `auto`."""
    directive = situation.directive
    if request is not None:
        request = _as_stored(situation, request)
        overruled = (
            f", in place of the checkpoint's {directive.name}" if directive.name not in (None, request.name) else ""
        )
        source = "comes from the plan file" if request.plan_file else "was requested"
        return Decision(request, _route_or_refuse(engine, situation, request), f"{request.name} {source}{overruled}.")

    plain = CacheSpec(LayerFormat.parse(situation.model_dtype))
    if directive.unknown:
        raise ValueError(
            f"{directive.unknown} The checkpoint's {directive.file} asks for it: override that with "
            f"--kv-cache-dtype {plain.name}, or another format."
        )
    if directive.name is None:
        reason = f"The checkpoint asks for no cache format, so auto keeps the model's {plain.name}."
        return Decision(plain, _route_or_refuse(engine, situation, plain), reason)

    obstacle = _why_not_honour(engine, situation)
    if directive.spec is not None and obstacle is None:
        reason = (
            f"The checkpoint's {directive.file} asks for {directive.name}, and every device has a fast path for it."
        )
        return Decision(directive.spec, _route(engine, situation, directive.spec), reason, from_checkpoint=True)
    route = _route_or_refuse(engine, situation, plain)
    reason = (
        f"Ignoring the checkpoint's {directive.name} cache directive on {describe_devices(situation.rig.devices)} and "
        f"keeping {plain.name}: {obstacle}. {_override(engine, situation)}"
    )
    return Decision(plain, route, reason, ignored=True, rejected={directive.name: str(obstacle)})


def runnable_formats(engine: Engine, situation: Situation) -> list[tuple[CacheSpec, Route]]:
    """Each registered method that would run if it were requested for all layers."""
    found = []
    for method in available_methods():
        spec = CacheSpec(LayerFormat(method, method))
        try:
            found.append((spec, _route(engine, situation, spec)))
        except Unsupported:
            continue
    return found


def _as_stored(situation: Situation, request: CacheSpec) -> CacheSpec:
    request.check_shapes([layer.shape for layer in situation.model.layers])
    formats = {stored for _, stored in situation.stored(request)}
    return CacheSpec(formats.pop(), (), request.plan_file, request.shapes) if len(formats) == 1 else request


def _route(engine: Engine, situation: Situation, spec: CacheSpec) -> Route:
    if not situation.cached_layers and spec.name != situation.model_dtype:
        raise Unsupported("the model has no attention layer that stores keys and values")
    return engine.route(situation, spec)


def _route_or_refuse(engine: Engine, situation: Situation, spec: CacheSpec) -> Route:
    try:
        return _route(engine, situation, spec)
    except Unsupported as error:
        working = [other.name for other, _ in runnable_formats(engine, situation)]
        advice = f"These would work: {', '.join(working)}." if working else "No other format would work either."
        raise ValueError(
            f"{engine.title} {engine.version} cannot run {spec.name} on "
            f"{describe_devices(situation.rig.devices)}: {error}. {advice}"
        ) from None


def _why_not_honour(engine: Engine, situation: Situation) -> str | None:
    spec = situation.directive.spec
    if spec is None:
        return situation.directive.unstorable
    for device in situation.rig.kinds:
        if reason := _why_no_fast_path(device, situation):
            return reason
    try:
        route = _route(engine, situation, spec)
    except Unsupported as error:
        return str(error)
    if "torch" in route.layer_backends.values():
        return "only the slow torch backend could read it here"
    return engine.why_not_directive(situation)


def _why_no_fast_path(device: Device, situation: Situation) -> str | None:
    if device.vendor == "nvidia":
        return (
            f"{device.architecture} is older than Ampere and has no fast path for it" if device.before_ampere else None
        )
    if device.vendor == "cpu":
        return "this CPU has no vector kernels for it" if situation.instruction_set == "portable" else None
    return None if device.architecture in _FAST_AMD else f"{device.architecture} has no fast path for it"


def _override(engine: Engine, situation: Situation) -> str:
    """Only a flag that would work is offered."""
    directive = situation.directive
    try:
        if directive.spec is not None:
            _route(engine, situation, directive.spec)
            return f"To use it anyway, pass --kv-cache-dtype {directive.name}."
    except Unsupported:
        pass
    working = [spec.name for spec, _ in runnable_formats(engine, situation) if spec.default.quantized]
    if not working:
        return f"No quantized format runs here; --kv-cache-dtype {situation.model_dtype} silences this."
    return f"To quantize anyway, pass --kv-cache-dtype {'int8' if 'int8' in working else working[0]}."
