"""vLLM: its names for the formats, what it demands of a checkpoint, and the flags that hold it to a plan."""

import sys
from importlib.util import find_spec

from kvpack.methods import CacheSpec
from kvpack.planning.engines import base
from kvpack.planning.engines.base import Deployment, Engine, Launch, LayerCase, Unsupported
from kvpack.planning.engines.vllm_backends import FP8, candidates
from kvpack.planning.engines.vllm_pack import PACK_FORMATS, pack_launch

SPELLINGS = {
    **{name: name for name in ("float16", "bfloat16", *FP8, "nvfp4", *PACK_FORMATS)},
    "int8": "int8_per_token_head",
    "float32": "auto",
}
_PARALLEL_FLAGS = ("--tensor-parallel-size", "--pipeline-parallel-size", "--data-parallel-size")
_WHEEL_ARCHITECTURES = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1101", "gfx1150", "gfx1151", "gfx1200", "gfx1201")


def _installed(module: str, *distributions: str) -> bool:
    if module in sys.modules:
        return sys.modules[module] is not None
    if (spec := find_spec(module)) and spec.origin:  # a bare folder of that name has no origin
        return True
    from importlib import metadata

    return any(any(True for _ in metadata.distributions(name=name)) for name in distributions)


class Vllm(Engine):
    name, title, version = "vllm", "vLLM", "0.35.0"

    def command(self, model: str, args: list[str]) -> list[str]:
        return ["vllm", "serve", model, *args]

    def missing_libraries(self) -> set[str]:
        lacks_it = _installed("vllm", "vllm") and not _installed("flashinfer", "flashinfer-python")
        return {"flashinfer"} if lacks_it else set()

    def launch_for(self, deployment: Deployment, spec: CacheSpec) -> Launch:
        vendor = base.single_vendor(self, deployment.rig)
        stored = list(dict.fromkeys(entry for _, entry in deployment.stored(spec))) or [spec.default]
        base.check_formats(self, deployment, stored, SPELLINGS)
        quantized = [entry.name for entry in stored if entry.quantized]
        if len(quantized) > 1:
            raise Unsupported("vLLM takes one quantized format, and can only leave some layers in the model's dtype")
        name = quantized[0] if quantized else deployment.model_dtype
        _check_checkpoint(deployment, name)
        if old := next((device for device in deployment.rig.kinds if (device.capability or (7, 0)) < (7, 0)), None):
            raise Unsupported(f"vLLM needs sm_70 or newer, not {old}")

        cases = base.cases_of(deployment, spec)
        if name in PACK_FORMATS:
            launch = pack_launch(deployment, spec, name)
            launch.args += base.common_args(deployment, _PARALLEL_FLAGS)
            _add_cautions(deployment, cases, name, launch)
            return launch
        backend, rejected = base.first_backend(candidates(vendor, cases), cases)
        # Never "auto" where a name exists: vLLM's layers would go back to a compressed-tensors checkpoint's FP8.
        launch = Launch(backend, ["--kv-cache-dtype", SPELLINGS[name]], rejected)
        if quantized and len(stored) > 1:
            skipped = [str(index) for index, _ in deployment.cached_layers if not spec.for_layer(index).quantized]
            launch.args += ["--kv-cache-dtype-skip-layers", *skipped]
        if deployment.model.sparse:
            launch.backend, launch.rejected = "auto", {}
            launch.warnings.append("vLLM picks its own backend for sparse attention, and its limits are not checked.")
        elif vendor != "cpu" and cases:  # the CPU platform ignores the flag
            launch.args += ["--attention-backend", backend]
        launch.args += base.common_args(deployment, _PARALLEL_FLAGS)
        _add_cautions(deployment, cases, name, launch)
        return launch


def _check_checkpoint(deployment: Deployment, name: str) -> None:
    directive = deployment.directive
    readable = directive.spec is not None and directive.name == "fp8_e4m3"
    if directive.producer in ("compressed-tensors", "quark") and directive.name and not readable:
        raise Unsupported(
            f"whatever the cache stores, vLLM loads a {directive.producer} checkpoint only if its cache scheme is "
            f"symmetric FP8 with static scales, and this one's is {directive.name}; remove the scheme from config.json"
        )
    loads_scales = directive.producer is not None and (directive.producer != "compressed-tensors" or directive.name)
    if name == "fp8_e5m2" and loads_scales:
        raise Unsupported(f"vLLM refuses fp8_e5m2 for a {directive.producer} checkpoint, whose scales are for fp8_e4m3")
    if name == "float32" and directive.name:
        raise Unsupported("vLLM has no name for float32, and with 'auto' it would follow the checkpoint's directive")


def _add_cautions(deployment: Deployment, cases: list[LayerCase], name: str, launch: Launch) -> None:
    for device in deployment.rig.kinds:
        if (device.capability or (7, 5)) < (7, 5) or (
            device.vendor == "amd" and device.architecture not in _WHEEL_ARCHITECTURES
        ):
            launch.warnings.append(
                f"vLLM's published wheel has no kernels for {device}: build it from source"
                + (" with a CUDA older than 12.8." if device.capability else ".")
            )
        if device.before_ampere and launch.backend.startswith("TRITON"):
            launch.warnings.append(f"{launch.backend} is slow on {device}, where Triton uses no tensor cores.")
        if name in FP8 and (8, 0) <= (device.capability or (0, 0)) < (8, 9):
            launch.notes.append(f"{device} has no FP8 arithmetic, so the kernel converts the cache as it reads it.")
        if name == "fp8_e4m3" and device.architecture == "gfx942":
            launch.notes.append("On gfx942 vLLM stores the e4m3fnuz variant of FP8, and doubles the loaded scales.")
    if deployment.model.image_prefix and "--attention-backend" in launch.args:
        launch.notes.append("The backend is chosen for text. If vLLM refuses it for images, drop --attention-backend.")
    if launch.backend == "FLEX_ATTENTION":
        launch.warnings.append("FLEX_ATTENTION is vLLM's last resort, and is slow.")
    elif launch.backend.startswith("TRITON") and all(case.sm >= 80 for case in cases):
        launch.warnings.append(
            f"{launch.backend} is vLLM's general fallback, and may be slower than its tuned kernels."
        )
    if launch.backend == "TRITON_ATTN" and name == "fp8_e5m2" and cases[0].sm:
        launch.warnings.append(
            "vLLM accepts fp8_e5m2 on TRITON_ATTN, but its source suggests that the first step fails."
        )
    if deployment.rig.devices[0].vendor == "cpu":
        launch.warnings.append("vLLM's published wheel on PyPI is for CUDA: a CPU needs its CPU build.")
