"""What one layer keeps in the cache."""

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
