"""How much memory a cache takes in an engine, and how many tokens fit into what is free."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence

from kvpack.methods import CacheSpec, LayerFormat
from kvpack.methods.pages import EXACT_ROWS, PAGE_TOKENS, SINK_TOKENS, pages_for, sealed_tokens
from kvpack.planning.engines.base import Deployment, Engine
from kvpack.planning.model.layers import LayerGeometry
from kvpack.planning.model.weights import value_bytes

_LONGEST = 2**48
#: In a server, a request's exact rows live in whole blocks of the pool, with a copy of the sinks. That adds about 15%.
_SERVED_EXACT_ROWS = round(1.15 * (EXACT_ROWS + SINK_TOKENS))


def bytes_per_token(deployment: Deployment, spec: CacheSpec) -> int | float:
    """Of the whole model, each KV head once. It is not whole where a page's mean does not divide by its 64 tokens."""
    kinds = deployment.count_stored(spec).items()
    page = sum(n * stored.block_bytes(one.kv_heads, one.key_dim, one.value_dim) for (one, stored), n in kinds)
    return page / PAGE_TOKENS if page % PAGE_TOKENS else page // PAGE_TOKENS


def head_bytes(layer: LayerGeometry, stored: LayerFormat, tokens: int, model_dtype: str) -> int:
    """The most that one KV head of one sequence holds at this length."""
    page = stored.block_bytes(1, layer.key_dim, layer.value_dim)
    return _pages(layer, stored, tokens) * page + _bytes_beside_pages(layer, stored, model_dtype)


def _pages(layer: LayerGeometry, stored: LayerFormat, tokens: int, served: bool = False) -> int:
    """A server gives every token a page at once, even while it is among the exact rows."""
    waits = stored.keys.exact_rows and stored.values.exact_rows and not served
    pages = pages_for(sealed_tokens(tokens) if waits else tokens)
    # A window rarely begins where a page does.
    return pages if layer.window is None else min(pages, pages_for(layer.window) + 1)


def _bytes_beside_pages(layer: LayerGeometry, stored: LayerFormat, model_dtype: str, served: bool = False) -> int:
    """One head's exact rows and statistics. A server's requests all share the model's statistics."""
    exact_width = layer.key_dim * stored.keys.exact_rows + layer.value_dim * stored.values.exact_rows
    if served:
        return _SERVED_EXACT_ROWS * exact_width * value_bytes(model_dtype)
    moment = 0 if layer.latent else layer.key_dim * (layer.key_dim + 16) // 2
    statistics = 4 * (moment + layer.key_dim) * stored.keys.statistics
    return EXACT_ROWS * exact_width * value_bytes(model_dtype) + statistics


class _Stage:
    """What one sequence takes on the fullest device of a pipeline stage."""

    def __init__(self, served: bool) -> None:
        self.served = served
        #: The bytes of one page of all such layers together.
        self.page_bytes: Counter[tuple[LayerGeometry, LayerFormat]] = Counter()
        #: Exact rows, statistics and recurrent state.
        self.fixed_bytes = 0

    def sequence_bytes(self, tokens: int) -> int:
        return self.fixed_bytes + sum(
            size * _pages(*kind, tokens, self.served) for kind, size in self.page_bytes.items()
        )


class Footprint:
    """One format's cache, as an engine spreads it over the devices of one replica."""

    def __init__(self, engine: Engine, deployment: Deployment, spec: CacheSpec) -> None:
        model, dtype, self.rig = deployment.model, deployment.model_dtype, deployment.rig
        self.stages = [_Stage(engine.serves) for _ in range(self.rig.pipeline)]
        stage_of = [self.stages[index * self.rig.pipeline // len(model.layers)] for index in range(len(model.layers))]
        if self.rig.pipeline == 1:
            kinds = {(self.stages[0], *kind): count for kind, count in deployment.count_stored(spec).items()}
        else:
            kinds = Counter((stage_of[i], layer, spec.for_layer(i)) for i, layer in deployment.cached_layers)
        for (stage, layer, stored), count in kinds.items():
            heads = max(layer.kv_heads // self.rig.tensor, 1)  # with fewer heads than ranks, each rank holds a copy
            ranks = {stored.for_heads(slice(first, first + heads)) for first in _first_heads(layer, stored, heads)}
            page = max(engine.page_bytes(deployment, layer, own, heads) for own in ranks)
            stage.page_bytes[layer, stored] += count * page
            stage.fixed_bytes += count * heads * _bytes_beside_pages(layer, stored, dtype, engine.serves)
        index_keys = (LayerGeometry("full"), LayerFormat.parse(dtype))
        for index in model.indexed_layers if model.index_dim else ():
            stage_of[index].page_bytes[index_keys] += PAGE_TOKENS * engine.index_bytes(deployment)
        if model.recurrence is not None:
            for index in model.recurrent_layers:
                stage_of[index].fixed_bytes += model.recurrence.state_bytes(value_bytes(dtype)) // self.rig.tensor

    def _tightest(self, free: Sequence[int]) -> list[tuple[_Stage, int]]:
        """Each stage that holds a cache, with the free bytes of its fullest device."""
        least: dict[_Stage, int] = {}
        for device, size in enumerate(free):
            stage = self.stages[device // self.rig.tensor % self.rig.pipeline]
            least[stage] = max(min(size, least.get(stage, size)), 0)
        return [(stage, size) for stage, size in least.items() if stage.sequence_bytes(1)]

    def total_bytes(self, context: int, batch: int) -> int:
        return batch * self.rig.tensor * sum(stage.sequence_bytes(context) for stage in self.stages)

    def most_sequences(self, free: Sequence[int], context: int) -> int | None:
        """`free` is the bytes left on each device. None if nothing is stored."""
        return min((size // stage.sequence_bytes(context) for stage, size in self._tightest(free)), default=None)

    def longest_context(self, free: Sequence[int], batch: int) -> int | None:
        """For each of `batch` sequences. None if windows leave it without a limit."""
        longest = _LONGEST
        for stage, size in self._tightest(free):
            longest = bisect_right(range(1, longest + 1), size // batch, key=stage.sequence_bytes)
        return None if longest == _LONGEST else longest


def _first_heads(layer: LayerGeometry, stored: LayerFormat, heads: int) -> range:
    """Of each rank, or only of the first where all heads are stored alike."""
    return range(0, layer.kv_heads if stored.keys.head_bits or stored.values.head_bits else 1, heads)
