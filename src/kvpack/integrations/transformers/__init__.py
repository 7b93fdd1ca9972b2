"""Packed caches and fused attention for transformers models.

A model calls three things in turn, and hands none of them what the others know:

1. `cache.get_mask_sizes`, and then the registered mask function, which gets the padding but not the cache. The key
   count between them is an `int` that also names the cache's `Batch`. That is how a `Pass` learns its padding.
2. For each layer `cache.update`, which gets the new keys and values but not the queries, and must return all of them.
   It stores nothing yet, and returns tensors of the right shape whose values are only computed if somebody looks. The
   mask is lazy likewise. So a model that kvpack has never met is slow at worst.
3. The registered attention function, which gets the queries but not the cache. If the keys, the values and the mask
   arrive untouched, the pass runs the fused step. Otherwise the function that ours stands in for is called.

`enable` runs all of this once, so a release of transformers that changes it is found out there.
"""

from kvpack.plumbing.extras import require_transformers

require_transformers()

from kvpack.integrations.transformers.cache import PackedCache  # noqa: E402
from kvpack.integrations.transformers.switch import disable, enable  # noqa: E402

__all__ = ["PackedCache", "disable", "enable"]
