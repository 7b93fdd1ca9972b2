"""What a codec is given, and the part that all built-in codecs share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kvpack.methods.pages import Side


@dataclass(frozen=True)
class PageContext:
    """Describes the pages of one sequence that are being encoded or decoded."""

    layer: int
    side: Side
    width: int
    positions: Tensor  # int64 [pages, 64], counted from the sequence's first unpadded token
    scale: Tensor  # float32 [heads, 1, 1, 1]: the checkpoint's static scale, or ones
    # For the keys of methods that ask for statistics. The balance never changes once a page was encoded with it.
    balance: Tensor | None = None  # float32 [heads, 1, 1, width]
    query_moment: Tensor | None = None  # float32 [heads, width, width]: the sum of q q^T so far; only to encode
    # In place of the moment, if that never changes: its factors, as `statistics.freeze` makes them.
    shaping: Tensor | None = None  # float32 [heads, width, width]

    def for_heads(self, heads: slice) -> "PageContext":
        by_head = {name: getattr(self, name) for name in ("scale", "balance", "query_moment", "shaping")}
        return replace(self, **{name: tensor[heads] for name, tensor in by_head.items() if tensor is not None})


class Codec(ABC):
    """Rows are float32 [heads, pages, 64, width], and pages are uint8 [heads, pages, page_bytes]."""

    @abstractmethod
    def quantize(self, rows: Tensor, context: PageContext) -> list[Tensor]:
        """The stored fields, such as codes and scales, each [heads, pages, 64, ...]."""

    @abstractmethod
    def dequantize(self, fields: list[Tensor], context: PageContext) -> Tensor: ...

    @abstractmethod
    def to_bytes(self, fields: list[Tensor], context: PageContext) -> Tensor: ...

    @abstractmethod
    def from_bytes(self, pages: Tensor, context: PageContext) -> list[Tensor]: ...

    def encode(self, rows: Tensor, context: PageContext) -> Tensor:
        return self.to_bytes(self.quantize(rows, context), context)

    def decode(self, pages: Tensor, context: PageContext) -> Tensor:
        return self.dequantize(self.from_bytes(pages, context), context)

    def extend(self, pages: Tensor, kept: int, rows: Tensor, context: PageContext) -> Tensor:
        fields = splice(self.from_bytes(pages, context), kept, self.quantize(rows, context))
        return self.to_bytes(fields, context)


def splice(old: list[Tensor], kept: int, new: list[Tensor]) -> list[Tensor]:
    return [torch.cat([head[:, :, :kept], tail[:, :, kept:]], 2) for head, tail in zip(old, new, strict=True)]


def join_bytes(*fields: Tensor) -> Tensor:
    """Lay the fields of each page end to end."""
    return torch.cat([field.flatten(2).contiguous().view(torch.uint8) for field in fields], -1)


def reinterpret(page_bytes: Tensor, dtype: torch.dtype) -> Tensor:
    # A fresh copy, because a slice of a page need not be aligned for the wider type.
    return page_bytes.clone(memory_format=torch.contiguous_format).view(dtype)
