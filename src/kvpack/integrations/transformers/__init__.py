"""Packed caches and fused attention for transformers models."""

from kvpack.integrations.transformers.cache import PackedCache
from kvpack.integrations.transformers.switch import disable, enable

__all__ = ["PackedCache", "disable", "enable"]
