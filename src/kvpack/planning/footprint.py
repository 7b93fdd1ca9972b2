"""How a format's cache spreads over the devices of one replica, and how much of it fits into what is free."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from kvpack.methods import CacheSpec, LayerFormat
from kvpack.methods.pages import PAGE_TOKENS
from kvpack.planning.capacity import Share, page_bytes
from kvpack.planning.engines.base import Deployment, Engine
from kvpack.planning.model.layers import LayerGeometry, value_bytes

_UNLIMITED = 2**40


def bytes_per_token(deployment: Deployment, spec: CacheSpec) -> int | float:
    """Of the whole model, each KV head once. It is not whole where a page's mean does not divide by its 64 tokens."""
    page = sum(count * page_bytes(*kind) for kind, count in deployment.count_stored(spec).items())
    return page / PAGE_TOKENS if page % PAGE_TOKENS else page // PAGE_TOKENS


class Footprint:
    def __init__(self, engine: Engine, deployment: Deployment, spec: CacheSpec) -> None:
        self.engine, self.deployment, self.rig = engine, deployment, deployment.rig
        #: The fullest device of each pipeline stage.
        self.shares = [_share(deployment, spec, stage) for stage in deployment.stages]

    def total_bytes(self, context: int, batch: int) -> int:
        sizes = (self.engine.cache_bytes(self.deployment, share, context, batch) for share in self.shares)
        return self.rig.tensor * sum(sizes)

    def fits(self, free: Sequence[int], context: int, batch: int) -> bool:
        """`free` is the bytes left on each stage's fullest device."""
        sizes = (self.engine.cache_bytes(self.deployment, share, context, batch) for share in self.shares)
        return all(size <= left for size, left in zip(sizes, free, strict=True))

    def most_sequences(self, free: Sequence[int], context: int) -> int | None:
        """None if nothing is stored."""
        return _largest(lambda batch: self.fits(free, context, batch))

    def longest_context(self, free: Sequence[int], batch: int) -> int | None:
        """For each of `batch` sequences. None if windows leave it without a limit."""
        return _largest(lambda context: self.fits(free, context, batch))


def _largest(fits: Callable[[int], bool]) -> int | None:
    count = bisect_left(range(1, _UNLIMITED + 1), True, key=lambda count: not fits(count))
    return None if count == _UNLIMITED else count


def _share(deployment: Deployment, spec: CacheSpec, stage: range) -> Share:
    model, ranks = deployment.model, deployment.rig.tensor
    kinds = deployment.count_stored(spec)
    if len(stage) < len(model.layers):
        kinds = Counter((layer, spec.for_layer(index)) for index, layer in deployment.cached_layers if index in stage)
    layers: Counter[tuple[LayerGeometry, LayerFormat]] = Counter()
    for (layer, stored), count in kinds.items():
        heads = max(layer.kv_heads // ranks, 1)  # with fewer heads than ranks, each rank holds a copy
        own = replace(layer, kv_heads=heads, query_heads=layer.query_heads // ranks)
        by_rank = {stored.for_heads(slice(first, first + heads)) for first in range(0, layer.kv_heads, heads)}
        layers[max(((own, entry) for entry in by_rank), key=lambda kind: page_bytes(*kind))] += count
    stateful = sum(index in stage for index in model.recurrent_layers)
    state = model.recurrence.state_bytes(value_bytes(deployment.model_dtype)) // ranks if model.recurrence else 0
    return Share(layers, stateful, stateful * state, sum(index in stage for index in model.indexed_layers))
