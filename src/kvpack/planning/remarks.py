"""What a plan says beside its decision, whichever the engine."""

from kvpack.methods import CacheSpec
from kvpack.planning.engines.base import Deployment, Engine
from kvpack.planning.policy import Decision

#: Formats that round keys as they come. They lose the detail of keys that sit on a large constant offset.
_UNCENTRED = ("fp8_e4m3", "fp8_e5m2", "nvfp4", "fp4_mx_block16", "mxfp4")
_OVERFLOW_IN_FLOAT16 = ("gemma2", "gemma3_text", "glm4", "plamo2")


def backend_reason(engine: Engine, deployment: Deployment, decision: Decision) -> str:
    title, backend = f"{engine.title} {engine.version}", decision.launch.backend
    if not deployment.cached_layers:
        return f"No layer of this model stores keys and values, so {title} has no cache to quantize."
    if backend == "transformers":
        return f"No layer fits the formats of {title}, so transformers keeps its own cache and attention."
    if backend == "auto":
        return f"The choice of backend is left to {title}."
    return f"{backend} is the first backend of {title} that runs this format on every device that takes part."


def scale_notes(deployment: Deployment, spec: CacheSpec) -> list[str]:
    scaled = any(entry.keys.static_scale or entry.values.static_scale for entry in spec.formats)
    if scaled and not deployment.directive.declares_scales:
        return ["The config declares no cache scales, so they are 1.0 unless the weights or a calibration give some."]
    return []


def quality_warnings(engine: Engine, deployment: Deployment, spec: CacheSpec) -> list[str]:
    warnings, model_type = [], deployment.model.model_type
    risky = next((entry.keys.name for entry in spec.formats if entry.keys.name in _UNCENTRED), None)
    if risky and model_type.startswith("qwen2"):
        warnings.append(
            f"Qwen2's keys have large constant offsets, and {risky} keys can ruin its output without any error. "
            "Check with `kvpack eval`; the pack formats subtract the offsets."
        )
    if model_type in _OVERFLOW_IN_FLOAT16 and deployment.model_dtype == "float16" != deployment.saved_dtype:
        refusal = ", and vLLM refuses to try" if engine.name == "vllm" else ""
        warnings.append(f"A {model_type} model can overflow in float16{refusal}. --dtype float32 is safe.")
    return warnings
