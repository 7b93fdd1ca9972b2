"""SGLang: its names, its default backends and their limits. These were read in its source, and never run."""

from kvpack.methods import CacheSpec
from kvpack.planning.engines import base
from kvpack.planning.engines.base import Case, Engine, Route, Rule, Situation, Unsupported
from kvpack.planning.engines.vllm_backends import AITER_ARCHITECTURES, FP8

SPELLINGS = {
    **{name: name for name in (*FP8, "nvfp4", "fp4_mx_block16")},
    "bfloat16": "bf16",
    "float16": "auto",
    "float32": "auto",
}
_PARALLEL_FLAGS = ("--tp-size", "--pp-size", "--dp-size")


def fa3(case: Case) -> str | None:
    return base.basics(case, ("fp8_e4m3",), "flash-attn") or base.first_failure(
        (case.sm // 10 != 9, f"it is chosen only on sm_90, not on {case.device}"),
        (not case.layer.latent and case.layer.key_dim > 256, f"it has no head size {case.layer.key_dim}"),
    )


def fa4(case: Case) -> str | None:
    return base.basics(case, (), "flash-attn") or base.first_failure(
        (case.layer.key_dim > 128 or case.layer.key_dim % 8, f"it has no head size {case.layer.key_dim}")
    )


def trtllm_mha(case: Case) -> str | None:
    majors = (10, 12) if case.format == "nvfp4" else (10,)
    return base.basics(case, ("fp8_e4m3", "nvfp4", "fp4_mx_block16"), "flashinfer") or base.first_failure(
        (case.sm // 10 not in majors, f"it does not run on {case.device}"), base.head_size(case, (64, 128, 256))
    )


def flashinfer(case: Case) -> str | None:
    return base.basics(case, FP8, "flashinfer") or base.first_failure(
        (case.sm < 75, f"it needs sm_75 or newer, not {case.device}"),
        (case.layer.sinks, "it has no attention sinks"),
        (False, "") if case.layer.latent else base.head_size(case, (64, 128, 256)),
    )


def aiter(case: Case) -> str | None:
    heads = case.layer.query_heads // case.situation.rig.tensor
    return base.basics(case, ("fp8_e4m3",), "aiter") or base.first_failure(
        (case.device.architecture not in AITER_ARCHITECTURES, f"AITER does not run on {case.device}"),
        (case.layer.latent and heads not in (16, 128), f"its MLA needs 16 or 128 heads on a device, not {heads}"),
    )


def triton(case: Case) -> str | None:
    return base.basics(case, (*FP8, "fp4_mx_block16"), "triton", float32=True) or base.first_failure(
        (case.format == "fp8_e4m3" and 0 < case.sm < 89, f"its fp8_e4m3 needs sm_89 or newer, not {case.device}")
    )


def intel_amx(case: Case) -> str | None:
    usable = case.situation.has_amx and case.situation.instruction_set == "avx512"
    return base.basics(case, ("fp8_e4m3",)) or (None if usable else "it needs AMX, which this CPU lacks")


def torch_native(case: Case) -> str | None:
    return base.basics(case, ("fp4_mx_block16",), float32=True)


def _candidates(vendor: str, cases: list[Case]) -> list[Rule]:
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

    def why_not_directive(self, situation: Situation) -> str | None:
        return "SGLang does not load scales for each head" if situation.directive.per_head_scales else None

    def route(self, situation: Situation, spec: CacheSpec) -> Route:
        vendor = base.single_vendor(self, situation.rig)
        stored = list(dict.fromkeys(entry for _, entry in situation.stored(spec))) or [spec.default]
        base.check_formats(self, situation, stored, SPELLINGS)
        if len(stored) > 1:
            raise Unsupported("SGLang stores every layer in one format")
        name = stored[0].name
        _check_format(situation, name)

        cases = base.cases_of(situation, spec)
        backend, rejected = base.first_backend([(rule.__name__, rule) for rule in _candidates(vendor, cases)], cases)
        route = Route(backend, ["--kv-cache-dtype", SPELLINGS[name]], rejected)
        if situation.model.sparse:
            route.backend, route.rejected = "auto", {}
            route.warnings.append("SGLang picks its own backend for sparse attention, and its limits are not checked.")
        elif name == "nvfp4" and any(case.sm // 10 == 12 for case in cases):
            route.args += ["--prefill-attention-backend", "flashinfer", "--decode-attention-backend", backend]
            route.notes.append("Prompts run on flashinfer, which reads nvfp4 through an FP8 workspace.")
        elif cases:
            route.args += ["--attention-backend", backend]
        route.args += ["--device", "cpu"] if vendor == "cpu" else []
        route.args += base.common_args(situation, _PARALLEL_FLAGS)
        _add_cautions(situation, name, route)
        return route


def _check_format(situation: Situation, name: str) -> None:
    directive = situation.directive
    static_fp8 = directive.spec is not None and directive.name == "fp8_e4m3" and directive.declares_scales
    if SPELLINGS[name] == "auto" and static_fp8 and not directive.per_head_scales and directive.producer != "quark":
        raise Unsupported(
            f"SGLang has no name for {name}, and with 'auto' it would follow the checkpoint's fp8_e4m3 directive; "
            f"remove the directive from {directive.file}, or use another engine"
        )
    for device in situation.rig.kinds:
        if (device.capability or (7, 0)) < (7, 0):
            raise Unsupported(f"SGLang's kernels need sm_70 or newer, not {device}")
        if name == "nvfp4" and (device.capability or (0, 0))[0] not in (10, 12):
            raise Unsupported(f"SGLang has nvfp4 only on sm_100 and sm_120, not on {device}")
        if name == "fp8_e5m2" and device.vendor != "nvidia":
            outcome = "would store e4m3 instead" if device.vendor == "amd" else "refuses fp8_e5m2"
            raise Unsupported(f"on {device} SGLang {outcome}")


def _add_cautions(situation: Situation, name: str, route: Route) -> None:
    for device in situation.rig.kinds:
        if (device.capability or (7, 5)) < (7, 5):
            route.warnings.append(f"SGLang's published wheels refuse {device}: below sm_75 it needs a patched build.")
        if device.vendor == "amd" and device.architecture not in AITER_ARCHITECTURES:
            route.warnings.append(f"SGLang's published wheels have no kernels for {device}: build it from source.")
        if device.before_ampere and route.backend == "triton":
            route.warnings.append(f"The triton backend is slow on {device}, where Triton uses no tensor cores.")
        if name == "fp8_e4m3" and device.architecture == "gfx942":
            route.notes.append("On gfx942 SGLang stores the e4m3fnuz variant of FP8, and doubles the loaded scales.")
    if name == "fp4_mx_block16":
        route.warnings.append(
            "SGLang expands fp4_mx_block16 to bfloat16 before attention: it saves memory, but is slow."
        )
    if name == "nvfp4" and situation.directive.producer == "modelopt" and situation.directive.declares_scales:
        route.notes.append("On sm_100 SGLang multiplies the checkpoint's nvfp4 scales by 6, and vLLM does not.")
    if route.backend == "torch_native":
        route.warnings.append("torch_native is SGLang's last resort, and is slow.")
