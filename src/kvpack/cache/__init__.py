"""The memory and the bookkeeping of one layer's cache. `layer.LayerCache` is the way in."""
