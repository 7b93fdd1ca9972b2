"""kvpack's own cache under transformers. The backends' limits are those of `kvpack.backends.selection`."""

from collections import Counter
from collections.abc import Iterable

import kvpack
from kvpack.methods import CacheSpec, KVCacheQuantMethodBase, LayerFormat
from kvpack.methods.pages import pages_for
from kvpack.methods.spec import layer_ranges
from kvpack.planning.capacity import Share, exact_bytes, page_bytes, sequence_bytes
from kvpack.planning.engines.base import Deployment, Engine, Launch, Unsupported, stated
from kvpack.planning.hardware.devices import Device
from kvpack.planning.model.layers import LayerGeometry
from kvpack.planning.model.text_config import text_config

#: The backend of a plan in which no layer is ours.
STOCK = "transformers"
#: The architectures of the compile tests.
COMPILED_FOR = ("sm_70", "sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120", "gfx90a", "gfx942")
_EXPERTS = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")


class Kvpack(Engine):
    name = title = "kvpack"
    version = kvpack.__version__

    def command(self, deployment: Deployment, model: str, args: list[str]) -> list[str]:
        return ["kvpack", "generate", model, *_with_devices(deployment, args), "--prompt", "Hello"]

    def weight_dtype(self, deployment: Deployment) -> str:
        """On a CPU the commands leave 16-bit matrices as they are, whatever they compute in. Experts are widened."""
        has_experts = text_config(deployment.checkpoint.config).find(*_EXPERTS)
        narrow = deployment.rig.on_cpu and deployment.model_dtype == "float32" and not has_experts
        return (narrow and deployment.saved_dtype) or deployment.model_dtype

    def cache_bytes(self, deployment: Deployment, share: Share, context: int, batch: int) -> int:
        dtype, on_cpu = deployment.model_dtype, deployment.rig.on_cpu
        pages = sum(n * sequence_bytes(*kind, dtype, context, on_cpu) for kind, n in share.layers.items())
        return batch * (pages + share.state_bytes + context * share.index_bytes)

    def why_not_load(self, deployment: Deployment) -> str | None:
        if deployment.checkpoint.mistral_layout:
            return "transformers loads no checkpoint without a config.json, but --engine vllm does"
        if deployment.checkpoint.needs_own_code:
            return "this model needs its checkpoint's own code, which kvpack's commands never run"
        return None

    def launch_for(self, deployment: Deployment, spec: CacheSpec) -> Launch:
        flags = ("--kv-cache-dtype", spec.name), ("--dtype", deployment.model_dtype), ("--context", deployment.context)
        launch, used = Launch(STOCK, stated(*flags)), Counter[str | None]()
        for (layer, stored), count in deployment.stored(spec).items():
            _check_codec(stored)
            if not (reasons := stored.why_not(layer.key_dim, layer.value_dim)):
                launch.layer_backends[layer, stored] = _choose_backend(deployment, layer, stored, launch)
            elif stored.name == deployment.model_dtype:
                launch.layer_backends[layer, stored] = None
                indices = ", ".join(layer_ranges(i for i, other in deployment.cached_layers if other == layer))
                launch.notes.append(f"Layers {indices} stay on the stock transformers cache: {'; '.join(reasons)}.")
            else:
                raise Unsupported("; ".join(reasons))
            used[launch.layer_backends[layer, stored]] += count
        launch.backend = next((name for name, _ in used.most_common() if name), STOCK)
        launch.rejected = {name: reason for name, reason in launch.rejected.items() if name not in used}
        _describe_speed(deployment, spec, launch)
        return launch


class TransformersServer(Kvpack):
    """The same cache behind `kvpack serve`. Its plans serve `kvpack.enable` too, so it goes by the same name."""

    def command(self, deployment: Deployment, model: str, args: list[str]) -> list[str]:
        batch = stated(("--max-num-seqs", deployment.batch))
        return ["kvpack", "serve", model, "--engine", "transformers", *_with_devices(deployment, args), *batch]

    def cache_bytes(self, deployment: Deployment, share: Share, context: int, batch: int) -> int:
        """Every token has a page at once, and keeps it after it has left a window."""
        total = batch * (share.state_bytes + context * share.index_bytes)
        for kind, count in share.layers.items():
            exact = (batch + 1) * exact_bytes(*kind, deployment.model_dtype)
            total += count * (batch * pages_for(context) * page_bytes(*kind) + exact)
        return total


def _with_devices(deployment: Deployment, args: list[str]) -> list[str]:
    rig, flags = deployment.rig, list(args)
    if _computes_in_float32(deployment):
        del flags[flags.index("--dtype") : flags.index("--dtype") + 2]
    replica = list(zip(rig.devices, rig.ordinals, strict=True))[: rig.tensor * rig.pipeline]
    names = [f"cuda:{number}" if device.torch_type == "cuda" else device.torch_type for device, number in replica]
    return flags + ([] if names == ["cuda:0"] else ["--device", ",".join(dict.fromkeys(names))])


def _computes_in_float32(deployment: Deployment) -> bool:
    """Left to themselves, the commands do so on a CPU, where 16-bit arithmetic is slow."""
    return deployment.rig.on_cpu and not deployment.dtype_given and deployment.model_dtype != "float32"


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
    return (
        f"The GPU kernels were {compiled} and interpreted, but never run on a GPU, so no speed is claimed. "
        "They are checked against torch on first use."
    )


def _describe_speed(deployment: Deployment, spec: CacheSpec, launch: Launch) -> None:
    used = set(launch.layer_backends.values())
    quantized = [layer for layer, stored in deployment.stored(spec) if stored.quantized]
    if _computes_in_float32(deployment):
        launch.notes.append("Without --dtype, `kvpack generate` computes in float32 on a CPU, which is faster.")
    if any(device.vendor == "mps" for device in deployment.rig.kinds):
        launch.notes.append("On a Mac the fused kernels run on the processor: plan for cpu, or for a chip such as M3.")
    if "triton" in used:
        launch.needs = _describe_checks(deployment.rig.kinds)
        old = next((device for device in deployment.rig.kinds if device.before_ampere), None)
        if old and quantized:
            launch.warnings.append(
                f"On {old} only decoding with int8 or a pack format uses integer products. Otherwise the kernels "
                "save memory and may be slower than 16 bits."
            )
    if "cpu" in used and deployment.instruction_set == "portable" and quantized:
        launch.warnings.append("This CPU has no vector kernels: a quantized cache saves memory but is slow here.")
    elif "cpu" in used:
        launch.notes.append(f"The CPU kernels use the {deployment.instruction_set} instruction set.")
    if any(layer.latent for layer in quantized):
        launch.notes.append("Latent attention (MLA) reads the packed latent directly. Its quality is unmeasured.")
