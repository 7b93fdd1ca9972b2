"""Cache formats: their names, sizes and limits. Nothing here imports torch until a page is encoded."""

from typing import TYPE_CHECKING, Any

from kvpack.methods import builtin, by_head, registry
from kvpack.methods.base import KVCacheQuantMethodBase
from kvpack.methods.layer_format import LayerFormat
from kvpack.methods.plan_file import write_plan_file
from kvpack.methods.registry import available_methods, get_kv_cache_quant_method, register_kv_cache_quant_method
from kvpack.methods.spec import CacheSpec, is_auto

if TYPE_CHECKING:
    from kvpack.methods.registry import KV_CACHE_QUANT_REGISTRY

__all__ = [
    "KV_CACHE_QUANT_REGISTRY",
    "CacheSpec",
    "KVCacheQuantMethodBase",
    "LayerFormat",
    "available_methods",
    "builtin",
    "by_head",
    "get_kv_cache_quant_method",
    "is_auto",
    "register_kv_cache_quant_method",
    "write_plan_file",
]

registry.log_registry()

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        # Whoever asks for the whole registry expects the plugins in it.
        if name != "KV_CACHE_QUANT_REGISTRY":
            raise AttributeError(f"module 'kvpack.methods' has no attribute {name!r}")
        registry.load_plugins()
        return registry.KV_CACHE_QUANT_REGISTRY
