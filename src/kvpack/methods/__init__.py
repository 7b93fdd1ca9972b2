"""Cache formats: their names, sizes and limits. Nothing here imports torch until a page is encoded."""

from kvpack.methods import builtin
from kvpack.methods.base import KVCacheQuantMethodBase
from kvpack.methods.layer_format import LayerFormat
from kvpack.methods.registry import (
    KV_CACHE_QUANT_REGISTRY,
    get_kv_cache_quant_method,
    register_kv_cache_quant_method,
)

__all__ = [
    "KV_CACHE_QUANT_REGISTRY",
    "KVCacheQuantMethodBase",
    "LayerFormat",
    "builtin",
    "get_kv_cache_quant_method",
    "register_kv_cache_quant_method",
]
