"""Chooses the cache format and the attention backend. Only `model.meta_device` imports torch and transformers."""

from kvpack.planning.model.geometry import geometry_of
from kvpack.planning.model.gguf import is_gguf
from kvpack.planning.model.layers import ModelGeometry
from kvpack.planning.planner import is_fit, is_kv_cache_dtype_supported, plan
from kvpack.planning.result import LayerPlan, Plan

__all__ = [
    "LayerPlan",
    "ModelGeometry",
    "Plan",
    "geometry_of",
    "is_fit",
    "is_gguf",
    "is_kv_cache_dtype_supported",
    "plan",
]
