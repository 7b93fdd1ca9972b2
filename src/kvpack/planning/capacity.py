"""How much memory a cache takes, and how many tokens fit beside the weights."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from functools import partial

from kvpack.methods import CacheSpec, LayerFormat
from kvpack.pages import EXACT_ROWS, PAGE_TOKENS, pages_for, sealed_tokens
from kvpack.planning.engines.base import Deployment
from kvpack.planning.layers import LayerGeometry

#: The rest of a device is left to activations and the runtime.
USABLE_SHARE = 0.9
_LONGEST = 2**48


def _page_bytes(layer: LayerGeometry, stored: LayerFormat) -> int:
    """Of one KV head."""
    return stored.keys.page_bytes(layer.key_dim, "keys") + stored.values.page_bytes(layer.value_dim, "values")


def bytes_per_token(layers: Sequence[LayerGeometry], spec: CacheSpec) -> int | float:
    """Of the whole model, each KV head once. It is not whole where a page's mean does not divide by its 64 tokens."""
    page = sum(layer.kv_heads * _page_bytes(layer, spec.for_layer(i)) for i, layer in enumerate(layers) if layer.cached)
    return page / PAGE_TOKENS if page % PAGE_TOKENS else page // PAGE_TOKENS


def head_bytes(layer: LayerGeometry, stored: LayerFormat, tokens: int, model_dtype: str) -> int:
    """The most that one KV head of one sequence holds at this length."""
    pages = pages_for(sealed_tokens(tokens) if stored.keys.exact_rows and stored.values.exact_rows else tokens)
    if layer.window is not None:
        pages = min(pages, pages_for(layer.window) + 1)  # a window rarely begins where a page does
    exact_width = layer.key_dim * stored.keys.exact_rows + layer.value_dim * stored.values.exact_rows
    exact_rows = EXACT_ROWS * exact_width * (4 if model_dtype == "float32" else 2)
    statistics = 4 * (layer.key_dim * (layer.key_dim + 16) // 2 + layer.key_dim) * stored.keys.statistics
    return pages * _page_bytes(layer, stored) + exact_rows + statistics


class Footprint:
    """One format's cache, as it is spread over the devices of one replica."""

    def __init__(self, deployment: Deployment, spec: CacheSpec) -> None:
        self.rig, self.model_dtype = deployment.rig, deployment.model_dtype
        #: The KV heads on one device of each pipeline stage. With fewer heads than ranks, each rank holds a copy.
        self.stages: list[Counter[tuple[LayerGeometry, LayerFormat]]] = [Counter() for _ in range(self.rig.pipeline)]
        for index, layer in deployment.cached_layers:
            stage = self.stages[index * self.rig.pipeline // len(deployment.model.layers)]
            stage[layer, spec.for_layer(index)] += max(layer.kv_heads // self.rig.tensor, 1)

    def _sequence_bytes(self, stage: int, tokens: int) -> int:
        return sum(heads * head_bytes(*kind, tokens, self.model_dtype) for kind, heads in self.stages[stage].items())

    def _tightest(self, free: Sequence[int]) -> list[tuple[int, int]]:
        """Each stage that holds a cache, with the free bytes of its fullest device."""
        tensor, pipeline = self.rig.tensor, self.rig.pipeline
        least: dict[int, int] = {}
        for device, size in enumerate(free):
            stage = device // tensor % pipeline
            least[stage] = max(min(size, least.get(stage, size)), 0)
        return [(stage, size) for stage, size in least.items() if self.stages[stage]]

    def total_bytes(self, context: int, batch: int) -> int:
        return batch * self.rig.tensor * sum(self._sequence_bytes(stage, context) for stage in range(self.rig.pipeline))

    def most_sequences(self, free: Sequence[int], context: int) -> int | None:
        """`free` is the bytes left on each device. None if nothing is stored."""
        return min((size // self._sequence_bytes(stage, context) for stage, size in self._tightest(free)), default=None)

    def longest_context(self, free: Sequence[int], batch: int) -> int | None:
        """For each of `batch` sequences. None if windows leave it without a limit."""
        longest = _LONGEST
        for stage, size in self._tightest(free):
            longest = bisect_right(range(1, longest + 1), size // batch, key=partial(self._sequence_bytes, stage))
        return None if longest == _LONGEST else longest
