"""Heads that differ in bits. Their pages are uint8 [1, pages, bytes]: each head's ordinary page, end to end."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from kvpack.codecs.base import PageContext
from kvpack.methods import KVCacheQuantMethodBase


class HeadwiseCodec:
    def __init__(self, methods: Sequence[KVCacheQuantMethodBase]) -> None:
        self.methods = methods

    def encode(self, rows: Tensor, context: PageContext) -> Tensor:
        return torch.cat([method.encode(rows[head], own) for method, head, _, own in self._heads(context)], -1)

    def decode(self, pages: Tensor, context: PageContext) -> Tensor:
        return torch.cat([method.decode(pages[..., page], own) for method, _, page, own in self._heads(context)])

    def extend(self, pages: Tensor, kept: int, rows: Tensor, context: PageContext) -> Tensor:
        heads = self._heads(context)
        extended = [method.extend(pages[..., page], kept, rows[head], own) for method, head, page, own in heads]
        return torch.cat(extended, -1)

    def _heads(self, context: PageContext) -> Iterator[tuple[KVCacheQuantMethodBase, slice, slice, PageContext]]:
        """Each head's method, its place among the heads, its bytes in a block, and its context."""
        start = 0
        for index, method in enumerate(self.methods):
            head, stop = slice(index, index + 1), start + method.page_bytes(context.width, context.side)
            yield method, head, slice(start, stop), context.for_heads(head)
            start = stop
