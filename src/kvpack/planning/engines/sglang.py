"""SGLang: its names for the formats, and the flags for a plan. Its GPU rules were read in its source, never run."""

import os

from kvpack.methods import CacheSpec, LayerFormat
from kvpack.planning.engines import base
from kvpack.planning.engines.base import Deployment, Engine, Launch, LayerCase, Unsupported
from kvpack.planning.engines.sglang_backends import FP4, candidates, default_backend
from kvpack.planning.engines.sglang_pack import ALWAYS_DROP, SWITCH, pack_launch
from kvpack.planning.engines.vllm_backends import AITER_ARCHITECTURES, FP8
from kvpack.planning.engines.vllm_pack import needs_plugin
from kvpack.planning.hardware.rig import Rig

SPELLINGS = {
    **{name: name for name in (*FP8, *FP4)},
    "bfloat16": "bf16",
    "float16": "auto",
    "float32": "auto",
}
_PARALLEL_FLAGS = ("--tp-size", "--pp-size", "--dp-size")


class Sglang(Engine):
    name, title, version = "sglang", "SGLang", "1.0.1"

    def command(self, model: str, args: list[str]) -> list[str]:
        return ["python", "-m", "sglang.launch_server", "--model-path", model, *args]

    def device_variables(self, rig: Rig) -> dict[str, str]:
        if rig.takes_first_devices:
            return {}
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").replace(",", " ").split()
        names = [visible[number] if number < len(visible) else str(number) for number in rig.ordinals]
        return {"CUDA_VISIBLE_DEVICES": ",".join(names)}

    def why_not_directive(self, deployment: Deployment) -> str | None:
        return "SGLang does not load scales for each head" if deployment.directive.per_head_scales else None

    def launch_for(self, deployment: Deployment, spec: CacheSpec) -> Launch:
        vendor = base.single_vendor(self, deployment.rig)
        stored = list(dict.fromkeys(entry for _, entry in deployment.stored(spec))) or [spec.default]
        # A checkpoint never switches the plugin on.
        plugin = needs_plugin(stored) and spec != deployment.directive.spec
        stored = [LayerFormat.parse(deployment.model_dtype)] if plugin else stored
        base.check_formats(self, deployment, stored, SPELLINGS)
        if len(stored) > 1:
            raise Unsupported("SGLang stores every layer in one format")
        name = stored[0].name
        _check_format(deployment, name)

        launch = pack_launch(deployment, spec) if plugin else _own_launch(deployment, spec, vendor, name)
        if vendor == "cpu":
            launch.args += ["--device", "cpu"]
            launch.environment["SGLANG_USE_CPU_ENGINE"] = "1"
        launch.args += base.common_args(deployment, _PARALLEL_FLAGS, ("--context-length", "--max-running-requests"))
        _add_cautions(deployment, name, launch)
        return launch


def _own_launch(deployment: Deployment, spec: CacheSpec, vendor: str, name: str) -> Launch:
    cases, directive = base.cases_of(deployment, spec), deployment.directive
    launch = Launch("auto", ["--kv-cache-dtype", SPELLINGS[name]])
    if deployment.model.sparse:
        base.first_backend(candidates(vendor, cases), cases)  # what no dense backend reads, no sparse one does
        launch.warnings.append("SGLang picks its own backend for sparse attention, and its limits are not checked.")
    else:
        _choose_backend(vendor, cases, launch)
    static_fp8 = directive.spec is not None and directive.name == "fp8_e4m3" and directive.declares_scales
    if SPELLINGS[name] == "auto" and static_fp8 and not directive.per_head_scales and directive.producer != "quark":
        launch.environment[SWITCH] = ALWAYS_DROP
        launch.notes.append(
            f"SGLang has no name for {name}, so kvpack's plugin drops the directive. Install kvpack beside it."
        )
    return launch


def _choose_backend(vendor: str, cases: list[LayerCase], launch: Launch) -> None:
    """One is pinned only where SGLang's default would fail."""
    if not cases:
        return
    own = default_backend(cases)
    order = dict([own, *candidates(vendor, cases)])
    launch.backend, launch.rejected = base.first_backend(order.items(), cases)
    if any(case.format == "nvfp4" and case.sm // 10 == 12 for case in cases):
        launch.args += ["--prefill-attention-backend", "flashinfer", "--decode-attention-backend", launch.backend]
        launch.notes.append("Prompts run on flashinfer, which reads nvfp4 through an FP8 workspace.")
    elif launch.backend != own[0]:
        launch.args += ["--attention-backend", launch.backend]


def _check_format(deployment: Deployment, name: str) -> None:
    for device in deployment.rig.kinds:
        if (device.capability or (7, 0)) < (7, 0):
            raise Unsupported(f"SGLang's kernels need sm_70 or newer, not {device}")
        if name == "nvfp4" and (device.capability or (0, 0))[0] not in (10, 12):
            raise Unsupported(f"SGLang has nvfp4 only on sm_100 and sm_120, not on {device}")
        if name in FP4 and device.vendor != "nvidia":
            raise Unsupported(f"SGLang has {name} only on NVIDIA cards, not on {device}")
        if name == "fp8_e5m2" and device.vendor != "nvidia":
            outcome = "would store e4m3 instead" if device.vendor == "amd" else "refuses fp8_e5m2"
            raise Unsupported(f"on {device} SGLang {outcome}")


def _add_cautions(deployment: Deployment, name: str, launch: Launch) -> None:
    for device in deployment.rig.kinds:
        if (device.capability or (7, 5)) < (7, 5):
            launch.warnings.append(f"SGLang's published wheels refuse {device}: below sm_75 it needs a patched build.")
        if device.vendor == "amd" and device.architecture not in AITER_ARCHITECTURES:
            launch.warnings.append(f"SGLang's published wheels have no kernels for {device}: build it from source.")
        if device.before_ampere and launch.backend == "triton":
            launch.warnings.append(f"The triton backend is slow on {device}, where Triton uses no tensor cores.")
        if name == "fp8_e4m3" and device.architecture == "gfx942":
            launch.notes.append("On gfx942 SGLang stores the e4m3fnuz variant of FP8, and doubles the loaded scales.")
    if name == "fp4_mx_block16":
        launch.warnings.append(
            "SGLang expands fp4_mx_block16 to bfloat16 before attention: it saves memory, but is slow."
        )
    if name == "nvfp4" and deployment.directive.producer == "modelopt" and deployment.directive.declares_scales:
        launch.notes.append("On sm_100 SGLang multiplies the checkpoint's nvfp4 scales by 6, and vLLM does not.")
    if deployment.model.soft_cap and launch.backend in ("trtllm_mha", "torch_native"):
        other = " --attention-backend triton applies it." if launch.backend == "trtllm_mha" else ""
        launch.warnings.append(
            f"By its source, {launch.backend} leaves out this model's cap on attention scores.{other}"
        )
    if launch.backend == "torch_native":
        launch.warnings.append("torch_native is SGLang's last resort, and is slow.")
