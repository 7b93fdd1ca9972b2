"""Chooses the cache format and the attention backend. Nothing here imports torch or transformers."""

from kvpack.planning.planner import is_kv_cache_dtype_supported, plan
from kvpack.planning.result import Plan

__all__ = ["Plan", "is_kv_cache_dtype_supported", "plan"]
