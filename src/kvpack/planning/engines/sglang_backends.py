"""The limits of SGLang's attention backends, and the one that it takes by default. Read in its source, never run."""

from dataclasses import replace

from kvpack.methods import LayerFormat
from kvpack.planning.engines.backend_rules import AITER_ARCHITECTURES, FP8, Backends, LayerCase, basics, head_size
from kvpack.planning.engines.base import first_failure
from kvpack.planning.hardware.devices import Device

FP4 = ("nvfp4", "fp4_mx_block16")

#: The backends that SGLang refuses for a family, by the beginning of its model type.
_FORBIDDEN = {
    ("gpt_oss", "gemma4"): ("flashinfer", "torch_native"),
    ("llama4", "exaone4", "exaone_moe"): ("flashinfer", "fa4"),
    ("olmo2", "olmo3"): ("flashinfer",),
    ("lfm2",): ("triton",),
}


def fa3(case: LayerCase) -> str | None:
    return basics(case, ("fp8_e4m3",), "flash-attn") or first_failure(
        (not 80 <= case.sm < 100, f"it needs sm_80 to sm_90, not {case.device}"),
        (case.format and case.sm < 90, f"it reads FP8 only on sm_90, not on {case.device}"),
        (not case.layer.latent and case.layer.key_dim > 256, f"it has no head size {case.layer.key_dim}"),
    )


def fa4(case: LayerCase) -> str | None:
    sizes = (case.layer.key_dim, case.layer.value_dim)
    small = all(size <= 128 and size % 8 == 0 for size in sizes)
    return basics(case, (), "flash-attn") or first_failure(
        (not small and sizes not in ((192, 128), (256, 256)), f"it has no head size {case.layer.key_dim}")
    )


def trtllm_mha(case: LayerCase) -> str | None:
    majors = (10, 12) if case.format == "nvfp4" else (10,)
    return basics(case, ("fp8_e4m3", *FP4), "flashinfer") or first_failure(
        (case.sm // 10 not in majors, f"it does not run on {case.device}"),
        head_size(case, (64, 128, 256, 512)),
        (case.layer.key_dim != case.layer.value_dim, "it needs keys and values of one size"),
    )


def trtllm_mla(case: LayerCase) -> str | None:
    return basics(case, ("fp8_e4m3", "fp4_mx_block16"), "flashinfer") or first_failure(
        (case.sm // 10 != 10, f"it does not run on {case.device}")
    )


def flashinfer(case: LayerCase) -> str | None:
    layer = case.layer
    odd_size = layer.key_dim % 64 or layer.value_dim % (64 if layer.value_dim <= 256 else 256)
    return basics(case, (*FP8, "fp4_mx_block16") if layer.latent else FP8, "flashinfer") or first_failure(
        (case.sm < 75, f"it needs sm_75 or newer, not {case.device}"),
        (layer.sinks, "it has no attention sinks"),
        (odd_size and not layer.latent, f"it needs a head size that is a multiple of 64, not {layer.key_dim}"),
    )


def aiter(case: LayerCase) -> str | None:
    heads = case.layer.query_heads // case.deployment.rig.tensor
    return basics(case, ("fp8_e4m3",), "aiter") or first_failure(
        (case.device.architecture not in AITER_ARCHITECTURES, f"AITER does not run on {case.device}"),
        (case.layer.latent and heads not in (16, 128), f"its MLA needs 16 or 128 heads on a device, not {heads}"),
    )


def triton(case: LayerCase) -> str | None:
    formats = FP8 if case.layer.latent else (*FP8, "fp4_mx_block16")
    return basics(case, formats, "triton", float32=True) or first_failure(
        (case.device.vendor == "cpu", "it needs a GPU"),
        (case.format == "fp8_e4m3" and 0 < case.sm < 89, f"its fp8_e4m3 needs sm_89 or newer, not {case.device}"),
    )


def intel_amx(case: LayerCase) -> str | None:
    return basics(case, ("fp8_e4m3",)) or (None if case.deployment.has_amx else "it needs AMX, which this CPU lacks")


def torch_native(case: LayerCase) -> str | None:
    return basics(case, (), float32=True)


RULES = {
    rule.__name__: rule
    for rule in (fa3, fa4, trtllm_mha, trtllm_mla, flashinfer, aiter, triton, intel_amx, torch_native)
}


def why_not(name: str, case: LayerCase) -> str | None:
    family = case.deployment.model.model_type
    forbidden = any(family.startswith(families) and name in names for families, names in _FORBIDDEN.items())
    return f"SGLang forbids it for {family} models" if forbidden else RULES[name](case)


def candidates(cases: list[LayerCase]) -> list[str]:
    majors, formats = {case.sm // 10 for case in cases}, {case.format for case in cases}
    if cases[0].device.vendor != "nvidia":
        return ["aiter", "triton"] if cases[0].device.vendor == "amd" else ["intel_amx", "torch_native"]
    if any(case.layer.latent for case in cases):
        if majors == {10}:
            return ["trtllm_mla", "flashinfer", "triton"]
        return ["flashinfer"] if "fp4_mx_block16" in formats else ["fa3", "triton"]
    if "nvfp4" in formats:
        return ["trtllm_mha"]
    if majors == {10}:
        return ["trtllm_mha", "fa4", "triton", "flashinfer"]
    return ["fa3", "triton", "flashinfer"] if majors == {9} else ["flashinfer", "fa3", "triton"]


def default(case: LayerCase) -> str:
    """SGLang takes one for all layers. It hardly looks at the format."""
    backend = _family_default(case) or _general_default(case)
    return "triton" if (backend, case.format) == ("fa3", "fp8_e5m2") else backend


def _family_default(case: LayerCase) -> str | None:
    family, major = case.deployment.model.model_type, case.sm // 10
    if family.startswith("gemma4"):
        return "trtllm_mha" if major == 10 else "triton"
    if case.device.vendor == "cpu":
        return None
    if family.startswith(("gpt_oss", "llama4")):
        return "aiter" if case.device.vendor == "amd" else {9: "fa3", 10: "trtllm_mha"}.get(major, "triton")
    if family.startswith(("olmo2", "olmo3", "exaone4", "exaone_moe")):
        return {8: "fa3", 9: "fa3", 10: "trtllm_mha"}.get(major, "triton")
    if major == 10 and family.startswith("lfm2"):
        return "flashinfer"
    return "trtllm_mla" if major == 10 and family.startswith(("deepseek_v3", "kimi_k2")) else None


def _general_default(case: LayerCase) -> str:
    layers, plain = {layer for _, layer in case.deployment.cached_layers}, LayerFormat.parse("bfloat16")

    def takes_the_layers(name: str) -> bool:
        return not any(RULES[name](replace(case, layer=layer, stored=plain)) for layer in layers)

    if case.device.vendor == "cpu":
        return "intel_amx" if case.deployment.has_amx else "torch_native"
    if case.device.vendor == "amd":
        return "triton" if case.layer.latent and not takes_the_layers("aiter") else "aiter"
    if case.sm // 10 == 9:
        return "fa3"
    if case.layer.latent:
        return "flashinfer" if case.sm // 10 == 10 else "triton"
    # It takes FlashInfer wherever that is installed, on cards that are too old for it and in float32 too.
    wanted = ("trtllm_mha", "fa4") if case.sm // 10 == 10 else ("flashinfer",)
    case = replace(case, deployment=replace(case.deployment, model_dtype="bfloat16"))
    case = case if case.sm >= 75 else replace(case, device=Device("sm_75", "sm_75"))
    return next(filter(takes_the_layers, wanted), "triton")


BACKENDS = Backends(why_not, candidates, default)
