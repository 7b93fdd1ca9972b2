"""SGLang: its names, its default backends and their limits. These were read in its source, and never run."""

from kvpack.methods import CacheSpec
from kvpack.planning.engines import base
from kvpack.planning.engines.base import Deployment, Engine, Launch, LayerCase, Rule, Unsupported
from kvpack.planning.engines.vllm_backends import AITER_ARCHITECTURES, FP8

SPELLINGS = {
    **{name: name for name in (*FP8, "nvfp4", "fp4_mx_block16")},
    "bfloat16": "bf16",
    "float16": "auto",
    "float32": "auto",
}
_PARALLEL_FLAGS = ("--tp-size", "--pp-size", "--dp-size")


def fa3(case: LayerCase) -> str | None:
    return base.basics(case, ("fp8_e4m3",), "flash-attn") or base.first_failure(
        (case.sm // 10 != 9, f"it is chosen only on sm_90, not on {case.device}"),
        (not case.layer.latent and case.layer.key_dim > 256, f"it has no head size {case.layer.key_dim}"),
    )


def fa4(case: LayerCase) -> str | None:
    return base.basics(case, (), "flash-attn") or base.first_failure(
        (case.layer.key_dim > 128 or case.layer.key_dim % 8, f"it has no head size {case.layer.key_dim}")
    )


def trtllm_mha(case: LayerCase) -> str | None:
    majors = (10, 12) if case.format == "nvfp4" else (10,)
    return base.basics(case, ("fp8_e4m3", "nvfp4", "fp4_mx_block16"), "flashinfer") or base.first_failure(
        (case.sm // 10 not in majors, f"it does not run on {case.device}"), base.head_size(case, (64, 128, 256))
    )


def flashinfer(case: LayerCase) -> str | None:
    return base.basics(case, FP8, "flashinfer") or base.first_failure(
        (case.sm < 75, f"it needs sm_75 or newer, not {case.device}"),
        (case.layer.sinks, "it has no attention sinks"),
        (False, "") if case.layer.latent else base.head_size(case, (64, 128, 256)),
    )


def aiter(case: LayerCase) -> str | None:
    heads = case.layer.query_heads // case.deployment.rig.tensor
    return base.basics(case, ("fp8_e4m3",), "aiter") or base.first_failure(
        (case.device.architecture not in AITER_ARCHITECTURES, f"AITER does not run on {case.device}"),
        (case.layer.latent and heads not in (16, 128), f"its MLA needs 16 or 128 heads on a device, not {heads}"),
    )


def triton(case: LayerCase) -> str | None:
    return base.basics(case, (*FP8, "fp4_mx_block16"), "triton", float32=True) or base.first_failure(
        (case.format == "fp8_e4m3" and 0 < case.sm < 89, f"its fp8_e4m3 needs sm_89 or newer, not {case.device}")
    )


def intel_amx(case: LayerCase) -> str | None:
    usable = case.deployment.has_amx and case.deployment.instruction_set == "avx512"
    return base.basics(case, ("fp8_e4m3",)) or (None if usable else "it needs AMX, which this CPU lacks")


def torch_native(case: LayerCase) -> str | None:
    return base.basics(case, ("fp4_mx_block16",), float32=True)


def _candidates(vendor: str, cases: list[LayerCase]) -> list[Rule]:
    majors = {case.sm // 10 for case in cases}
    if vendor != "nvidia":
        return [aiter, triton] if vendor == "amd" else [intel_amx, torch_native]
    if any(case.layer.latent for case in cases):
        return [fa3, flashinfer, triton] if majors == {10} else [fa3, triton]
    if any(case.format == "nvfp4" for case in cases):
        return [trtllm_mha]
    if majors == {10}:
        return [trtllm_mha, fa4, triton]
    return [fa3, triton] if majors == {9} else [fa3, flashinfer, triton]


class Sglang(Engine):
    name, title, version = "sglang", "SGLang", "1.0.1"

    def command(self, model: str, args: list[str]) -> list[str]:
        return ["python", "-m", "sglang.launch_server", "--model-path", model, *args]

    def why_not_directive(self, deployment: Deployment) -> str | None:
        return "SGLang does not load scales for each head" if deployment.directive.per_head_scales else None

    def launch_for(self, deployment: Deployment, spec: CacheSpec) -> Launch:
        vendor = base.single_vendor(self, deployment.rig)
        stored = list(dict.fromkeys(entry for _, entry in deployment.stored(spec))) or [spec.default]
        base.check_formats(self, deployment, stored, SPELLINGS)
        if len(stored) > 1:
            raise Unsupported("SGLang stores every layer in one format")
        name = stored[0].name
        _check_format(deployment, name)

        cases = base.cases_of(deployment, spec)
        backend, rejected = base.first_backend([(rule.__name__, rule) for rule in _candidates(vendor, cases)], cases)
        launch = Launch(backend, ["--kv-cache-dtype", SPELLINGS[name]], rejected)
        if deployment.model.sparse:
            launch.backend, launch.rejected = "auto", {}
            launch.warnings.append("SGLang picks its own backend for sparse attention, and its limits are not checked.")
        elif name == "nvfp4" and any(case.sm // 10 == 12 for case in cases):
            launch.args += ["--prefill-attention-backend", "flashinfer", "--decode-attention-backend", backend]
            launch.notes.append("Prompts run on flashinfer, which reads nvfp4 through an FP8 workspace.")
        elif cases:
            launch.args += ["--attention-backend", backend]
        launch.args += ["--device", "cpu"] if vendor == "cpu" else []
        launch.args += base.common_args(deployment, _PARALLEL_FLAGS)
        _add_cautions(deployment, name, launch)
        return launch


def _check_format(deployment: Deployment, name: str) -> None:
    directive = deployment.directive
    static_fp8 = directive.spec is not None and directive.name == "fp8_e4m3" and directive.declares_scales
    if SPELLINGS[name] == "auto" and static_fp8 and not directive.per_head_scales and directive.producer != "quark":
        raise Unsupported(
            f"SGLang has no name for {name}, and with 'auto' it would follow the checkpoint's fp8_e4m3 directive; "
            f"remove the directive from {directive.file}, or use another engine"
        )
    for device in deployment.rig.kinds:
        if (device.capability or (7, 0)) < (7, 0):
            raise Unsupported(f"SGLang's kernels need sm_70 or newer, not {device}")
        if name == "nvfp4" and (device.capability or (0, 0))[0] not in (10, 12):
            raise Unsupported(f"SGLang has nvfp4 only on sm_100 and sm_120, not on {device}")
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
    if launch.backend == "torch_native":
        launch.warnings.append("torch_native is SGLang's last resort, and is slow.")
