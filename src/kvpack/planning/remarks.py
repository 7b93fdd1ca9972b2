"""What a plan says beside its decision, whichever the engine."""

from kvpack.methods import CacheSpec
from kvpack.methods.pages import PAGE_TOKENS
from kvpack.planning.engines.base import Deployment, Engine
from kvpack.planning.policy import Decision
from kvpack.planning.quality import ruined_keys
from kvpack.plumbing.text import quoted

_OVERFLOW_IN_FLOAT16 = ("gemma2", "gemma3_text", "glm4", "plamo2")


def backend_reason(engine: Engine, deployment: Deployment, decision: Decision) -> str:
    title, backend = f"{engine.title} {engine.version}", decision.launch.backend
    if not deployment.cached_layers:
        return f"No layer of this model stores keys and values, so {title} has no cache to quantize."
    if backend == "transformers":
        return f"No layer fits the formats of {title}, so transformers keeps its own cache and attention."
    if backend == engine.name:
        return f"{title} keeps its own cache and attention."
    if backend == "auto":
        return f"The choice of backend is left to {title}."
    if engine.serves and backend != "CUSTOM" and not decision.launch.pinned:
        return f"{title} is left to choose its backend, and by its rules that is {backend}."
    return f"{backend} is the first backend of {title} that runs this format on every device that takes part."


def scale_notes(deployment: Deployment, spec: CacheSpec) -> list[str]:
    scaled = any(entry.keys.static_scale or entry.values.static_scale for entry in spec.formats)
    if scaled and not deployment.directive.declares_scales:
        return ["The config declares no cache scales, so they are 1.0 unless the weights or a calibration give some."]
    return []


def size_notes(engine: Engine, deployment: Deployment, spec: CacheSpec) -> list[str]:
    """What the sizes count beyond keys and values, and where the engine may take more."""
    model, notes = deployment.model, []
    if model.encoder_decoder:
        notes.append("Only the decoder's self-attention is counted; cross-attention stays on the framework's cache.")
    if model.recurrence is not None:
        size = len(model.recurrent_layers) * engine.state_bytes(deployment)
        notes.append(f"Each sequence has {size / 2**20:,.1f} MiB of recurrent state, which is counted.")
    if model.index_dim:
        size = len(model.indexed_layers) * engine.index_bytes(deployment)
        notes.append(f"The sparse-attention indexer adds {size:,} bytes a token in any format, which are counted.")
    if padded := next((kind for kind in deployment.stored(spec) if engine.pads_latent_rows(deployment, *kind)), None):
        row, plain = engine.page_bytes(deployment, *padded) // PAGE_TOKENS, padded[0].key_dim + padded[0].value_dim
        notes.append(
            f"A latent row is counted as the {row} bytes of FlashMLA's layout. The TensorRT-LLM kernels, which are "
            f"preferred on sm_10x, take {plain}."
        )
    if engine.name == "sglang" and (model.recurrence or any(layer.window for layer in model.layers)):
        notes.append(
            "SGLang splits its memory between its pools in fixed shares, and the sizes follow its defaults. "
            "--swa-full-tokens-ratio and --mamba-full-memory-ratio change them."
        )
    return notes


def model_warnings(engine: Engine, deployment: Deployment, spec: CacheSpec) -> list[str]:
    model, warnings = deployment.model, []
    if model.recurrent_layers and model.recurrence is None:
        warnings.append("The state of the recurrent layers is not counted, because kvpack cannot tell its size.")
    if model.sparse and not model.index_dim:
        warnings.append("The keys of the sparse-attention indexer are not counted: kvpack cannot tell their size.")
    if model.unread:
        warnings.append(
            f"The sizes may be wrong: kvpack did not read {', '.join(map(quoted, model.unread))} in the config of this "
            f"{quoted(model.model_type or 'unnamed')} model, which could change the cache."
        )
    if risky := ruined_keys(model, spec):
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
    if engine.serves and deployment.checkpoint.needs_own_code:
        warnings.append("This model needs --trust-remote-code, which runs the checkpoint's own code: read that first.")
    return warnings
