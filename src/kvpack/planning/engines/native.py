"""kvpack's own cache under transformers. The backends' limits are those of `kvpack.backends.selection`."""

from collections import Counter
from collections.abc import Iterable

import kvpack
from kvpack.methods import CacheSpec, KVCacheQuantMethodBase, LayerFormat
from kvpack.methods.spec import layer_ranges
from kvpack.planning.devices import Device
from kvpack.planning.engines.base import Deployment, Engine, Launch, Unsupported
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

    def launch_for(self, deployment: Deployment, spec: CacheSpec) -> Launch:
        launch = Launch(STOCK, ["--kv-cache-dtype", spec.name, "--dtype", deployment.model_dtype])
        for layer, stored in deployment.stored(spec):
            _check_codec(stored)
            if not (reasons := stored.why_not(layer.key_dim, layer.value_dim)):
                launch.layer_backends[layer, stored] = _choose_backend(deployment, layer, stored, launch)
            elif stored.name == deployment.model_dtype:
                launch.layer_backends[layer, stored] = None
                indices = ", ".join(layer_ranges(i for i, other in deployment.cached_layers if other == layer))
                launch.notes.append(f"Layers {indices} stay on the stock transformers cache: {'; '.join(reasons)}.")
            else:
                raise Unsupported("; ".join(reasons))
        used = Counter(launch.layer_backends[layer, spec.for_layer(i)] for i, layer in deployment.cached_layers)
        launch.backend = next((name for name, _ in used.most_common() if name), STOCK)
        launch.rejected = {name: reason for name, reason in launch.rejected.items() if name not in used}
        _describe_speed(deployment, spec, launch)
        return launch


def _check_codec(stored: LayerFormat) -> None:
    for method in (stored.keys, stored.values):
        for name in ("encode", "decode"):
            if getattr(type(method), name) is getattr(KVCacheQuantMethodBase, name):
                raise Unsupported(f"the method {method.name} does not define {name}()")


def _choose_backend(deployment: Deployment, layer: LayerGeometry, stored: LayerFormat, launch: Launch) -> str:
    choice = deployment.kvpack_backend(layer, stored)
    launch.rejected |= choice.rejected
    if not choice.fused:
        last = choice.passed_over[-1]
        launch.warnings.append(
            f"The {last} backend cannot run {stored.name} here ({choice.rejected[last]}), "
            "so it runs on the slow torch backend."
        )
    return choice.backend.name


def _describe_checks(devices: Iterable[Device]) -> str:
    architectures = dict.fromkeys(device.architecture for device in devices)
    listed = ", ".join(name for name in architectures if name in COMPILED_FOR)
    others = ", ".join(name for name in architectures if name not in COMPILED_FOR)
    compiled = f"compiled for {listed or 'other architectures'}" + (f" (not for {others})" if others else "")
    return f"The triton kernels were {compiled} and interpreted, but never run on a GPU, so no speed is claimed."


def _describe_speed(deployment: Deployment, spec: CacheSpec, launch: Launch) -> None:
    used = set(launch.layer_backends.values())
    quantized = [layer for layer, stored in deployment.stored(spec) if stored.quantized]
    if "triton" in used:
        launch.notes.append(_describe_checks(deployment.rig.kinds))
        old = next((device for device in deployment.rig.kinds if device.before_ampere), None)
        if old and quantized:
            launch.warnings.append(
                f"On {old} Triton uses no tensor cores: the kernels save memory and may be slower than 16 bits."
            )
    if "cpu" in used and deployment.instruction_set == "portable" and quantized:
        launch.warnings.append("This CPU has no vector kernels: a quantized cache saves memory but is slow here.")
    elif "cpu" in used:
        launch.notes.append(f"The CPU kernels use the {deployment.instruction_set} instruction set.")
    if any(layer.latent for layer in quantized):
        launch.warnings.append("Latent attention (MLA) is dequantized at every step: that saves memory, but is slow.")
