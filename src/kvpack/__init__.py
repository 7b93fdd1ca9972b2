"""Quantized KV caches for LLM inference.

Names are imported on first use, so that planning and the registry work without loading torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvpack.backends.call import AttentionOptions
    from kvpack.cache.config import LayerCalibration
    from kvpack.cache.layer import LayerCache
    from kvpack.integrations.transformers import PackedCache, disable, enable
    from kvpack.methods import (
        KV_CACHE_QUANT_REGISTRY,
        KVCacheQuantMethodBase,
        get_kv_cache_quant_method,
        register_kv_cache_quant_method,
    )
    from kvpack.planning import Plan, is_kv_cache_dtype_supported, plan
    from kvpack.weights import keep_16bit_weights

__version__ = "0.1.0"

__all__ = [
    "KV_CACHE_QUANT_REGISTRY",
    "AttentionOptions",
    "KVCacheQuantMethodBase",
    "LayerCache",
    "LayerCalibration",
    "PackedCache",
    "Plan",
    "disable",
    "enable",
    "get_kv_cache_quant_method",
    "is_kv_cache_dtype_supported",
    "keep_16bit_weights",
    "plan",
    "register_kv_cache_quant_method",
]

_MODULE_OF = {
    "KV_CACHE_QUANT_REGISTRY": "kvpack.methods",
    "KVCacheQuantMethodBase": "kvpack.methods",
    "get_kv_cache_quant_method": "kvpack.methods",
    "register_kv_cache_quant_method": "kvpack.methods",
    "Plan": "kvpack.planning",
    "plan": "kvpack.planning",
    "is_kv_cache_dtype_supported": "kvpack.planning",
    "AttentionOptions": "kvpack.backends.call",
    "LayerCalibration": "kvpack.cache.config",
    "LayerCache": "kvpack.cache.layer",
    "PackedCache": "kvpack.integrations.transformers",
    "enable": "kvpack.integrations.transformers",
    "disable": "kvpack.integrations.transformers",
    "keep_16bit_weights": "kvpack.weights",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'kvpack' has no attribute {name!r}")
    return getattr(import_module(_MODULE_OF[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
