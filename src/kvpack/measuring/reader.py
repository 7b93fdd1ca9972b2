"""All that measuring asks of a host: read a prompt into a cache of some format, and go on from there."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from kvpack.backends.call import AttentionOptions
from kvpack.cache.config import LayerCalibration
from kvpack.measuring.tokens import Tokenizer
from kvpack.methods import CacheSpec


class Attention(NamedTuple):
    """One layer's attention over the tokens of one `read` or `feed`. Tensors are [1, heads, tokens, width]."""

    #: The layer that stores `k` and `v`. It comes again for each later layer that shares its cache.
    layer: int
    q: Tensor
    k: Tensor
    v: Tensor
    options: AttentionOptions
    out: Tensor | None = None
    #: MLA in its absorbed form: `k` is the latent, and `v` the rotary part.
    latent: bool = False


#: Sees the layers that attend plainly. A reader with gradients uses what it returns in the place of `out`.
Observer = Callable[[Attention], Tensor | None]


@dataclass(frozen=True, eq=False)
class Candidate:
    """A way to store the cache. A mix must have its widths."""

    spec: CacheSpec
    calibration: Sequence[LayerCalibration] = ()  # by layer
    #: False stores the prompt as an engine does that hides its queries.
    sees_queries: bool = True
    #: What a report calls it, if not by its formats.
    name: str | None = None


class Footprint(NamedTuple):
    backend: str  # "simulated" where the rows are only rounded
    #: For each value, all memory that the layers hold: codes, scales, exact rows, statistics, unused room.
    bits: float
    #: Codes and scales alone, which the former approaches as the context grows.
    page_bits: float


class Context(Protocol):
    """A cache that has read a prompt. Only that of a reader's latest `read` is used."""

    def feed(self, tokens: Sequence[int], observer: Observer | None = None) -> Tensor:
        """Appends the tokens. float32 [tokens, vocabulary]: the prediction after each, as a decode step makes it."""

    def rewind(self) -> None:
        """Back to the end of the prompt."""

    def footprint(self) -> Footprint: ...


class Reader(Protocol):
    #: Why gradients cannot flow from the exact cache's logits to what an observer returned, if that is known.
    why_no_gradients: str | None

    @property
    def tokenizer(self) -> Tokenizer: ...

    def identity(self) -> Any:
        """Facts, fit for JSON, that tell this model from any other. A measurement is kept by them."""

    def read(
        self, prompt: Sequence[int], candidate: Candidate | None = None, observer: Observer | None = None
    ) -> Context:
        """Without a candidate the cache is exact. The reads of one prompt come in a row, the exact one first."""
