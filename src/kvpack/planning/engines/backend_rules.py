"""How a server's attention backend is found: each has a rule, and one is pinned only where the server's own fails."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

from kvpack.methods import CacheSpec, LayerFormat
from kvpack.planning.engines.base import Deployment, Launch, Unsupported, first_failure
from kvpack.planning.hardware.devices import Device
from kvpack.planning.model.layers import LayerGeometry

FP8 = ("fp8_e4m3", "fp8_e5m2")
AITER_ARCHITECTURES = ("gfx942", "gfx950")


@dataclass(frozen=True)
class LayerCase:
    """One kind of layer on one kind of device. A backend's rule returns why it cannot serve that, or None."""

    device: Device
    layer: LayerGeometry
    stored: LayerFormat
    deployment: Deployment

    @property
    def format(self) -> str | None:
        """None for an unquantized cache."""
        return self.stored.name if self.stored.quantized else None

    @property
    def sm(self) -> int:
        return self.device.sm


Rule = Callable[[LayerCase], str | None]


def basics(case: LayerCase, formats: tuple[str, ...], library: str = "", float32: bool = False) -> str | None:
    return first_failure(
        (library in case.deployment.without, f"{library} is not installed"),
        (case.format not in (None, *formats), f"it cannot read {case.format}"),
        (case.deployment.model_dtype == "float32" and not float32, "it cannot run a float32 model"),
    )


def head_size(case: LayerCase, sizes: tuple[int, ...]) -> tuple[object, str]:
    return case.layer.key_dim not in sizes, f"it needs a head size in {list(sizes)}, not {case.layer.key_dim}"


@dataclass(frozen=True)
class Backends:
    """What a server has. Its choices are those for text, with none of its environment variables set."""

    why_not: Callable[[str, LayerCase], str | None]
    #: Those that may be pinned, best first.
    candidates: Callable[[list[LayerCase]], list[str]]
    #: What it takes by itself for a layer on its first device, fit or not.
    default: Callable[[LayerCase], str]

    def choose(self, deployment: Deployment, spec: CacheSpec) -> Launch:
        """Its `args` pin the backend, or are empty."""
        kinds, devices, title = deployment.stored(spec), deployment.rig.kinds, deployment.engine.title
        cases = [LayerCase(device, *kind, deployment) for device in devices for kind in kinds]
        if not cases:
            return Launch("auto", [])
        own = {kind: self.default(LayerCase(devices[0], *kind, deployment)) for kind in kinds}
        verdicts = {
            name: next(filter(None, (self.why_not(name, case) for case in cases)), None)
            for name in (*self.candidates(cases), *own.values())
        }
        best = next((name for name, reason in verdicts.items() if reason is None), None)
        unchecked = deployment.model.sparse or deployment.model.unread
        if not unchecked and not any(self.why_not(own[case.layer, case.stored], case) for case in cases):
            used = Counter(own[kind] for kind, count in kinds.items() for _ in range(count))
            commonest = max(used, key=lambda name: (used[name], verdicts[name] is None))
            launch = Launch(commonest, [], layer_backends=dict(own))
        elif best is None:  # what no dense backend reads, no sparse one does
            reasons = "; ".join(f"{name}: {reason}" for name, reason in verdicts.items())
            raise Unsupported(f"no attention backend can start with it ({reasons})")
        elif unchecked:
            warning = f"{title} picks its own backend for this attention, and its limits are not checked."
            return Launch("auto", [], warnings=[warning])
        else:
            launch = Launch(best, ["--attention-backend", best])
        lost = (name for name in verdicts if name not in (launch.backend, *launch.layer_backends.values()))
        return replace(launch, rejected={name: verdicts[name] or f"it ranks below {launch.backend}" for name in lost})
