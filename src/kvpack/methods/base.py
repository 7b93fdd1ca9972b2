"""What a cache format has to say about itself."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Literal

from kvpack.methods.pages import PAGE_TOKENS, Side

if TYPE_CHECKING:
    from torch import Tensor

    from kvpack.codecs.base import PageContext

Family = Literal["float", "fp8", "int8", "fp4", "pack"]


class KVCacheQuantMethodBase:
    """A way to store pages of 64 keys or values. A subclass sets `bits` and writes `encode` and `decode`."""

    name: str = ""
    description: str = ""
    #: Bits of code per value. Override `page_bytes` too if a page also holds scales.
    bits: float = 16
    #: Keep the first and the newest tokens exact, and encode only full pages. If false, every token is stored at once.
    exact_rows: bool = True
    #: The format divides by `context.scale`, which comes from the checkpoint.
    static_scale: bool = False
    #: The key codec reads `context.balance` and `context.query_moment`. Needs `exact_rows`.
    statistics: bool = False
    head_dim_multiple: int = 16
    max_head_dim: int = 512
    #: The built-in format whose fused kernels read these bytes. None runs the codec on the torch backend.
    kernel_format: str | None = None

    # What fused kernels and planning read off a built-in format. A new method leaves these alone.
    family: Family | None = None
    #: The channels that share a scale byte, in the fp4 family.
    scale_block: int = 0
    #: The bits of each KV head, if they differ. `bits` is then their mean.
    head_bits: tuple[int, ...] | None = None
    #: A size whose bytes are not defined until the model has been measured, as in `mix4`.
    needs_measuring: bool = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # The kernels would silently ignore a codec that a subclass of a built-in method brings along.
        changes_bytes = {"encode", "decode", "extend", "page_bytes", "bits", "exact_rows"} & vars(cls).keys()
        if changes_bytes and "kernel_format" not in vars(cls):
            cls.kernel_format = None

    def __repr__(self) -> str:
        return f"<KV cache method {self.name}>"

    def __eq__(self, other: object) -> bool:
        """Instances of one class with the same options store the same bytes."""
        if type(self) is not type(other) or vars(self).keys() != vars(other).keys():
            return False
        return all(
            value is vars(other)[key] or (value == vars(other)[key]) is True for key, value in vars(self).items()
        )

    def __hash__(self) -> int:
        return hash(type(self))

    def page_bytes(self, width: int, side: Side) -> int:
        """The size of 64 tokens of one head, with their scales."""
        return math.ceil(PAGE_TOKENS * width * self.bits / 8)

    def block_shape(self, kv_heads: int, width: int, side: Side) -> tuple[int, int]:
        """The last two axes of a pool, which hold 64 tokens of all heads."""
        return kv_heads, self.page_bytes(width, side)

    def for_heads(self, heads: slice) -> KVCacheQuantMethodBase:
        """The method of some of the KV heads, such as those of one tensor-parallel rank."""
        return self

    def why_not(self, width: int) -> list[str]:
        """The reasons why heads of this size cannot be stored; none if they can."""
        if 0 < width <= self.max_head_dim and width % self.head_dim_multiple == 0:
            return []
        return [
            f"{self.name} needs a head size that is a multiple of {self.head_dim_multiple} "
            f"up to {self.max_head_dim}, not {width}"
        ]

    def encode(self, rows: Tensor, context: PageContext) -> Tensor:
        """float32 [heads, pages, 64, width] -> uint8 [heads, pages, page_bytes]"""
        raise NotImplementedError(f"The KV cache method '{self.name}' does not define encode(rows, context).")

    def decode(self, pages: Tensor, context: PageContext) -> Tensor:
        """uint8 [heads, pages, page_bytes] -> float32 [heads, pages, 64, width]"""
        raise NotImplementedError(f"The KV cache method '{self.name}' does not define decode(pages, context).")

    def extend(self, pages: Tensor, kept: int, rows: Tensor, context: PageContext) -> Tensor:
        """Like `encode`, but the first `kept` tokens are those that `pages` already holds.

        This default rounds the kept tokens a second time. The built-in formats keep their bytes.
        """
        rows = rows.clone()
        rows[:, :, :kept] = self.decode(pages, context)[:, :, :kept]
        return self.encode(rows, context)
