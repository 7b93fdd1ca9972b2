"""kvpack's own cache under transformers. The backends' limits are those of `kvpack.backends.selection`."""

from collections import Counter
from collections.abc import Iterable

import kvpack
from kvpack.backends.selection import BACKENDS, Request
from kvpack.methods import CacheSpec, KVCacheQuantMethodBase, LayerFormat
from kvpack.methods.spec import layer_ranges
from kvpack.planning.devices import Device
from kvpack.planning.engines.base import Engine, Route, Situation, Unsupported
from kvpack.planning.layers import LayerGeometry

#: The backend of a plan in which no layer is ours.
STOCK = "transformers"
#: The architectures of the compile tests.
COMPILED_FOR = ("sm_70", "sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120", "gfx90a", "gfx942")


class Kvpack(Engine):
    name = title = "kvpack"
    version = kvpack.__version__
    serves = False

    def command(self, model: str, args: list[str]) -> list[str]:
        return ["kvpack", "generate", model, *args, "--prompt", "Hello"]

    def route(self, situation: Situation, spec: CacheSpec) -> Route:
        route = Route(STOCK, ["--kv-cache-dtype", spec.name, "--dtype", situation.model_dtype])
        for layer, stored in situation.stored(spec):
            _check_codec(stored)
            if not (reasons := stored.why_not(layer.key_dim, layer.value_dim)):
                route.layer_backends[layer, stored] = _choose_backend(situation, layer, stored, route)
            elif stored.name == situation.model_dtype:
                route.layer_backends[layer, stored] = None
                indices = ", ".join(layer_ranges(i for i, other in situation.cached_layers if other == layer))
                route.notes.append(f"Layers {indices} stay on the stock transformers cache: {'; '.join(reasons)}.")
            else:
                raise Unsupported("; ".join(reasons))
        used = Counter(route.layer_backends[layer, spec.for_layer(i)] for i, layer in situation.cached_layers)
        route.backend = next((name for name, _ in used.most_common() if name), STOCK)
        route.rejected = {name: reason for name, reason in route.rejected.items() if name not in used}
        _describe_speed(situation, spec, route)
        return route


def _check_codec(stored: LayerFormat) -> None:
    for method in (stored.keys, stored.values):
        for name in ("encode", "decode"):
            if getattr(type(method), name) is getattr(KVCacheQuantMethodBase, name):
                raise Unsupported(f"the method {method.name} does not define {name}()")


def _choose_backend(situation: Situation, layer: LayerGeometry, stored: LayerFormat, route: Route) -> str:
    """As `select_backend` does, but for every device at once."""
    devices = situation.rig.kinds
    own = "cpu" if all(device.vendor == "cpu" for device in devices) else "triton"
    verdicts = {
        name: "; ".join(
            dict.fromkeys(why for device in devices for why in _why_not(name, device, layer, stored, situation))
        )
        for name in BACKENDS
    }
    winner = "torch" if verdicts[own] else own
    route.rejected |= {name: why or f"it is slower than {winner}" for name, why in verdicts.items() if name != winner}
    if verdicts[own]:
        route.warnings.append(
            f"The {own} backend cannot run {stored.name} here ({verdicts[own]}), so it runs on the slow torch backend."
        )
    return winner


def _why_not(name: str, device: Device, layer: LayerGeometry, stored: LayerFormat, situation: Situation) -> list[str]:
    device_type = "cuda" if device.vendor in ("nvidia", "amd") else device.vendor
    backend = BACKENDS[name]
    request = Request(stored, layer.key_dim, layer.value_dim, device_type, device.capability, device.gfx)
    if reasons := backend.why_not(request):
        return reasons
    if name in situation.without:
        return [f"{name} is not installed"]
    # A card that was only named is on another machine, and what is installed here says nothing about that one.
    return backend.missing() if device.present and name != "torch" else []


def _describe_checks(devices: Iterable[Device]) -> str:
    architectures = dict.fromkeys(device.architecture for device in devices)
    listed = ", ".join(name for name in architectures if name in COMPILED_FOR)
    others = ", ".join(name for name in architectures if name not in COMPILED_FOR)
    compiled = f"compiled for {listed or 'other architectures'}" + (f" (not for {others})" if others else "")
    return f"The triton kernels were {compiled} and interpreted, but never run on a GPU, so no speed is claimed."


def _describe_speed(situation: Situation, spec: CacheSpec, route: Route) -> None:
    used = set(route.layer_backends.values())
    quantized = [layer for layer, stored in situation.stored(spec) if stored.quantized]
    if "triton" in used:
        route.notes.append(_describe_checks(situation.rig.kinds))
        old = next((device for device in situation.rig.kinds if device.before_ampere), None)
        if old and quantized:
            route.warnings.append(
                f"On {old} Triton uses no tensor cores: the kernels save memory and may be slower than 16 bits."
            )
    if "cpu" in used and situation.instruction_set == "portable" and quantized:
        route.warnings.append("This CPU has no vector kernels: a quantized cache saves memory but is slow here.")
    elif "cpu" in used:
        route.notes.append(f"The CPU kernels use the {situation.instruction_set} instruction set.")
    if any(layer.latent for layer in quantized):
        route.warnings.append("Latent attention (MLA) is dequantized at every step: that saves memory, but is slow.")
