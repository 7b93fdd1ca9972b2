"""What a plan says beside its decision, whichever the engine."""

from kvpack.planning.engines import sglang_pack, vllm_pack
from kvpack.planning.engines.llama_cpp import OWN_CACHE
from kvpack.planning.engines.native import STOCK
from kvpack.planning.policy import Decision
from kvpack.planning.quality import ruined_keys
from kvpack.plumbing.text import quoted

_OVERFLOW_IN_FLOAT16 = ("gemma2", "gemma3_text", "glm4", "plamo2")


def explanations(chosen: Decision) -> list[str]:
    deployment, launch = chosen.deployment, chosen.launch
    notes = [chosen.reason, _backend_reason(chosen), *deployment.notes, *filter(None, [launch.needs]), *launch.notes]
    scaled = any(entry.keys.static_scale or entry.values.static_scale for entry in chosen.spec.formats)
    if scaled and not deployment.directive.declares_scales:
        notes.append("The config declares no cache scales, so they are 1.0 unless weights or a calibration give some.")
    if deployment.model.encoder_decoder:
        notes.append("Only the decoder's self-attention is counted; cross-attention stays on the framework's cache.")
    return notes


def _backend_reason(chosen: Decision) -> str:
    engine, backend = chosen.deployment.engine, chosen.launch.backend
    title = f"{engine.title} {engine.version}"
    if not chosen.deployment.cached_layers:
        return f"No layer of this model stores keys and values, so {title} has no cache to quantize."
    if backend == "auto":
        return f"The choice of backend is left to {title}."
    if backend in (STOCK, OWN_CACHE):
        return f"{backend} keeps its own cache and attention."
    if engine.serves and backend not in (vllm_pack.BACKEND, sglang_pack.BACKEND, *chosen.launch.args):
        return f"{title} is left to choose its backend, and by its rules that is {backend}."
    return f"{backend} is the first backend of {title} that runs this format on every device that takes part."


def cautions(chosen: Decision) -> list[str]:
    deployment = chosen.deployment
    model, warnings = deployment.model, [*deployment.rig.warnings, *chosen.launch.warnings]
    if model.recurrent_layers and model.recurrence is None:
        warnings.append("The state of the recurrent layers is not counted, because kvpack cannot tell its size.")
    if model.sparse and not model.index_dim:
        warnings.append("The keys of the sparse-attention indexer are not counted: kvpack cannot tell their size.")
    if model.unread:
        warnings.append(
            f"The sizes may be wrong: kvpack did not read {', '.join(map(quoted, model.unread))} in the config of this "
            f"{quoted(model.model_type or 'unnamed')} model, which could change the cache."
        )
    if risky := ruined_keys(model, chosen.spec):
        warnings.append(
            f"Qwen2's keys have large constant offsets, and {risky} keys can ruin its output without any error. "
            "Check with `kvpack eval`; the pack formats subtract the offsets."
        )
    if model.model_type in _OVERFLOW_IN_FLOAT16 and deployment.model_dtype == "float16" != deployment.saved_dtype:
        warnings.append(f"A {model.model_type} model can overflow in float16. --dtype float32 is safe.")
    if model.max_context and (deployment.context or 0) > model.max_context:
        warnings.append(
            f"The context of {deployment.context:,} tokens is longer than the {model.max_context:,} of the config."
        )
    if deployment.engine.serves and deployment.checkpoint.needs_own_code:
        warnings.append("This model needs --trust-remote-code, which runs the checkpoint's own code: read that first.")
    return warnings
