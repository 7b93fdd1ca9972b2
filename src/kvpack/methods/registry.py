"""Cache formats by name."""

from collections.abc import Callable
from typing import Any, TypeVar

from kvpack.methods.base import KVCacheQuantMethodBase

MethodClass = TypeVar("MethodClass", bound=type[KVCacheQuantMethodBase])

KV_CACHE_QUANT_REGISTRY: dict[str, type[KVCacheQuantMethodBase]] = {}

ALIASES = {"fp32": "float32", "fp16": "float16", "half": "float16", "bf16": "bfloat16", "fp8": "fp8_e4m3"}


def register_kv_cache_quant_method(name: str) -> Callable[[MethodClass], MethodClass]:
    def register(method: MethodClass) -> MethodClass:
        if name in KV_CACHE_QUANT_REGISTRY:
            raise ValueError(f"The KV cache quantization method '{name}' is already registered.")
        method.name = name
        KV_CACHE_QUANT_REGISTRY[name] = method
        return method

    return register


def get_kv_cache_quant_method(name: str, **kwargs: Any) -> KVCacheQuantMethodBase:
    spelling = "".join(name.split()).lower()
    canonical = ALIASES.get(spelling, spelling)
    if canonical not in KV_CACHE_QUANT_REGISTRY:
        available = sorted(KV_CACHE_QUANT_REGISTRY)
        raise ValueError(f"Unknown KV cache quantization method: '{name}'. Available: {available}")
    return KV_CACHE_QUANT_REGISTRY[canonical](**kwargs)
