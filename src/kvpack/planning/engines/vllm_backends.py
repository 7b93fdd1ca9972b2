"""The limits of vLLM's attention backends, those that only show when a layer is built included."""

from kvpack.planning.engines.backend_rules import AITER_ARCHITECTURES, FP8, Backends, LayerCase, Rule, basics, head_size
from kvpack.planning.engines.base import first_failure


def _text_only(case: LayerCase, lacks_it: object = True) -> tuple[object, str]:
    model = case.deployment.model
    needs_it = model.image_prefix and (case.layer.window or not model.model_type.startswith("gemma4"))
    return lacks_it and needs_it, "it cannot let an image's tokens attend in both directions"


def _triton_fp8(case: LayerCase) -> tuple[object, str]:
    return case.format in FP8 and 0 < case.sm < 89, f"its FP8 needs sm_89 or newer, not {case.device}"


def flash_attn(case: LayerCase) -> str | None:
    size, modern = case.layer.key_dim, case.sm // 10 in (9, 10)  # FlashAttention 3 and 4
    largest = 512 if modern else 256
    return basics(case, ("fp8_e4m3",), "flash-attn") or first_failure(
        (case.sm < 80, f"it needs sm_80 or newer, not {case.device}"),
        (case.format and not modern, f"it reads FP8 only on sm_90 and sm_10x, not on {case.device}"),
        (size % 8 or size > largest, f"it needs a head size that is a multiple of 8 up to {largest}, not {size}"),
        (case.format and case.sm // 10 == 10 and size > 128 and size != 256, f"it has no FP8 for head size {size}"),
        (case.layer.sinks and not modern, f"it has no attention sinks on {case.device}"),
        _text_only(case, not modern),
    )


def flashinfer(case: LayerCase) -> str | None:
    prebuilt, fp4 = case.sm // 10 == 10, case.format == "nvfp4"
    return basics(case, (*FP8, "nvfp4"), "flashinfer") or first_failure(
        (not 80 <= case.sm <= 121, f"it needs sm_80 to sm_121, not {case.device}"),
        head_size(case, (128, 256, 512) if fp4 and not prebuilt else (64, 128, 256, 512)),
        (case.layer.sinks and case.sm // 10 not in (9, 10, 12), f"it has no attention sinks on {case.device}"),
        (case.layer.sinks and fp4 and not prebuilt, "it has attention sinks with nvfp4 only on sm_10x"),
    )


def triton_attn(case: LayerCase) -> str | None:
    return basics(case, (*FP8, "int8"), "triton", float32=True) or first_failure(
        _triton_fp8(case),
        (case.layer.key_dim < 32, f"it needs a head size of at least 32, not {case.layer.key_dim}"),
    )


def flex_attention(case: LayerCase) -> str | None:
    return basics(case, (), "triton", float32=True) or first_failure((case.layer.sinks, "it has no attention sinks"))


def _tuned_mla(major: int, formats: tuple[str, ...], library: str = "", quantized_only: bool = False) -> Rule:
    def rule(case: LayerCase) -> str | None:
        width = case.layer.key_dim + case.layer.value_dim
        return basics(case, formats, library) or first_failure(
            (case.sm // 10 != major, f"it runs only on sm_{major}x, not on {case.device}"),
            (quantized_only and case.format is None, "it reads only FP8"),
            (width != 576, f"it is built for a latent and rotary width of 576, not {width}"),
            (case.layer.window or case.layer.sinks, "it has neither windows nor attention sinks"),
        )

    return rule


def triton_mla(case: LayerCase) -> str | None:
    return basics(case, ("fp8_e4m3",), "triton") or first_failure(_triton_fp8(case))


def rocm_attn(case: LayerCase) -> str | None:
    return basics(case, FP8, float32=True) or first_failure(
        head_size(case, (32, 64, 80, 96, 128, 160, 192, 224, 256)),
        (case.layer.sinks, "it has no attention sinks"),
        _text_only(case),
    )


def aiter_unified(case: LayerCase) -> str | None:
    return basics(case, FP8, "aiter") or first_failure(
        (case.device.architecture not in AITER_ARCHITECTURES, f"AITER does not run on {case.device}"),
        _text_only(case),
        (case.layer.key_dim < 32, f"it needs a head size of at least 32, not {case.layer.key_dim}"),
    )


def cpu_attn(case: LayerCase) -> str | None:
    return basics(case, FP8, float32=True) or first_failure(
        head_size(case, (32, 64, 80, 96, 112, 128, 160, 192, 224, 256, 512)),
        (case.format and case.deployment.instruction_set != "avx512", "its FP8 needs AVX-512, which this CPU lacks"),
        (case.format and case.layer.key_dim % 32, f"its FP8 needs a multiple of 32, not {case.layer.key_dim}"),
    )


RULES: dict[str, Rule] = {
    "FLASH_ATTN": flash_attn,
    "FLASHINFER": flashinfer,
    "TRITON_ATTN": triton_attn,
    "FLEX_ATTENTION": flex_attention,
    "FLASH_ATTN_MLA": _tuned_mla(9, (), "flash-attn"),
    "FLASHMLA": _tuned_mla(9, ("fp8_e4m3",)),
    "FLASHINFER_MLA": _tuned_mla(10, ("fp8_e4m3",), "flashinfer"),
    "TOKENSPEED_MLA": _tuned_mla(10, ("fp8_e4m3",), "tokenspeed-mla", quantized_only=True),
    "CUTLASS_MLA": _tuned_mla(10, ("fp8_e4m3",)),
    "TRITON_MLA": triton_mla,
    "ROCM_ATTN": rocm_attn,
    "ROCM_AITER_UNIFIED_ATTN": aiter_unified,
    "CPU_ATTN": cpu_attn,
    "CPU_MLA": lambda case: basics(case, (), float32=True),
}


def why_not(name: str, case: LayerCase) -> str | None:
    # The checkpoint's scheme asks for its scales, whatever the cache stores.
    if case.deployment.directive.per_head_scales and not (name == "FLASH_ATTN" and case.sm // 10 in (9, 10)):
        return "only FLASH_ATTN on sm_90 and sm_10x takes the checkpoint's scales for each head"
    return RULES[name](case)


def candidates(cases: list[LayerCase]) -> list[str]:
    vendor, majors = cases[0].device.vendor, {case.sm // 10 for case in cases}
    latent = any(case.layer.latent for case in cases)
    if vendor == "cpu":
        return ["CPU_MLA" if latent else "CPU_ATTN"]
    if latent:
        tuned = ["FLASHINFER_MLA", "TOKENSPEED_MLA", "CUTLASS_MLA"] if 10 in majors else ["FLASH_ATTN_MLA", "FLASHMLA"]
        return ["TRITON_MLA"] if vendor == "amd" or majors == {12} else [*tuned, "TRITON_MLA"]
    if vendor == "amd":
        names = ["ROCM_ATTN", "ROCM_AITER_UNIFIED_ATTN", "TRITON_ATTN"]
        radeon = all(case.device.gfx in ("gfx1100", "gfx1201") and case.format != "fp8_e5m2" for case in cases)
        return names[::-1] if radeon else names
    fastest = ["FLASHINFER", "FLASH_ATTN"] if majors == {10} else ["FLASH_ATTN", "FLASHINFER"]
    return [*fastest, "TRITON_ATTN", "FLEX_ATTENTION"]


def default(case: LayerCase) -> str:
    """Gemma 4's heads have two sizes, and without FlashAttention 4 vLLM sets one backend for it, fit or not."""
    is_gemma4 = case.deployment.model.model_type.startswith("gemma4")
    if is_gemma4 and case.device.vendor != "cpu" and case.sm // 10 not in (9, 10):
        return "FLASHINFER" if case.format == "nvfp4" else "TRITON_ATTN"
    return min(candidates([case]), key=lambda name: bool(why_not(name, case)))


BACKENDS = Backends(why_not, candidates, default)
