"""How faithful each format is, and what a mix costs. docs/quality.md has the measurements and their command."""

from dataclasses import dataclass

from kvpack.methods import CacheSpec, KVCacheQuantMethodBase
from kvpack.methods.builtin import PACK_METHODS
from kvpack.planning.engines.base import Deployment
from kvpack.planning.model.layers import ModelGeometry
from kvpack.planning.model.meta_device import weight_bits

MEASURED_ON = "SmolLM2-135M"
#: The mean KL divergence from the exact model's next token, in nats.
MEAN_KL = {
    "pack8": 0.0000041,
    "q8_0": 0.000082,
    "int8": 0.00029,
    "pack4": 0.00063,
    "pack3": 0.0027,
    "fp8_e4m3": 0.0067,
    "q4_0": 0.023,
    "pack2": 0.013,
    "fp8_e5m2": 0.030,
    "nvfp4": 0.053,
    "fp4_mx_block16": 0.14,
    "mxfp4": 0.16,
}
# Not measured. Each bit divides the error by about the same factor, so these lie between their neighbours.
MEAN_KL |= {f"pack{4 + n}": MEAN_KL["pack4"] * (MEAN_KL["pack8"] / MEAN_KL["pack4"]) ** (n / 4) for n in (1, 2)}
#: Each class, and the KL that it stays below.
CLASSES = {"near exact": 1e-4, "high": 1e-3, "good": 1e-2, "fair": 1e-1, "poor": float("inf")}
#: Stands for a float type that rounds the model's own. It was not measured, and only ranks it ahead of the others.
_OTHER_FLOAT = 1e-9


def mean_kl(spec: CacheSpec, model_dtype: str) -> float | None:
    """That of the worst format in it. None if one was not measured."""
    figures = [_kl_of(method, model_dtype) for entry in spec.formats for method in (entry.keys, entry.values)]
    return None if None in figures else max(figure or 0.0 for figure in figures)


def _kl_of(method: KVCacheQuantMethodBase, model_dtype: str) -> float | None:
    if method.name in (model_dtype, "float32"):
        return 0.0
    if method.needs_measuring:  # mix4 gains least on prose, where it is at least a fifth closer than pack4
        return 0.8 * MEAN_KL[f"pack{max(bits for bits in PACK_METHODS if bits <= method.bits)}"]
    return _OTHER_FLOAT if method.name in ("float16", "bfloat16") else MEAN_KL.get(method.name)


def quality_class(kl: float | None) -> str | None:
    if kl is None:
        return None
    return "exact" if kl == 0 else next(name for name, bound in CLASSES.items() if kl < bound)


def ruined_keys(model: ModelGeometry, spec: CacheSpec) -> str | None:
    """A format in this cache that rounds keys as they come, where they are known to sit on large constant offsets."""
    uncentred = (one.keys.name for one in spec.formats if one.keys.family in ("fp8", "fp4") or one.keys.name == "q4_0")
    return next(uncentred, None) if model.model_type.startswith("qwen2") else None


@dataclass(frozen=True)
class MeasuringCost:
    processor_seconds: int
    #: Beside the weights.
    memory_bytes: int


def measuring_cost(deployment: Deployment) -> MeasuringCost | None:
    """From SmolLM2-135M and 1.7B: the time grows with the weights, and the memory with the channels that attend.

    None where the size of the weights is unknown, or where transformers may not load them as they are quantized.
    """
    weights, checkpoint = deployment.weights, deployment.checkpoint
    if weights is None or checkpoint.needs_own_code or checkpoint.mistral_layout or weight_bits(checkpoint):
        return None
    if checkpoint.gguf:  # by forward passes alone, and taken to have four bits a weight
        return MeasuringCost(int(270 * 2 * weights.size / 135e6), 0)
    channels = sum((layer.query_heads + 2 * layer.kv_heads) * layer.key_dim for layer in deployment.model.layers)
    return MeasuringCost(int(25 + 175 * weights.size / 3.4e9), 2**28 + 2**14 * channels)
