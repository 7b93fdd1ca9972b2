"""How a format's cache spreads over the devices of one replica, and how much of it fits beside the weights."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

from kvpack.methods import CacheSpec, LayerFormat
from kvpack.methods.pages import PAGE_TOKENS, pages_for
from kvpack.planning.capacity import Share, page_bytes
from kvpack.planning.engines.base import Deployment
from kvpack.planning.model.layers import LayerGeometry, value_bytes

_UNLIMITED = 2**36


def bytes_per_token(deployment: Deployment, spec: CacheSpec) -> int | float:
    """Of the whole model, each KV head once. It is not whole where a page's mean does not divide by its 64 tokens."""
    page = sum(count * page_bytes(*kind) for kind, count in deployment.stored(spec).items())
    return page / PAGE_TOKENS if page % PAGE_TOKENS else page // PAGE_TOKENS


def free_bytes(deployment: Deployment) -> list[int]:
    """For the cache, on each pipeline stage's fullest device. Empty if the devices' memory is unknown."""
    rig, free = deployment.rig, []
    layer_weights = deployment.weights.size // (rig.tensor * len(deployment.model.layers)) if deployment.weights else 0
    for number, stage in enumerate(deployment.stages if rig.memory else ()):
        own = {device for i, device in enumerate(rig.devices) if i // rig.tensor % rig.pipeline == number}
        free.append(min(deployment.engine.room(deployment, device) for device in own) - len(stage) * layer_weights)
    return free


class Footprint:
    def __init__(self, deployment: Deployment, spec: CacheSpec) -> None:
        self.engine, self.deployment, self.free = deployment.engine, deployment, free_bytes(deployment)
        #: The fullest device of each pipeline stage.
        self.shares = [_share(deployment, spec, stage) for stage in deployment.stages]
        # Stages are mostly alike, and a search asks about them a hundred times.
        stages = list(zip(self.shares, self.free, strict=False))
        self._stages = [stage for number, stage in enumerate(stages) if stage not in stages[:number]]

    @cached_property
    def holds_job(self) -> bool | None:
        """None where that depends on a memory or on weights of unknown size."""
        if self.free and not self.fits(*self.deployment.job):
            return False
        return True if self.free and self.deployment.weights else None

    @property
    def holding(self) -> str:
        """As much of the job as fits, with shorter sequences or with fewer."""
        context, batch = self.deployment.job
        fewer = f", or {count:,} x {context:,}" if (count := self.most_sequences(context)) else ""
        return f"{batch:,} x {self.longest_context(batch) or 0:,}{fewer}"

    def total_bytes(self, context: int, batch: int) -> int:
        sizes = (self.engine.cache_bytes(self.deployment, share, context, batch) for share in self.shares)
        return self.deployment.rig.tensor * sum(sizes)

    def fits(self, context: int, batch: int) -> bool:
        return all(self.engine.holds(self.deployment, *stage, context, batch) for stage in self._stages)

    def most_sequences(self, context: int) -> int | None:
        """None if nothing is stored."""
        return self._largest(lambda batch: (context, batch), 1)

    def longest_context(self, batch: int) -> int | None:
        """For each of `batch` sequences, in whole pages. None if windows leave it without a limit."""
        pages = self._largest(lambda pages: (pages * PAGE_TOKENS, batch), pages_for(self.deployment.job[0]))
        return pages and pages * PAGE_TOKENS

    def tokens(self, context: int, batch: int) -> int | None:
        """Summed over `batch` sequences, and never more than the engine itself would count."""
        length = self.longest_context(batch)
        counts = [None if length is None else length * batch]
        if length is None or length >= context:
            counts += [self.engine.reported_tokens(self.deployment, *stage, context) for stage in self._stages]
        return min((count for count in counts if count is not None), default=None)

    def _largest(self, job: Callable[[int], tuple[int, int]], guess: int) -> int | None:
        """An engine's count can be slow, but it is nearly linear. So this searches outward from a scaled guess."""
        for _ in range(3):
            scales = [
                free / max(self.engine.cache_bytes(self.deployment, share, *job(guess)), 1)
                for share, free in self._stages
            ]
            guess = min(max(int(guess * min(scales)), 1), _UNLIMITED)
        low, high, step = guess, guess + 1, 1
        while low and not self.fits(*job(low)):
            low, high, step = max(low - step, 0), low, 2 * step
        while high <= _UNLIMITED and self.fits(*job(high)):
            low, high, step = high, high + step, 2 * step
        count = low + bisect_left(range(low + 1, high), True, key=lambda count: not self.fits(*job(count)))
        return None if count >= _UNLIMITED else count


def _share(deployment: Deployment, spec: CacheSpec, stage: range) -> Share:
    model, ranks = deployment.model, deployment.rig.tensor
    kinds = deployment.stored(spec)
    if len(stage) < len(model.layers):
        kinds = Counter((model.layers[index], spec.for_layer(index)) for index in stage if model.layers[index].cached)
    layers: Counter[tuple[LayerGeometry, LayerFormat]] = Counter()
    for (layer, stored), count in kinds.items():
        heads = max(layer.kv_heads // ranks, 1)  # with fewer heads than ranks, each rank holds a copy
        own = replace(layer, kv_heads=heads, query_heads=layer.query_heads // ranks)
        firsts = range(0, layer.kv_heads if stored.keys.head_bits or stored.values.head_bits else 1, heads)
        by_rank = [(own, stored.for_heads(slice(first, first + heads))) for first in firsts]
        layers[max(by_rank, key=lambda kind: page_bytes(*kind))] += count
    stateful = sum(index in stage for index in model.recurrent_layers)
    indexed = sum(index in stage for index in model.indexed_layers)
    state = _state_bytes(deployment) // ranks
    return Share(layers, stateful, stateful * state, indexed * deployment.engine.index_bytes(deployment))


def _state_bytes(deployment: Deployment) -> int:
    """Of one sequence in one recurrent layer."""
    if (state := deployment.model.recurrence) is None:
        return 0
    engine, own = deployment.engine, value_bytes(deployment.model_dtype)
    usual = own if deployment.model.model_type.startswith(engine.narrows_state_of) else 4
    recent = state.conv_values - state.newest_values * engine.serves
    return recent * own + state.state_values * (state.value_bytes or usual)
