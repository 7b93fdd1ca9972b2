"""The one accounting of a cache's bytes, which plans and served caches share. It knows no engine."""

from collections.abc import Mapping
from dataclasses import dataclass

from kvpack.methods import LayerFormat
from kvpack.methods.pages import EXACT_ROWS, exact_rows_for, pages_for, sealed_tokens
from kvpack.planning.model.layers import LayerGeometry, value_bytes

#: A server keeps the sinks of this many openings. Any others are made again, by a pass over their four tokens.
KEPT_SINKS = 16


@dataclass(frozen=True)
class Share:
    """The part of a model's cache that one device holds."""

    #: How many layers there are of each kind, with the KV heads and the formats of this device.
    layers: Mapping[tuple[LayerGeometry, LayerFormat], int]
    #: The layers that keep a recurrent state, and that state's bytes in all of them for one sequence.
    state_layers: int = 0
    state_bytes: int = 0
    #: What the indexers of sparse attention keep for each token.
    index_bytes: int = 0


def page_bytes(layer: LayerGeometry, stored: LayerFormat) -> int:
    """Of 64 tokens' keys and values, over the layer's KV heads."""
    return stored.block_bytes(layer.kv_heads, layer.key_dim, layer.value_dim)


def exact_bytes(layer: LayerGeometry, stored: LayerFormat, dtype: str, rows: int = EXACT_ROWS) -> int:
    """Of one sequence's exact rows."""
    width = layer.key_dim * stored.keys.exact_rows + layer.value_dim * stored.values.exact_rows
    return rows * layer.kv_heads * width * value_bytes(dtype)


def statistics_bytes(layer: LayerGeometry, stored: LayerFormat) -> int:
    """Of one sequence's running statistics: a balance, and the lower half of the queries' moment in tiles of 16."""
    moment = 0 if layer.latent else layer.key_dim * (layer.key_dim + 16) // 2
    return 4 * layer.kv_heads * (moment + layer.key_dim) * stored.keys.statistics


def window_pages(layer: LayerGeometry, tokens: int) -> int:
    """The pages that a layer needs of a sequence. A window rarely begins where a page does."""
    return pages_for(tokens) if layer.window is None else min(pages_for(tokens), pages_for(layer.window) + 1)


def sequence_bytes(layer: LayerGeometry, stored: LayerFormat, dtype: str, tokens: int, on_cpu: bool) -> int:
    """The most that a sequence holds where it owns its pages, so that a token gets one only when it is sealed."""
    paged = sealed_tokens(tokens) if stored.keys.exact_rows and stored.values.exact_rows else tokens
    # A CPU keeps exact rows in 16 bits, and only as many as the sequence has come to need.
    rows = ("float16", exact_rows_for(tokens)) if on_cpu else (dtype, EXACT_ROWS)
    beside = exact_bytes(layer, stored, *rows) + statistics_bytes(layer, stored)
    return window_pages(layer, paged) * page_bytes(layer, stored) + beside
