"""What a model keeps in its cache, layer by layer, whichever file told of it."""

from dataclasses import dataclass
from typing import Literal

from kvpack.methods.plan_file import CacheShape

#: The first three store keys and values. "shared" reads an earlier layer's, "cross" attends to an encoder or an image,
#: "recurrent" keeps a state of fixed size (Mamba, linear attention, convolutions), and "none" has no attention.
LayerKind = Literal["full", "sliding", "chunked", "shared", "cross", "recurrent", "none"]


@dataclass(frozen=True)
class LayerGeometry:
    kind: LayerKind
    query_heads: int = 0
    kv_heads: int = 0
    key_dim: int = 0
    value_dim: int = 0
    #: Tokens in the sliding window or the chunk.
    window: int | None = None
    #: MLA: one head, whose keys are the latent and whose values are the rotary part.
    latent: bool = False
    sinks: bool = False

    @property
    def cached(self) -> bool:
        return self.kind in ("full", "sliding", "chunked")

    @property
    def shape(self) -> CacheShape:
        return (self.kv_heads, self.key_dim, self.value_dim) if self.cached else None


@dataclass(frozen=True)
class Recurrence:
    """The state that one recurrent layer keeps for each sequence."""

    #: The recent inputs of the short convolution, in the model's dtype.
    conv_values: int
    state_values: int
    #: Of a value of the state, if the config says. Most models keep it in float32, whatever they run in.
    value_bytes: int | None = None
    #: The part of `conv_values` that is the newest input, which the servers do not keep.
    newest_values: int = 0


@dataclass(frozen=True)
class ModelGeometry:
    model_type: str
    #: A looped layer is here once for each pass.
    layers: tuple[LayerGeometry, ...]
    #: The longest context that the model allows.
    max_context: int | None
    #: An indexer picks the tokens to attend to, and keeps keys of its own.
    sparse: bool
    #: Scores get a bias by distance, as with ALiBi, which kvpack's kernels do not add.
    position_bias: bool
    recurrent_layers: tuple[int, ...]
    #: The same for all of those layers. None if its sizes are unknown.
    recurrence: Recurrence | None
    #: The layers whose indexer keeps a key of `index_dim` values for each token.
    indexed_layers: tuple[int, ...]
    index_dim: int
    #: The tokens of an image attend to each other in both directions.
    image_prefix: bool = False
    #: Attention scores go through a tanh, which some engines' backends leave out.
    soft_cap: bool = False
    encoder_decoder: bool = False
    #: Keys of the config that could change the cache or its attention, and that nothing here understands.
    unread: tuple[str, ...] = ()

    @property
    def latent(self) -> bool:
        return any(layer.latent for layer in self.layers)

    @property
    def cache_shapes(self) -> tuple[CacheShape, ...]:
        return tuple(layer.shape for layer in self.layers)


def value_bytes(dtype: str) -> int:
    return 4 if dtype == "float32" else 2
