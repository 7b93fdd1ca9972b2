"""Packed caches and fused attention for transformers models."""

from kvpack.plumbing.extras import require_transformers

require_transformers()

from kvpack.integrations.transformers.cache import PackedCache  # noqa: E402
from kvpack.integrations.transformers.enabling.switch import disable, enable  # noqa: E402

__all__ = ["PackedCache", "disable", "enable"]
