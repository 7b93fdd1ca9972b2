"""A forward pass as kernel calls: one for the decoding requests, one for short chunks, and one for each long chunk.

Together they would all be tiled like a prompt, and the decoding requests would lose their kernel and their splits.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, lru_cache
from itertools import accumulate, groupby
from typing import NamedTuple

import torch
from torch import Tensor

from kvpack.backends.call import AttentionOptions, Span
from kvpack.backends.partial import visibility
from kvpack.cache.store import Step
from kvpack.methods.pages import PAGE_TOKENS

#: From this length, a chunk repays a call of its own, in which it can take torch's attention.
LONG_CHUNK = 512
#: Kernels stay bound for this many sizes of decoding batches. A captured graph needs only the buffers.
BOUND_SIZES = 16
_OFFSET = Span._fields.index("offset")

#: By a request's row, the first and the last position of each of its images.
Images = Mapping[int, Sequence[tuple[int, int]]]
Numbers = Sequence[int] | Tensor


class Call(NamedTuple):
    tokens: slice
    #: How many equal rows those tokens form. As one row, they are a ragged list.
    rows: int
    #: For a layer's table and ring, and whether the spans count this pass's tokens as stored.
    step: Callable[[int, int, bool], Step]
    #: The first and last token of each image, counted within this call. It then has one request, of this length.
    images: Sequence[tuple[int, int]] = ()
    length: int = 0

    def image_mask(self, options: AttentionOptions, device: torch.device) -> Tensor:
        """An image's tokens also see those that follow them in it. No chunk may end inside an image."""
        positions = self.length + torch.arange(self.tokens.stop - self.tokens.start, device=device)
        mask = visibility(positions, positions, options)
        for first, last in self.images:
            part = slice(first, last + 1)
            mask[part, part] |= positions[part] > positions[part, None]
        return mask[None]


def cut(counts: Sequence[int], longest_step: int, alone: Collection[int]) -> tuple[range, list[int]]:
    """The longest run of rows that decode, and the rest but those that run `alone`.

    A batch of equal counts is one run whatever they are, since an engine may replay it as a graph.
    """
    if not alone and len(set(counts) - {0}) <= 1:
        return range(len(counts)), []
    runs = groupby(range(len(counts)), lambda row: counts[row] <= longest_step and row not in alone)
    run = max(
        (list(rows) for decode, rows in runs if decode), key=lambda rows: sum(counts[i] for i in rows), default=[]
    )
    decoding = range(run[0], run[-1] + 1) if run else range(0)
    return decoding, [row for row, count in enumerate(counts) if count and row not in decoding and row not in alone]


class Passes:
    """Owns the addresses that captured graphs read. Nothing here waits for the device."""

    def __init__(self, device: torch.device, shape: tuple[int, int, int], slots: int, rows: int, pages: int) -> None:
        """`shape` is the kinds of spans (2 if a layer reads another's cache), the lists of slots and the tables."""
        self.device, (kinds, rings, tables) = device, shape
        rows += -rows % 4  # the GPU's kernels are compiled anew for an address that is no multiple of 16
        with torch.inference_mode(False):
            #: By slot, the first position that its request wrote there: the length of its prefix hit.
            self.first_exact = torch.zeros(slots, dtype=torch.int32, device=device)
            self._spans = spans = self.first_exact.new_zeros(kinds, rings, rows, len(Span._fields))
            self._tables = blocks = [self.first_exact.new_zeros(rows, pages) for _ in range(tables)]

        @lru_cache(BOUND_SIZES)
        def decoding_steps(rows: int) -> Callable[[int, int, bool], Step]:
            return cache(lambda table, ring, stored: Step(blocks[table][:rows], spans[int(stored), ring, :rows]))

        self._decoding_steps = decoding_steps

    def on_device(self, numbers: Numbers) -> Tensor:
        if isinstance(numbers, Tensor):
            return numbers
        staged = torch.tensor(numbers, dtype=torch.int32, pin_memory=self.device.type == "cuda")
        return staged.to(self.device, non_blocking=True)

    def spans(self, slots: Numbers, sizes: tuple[Numbers, Numbers], drafts: int) -> Tensor:
        """int32 [kinds, rings, rows, 7], from the lengths and the counts.

        Up to `drafts` rejected tokens may lie in a ring beyond its request's length, on top of its oldest rows.
        """
        slots, lengths, counts = torch.atleast_2d(self.on_device(slots)), *map(self.on_device, sizes)
        lengths = (torch.stack([lengths, lengths + counts]) if len(self._spans) > 1 else lengths[None])[:, None]
        sealed = torch.maximum(((lengths + drafts) & -PAGE_TOKENS) - PAGE_TOKENS, self.first_exact[slots[0]])
        columns = (slots, torch.zeros_like(counts), lengths, sealed, sealed, counts.cumsum(0) - counts, counts)
        return torch.stack(torch.broadcast_tensors(*columns), -1).int()

    def calls(
        self,
        spans: Tensor,
        tables: Sequence[Tensor],
        lengths: Sequence[int],
        counts: Sequence[int],
        longest_step: int,
        images: Images,
    ) -> list[Call]:
        offsets, alone = [0, *accumulate(counts)], {}
        for row in range(len(counts)) if images or max(counts, default=0) >= LONG_CHUNK else ():
            start, last = lengths[row], counts[row] - 1
            inside = [(max(first - start, 0), min(end - start, last)) for first, end in images.get(row, ())]
            if (inside := [(first, end) for first, end in inside if first < end]) or counts[row] >= LONG_CHUNK:
                alone[row] = inside
        decoding, short = cut(counts, longest_step, alone)
        calls = [self._decoding(spans, tables, offsets, decoding)] if decoding else []
        calls += [self._chunks(spans, tables, offsets, short)] if short else []
        for row, inside in alone.items():
            known = Span(0, 0, lengths[row], 0, 0, 0, counts[row])  # torch's attention needs only the sizes
            calls.append(
                self._chunks(spans, tables, offsets, [row], known)._replace(images=inside, length=known.length)
            )
        return [call for call in calls if call.tokens.stop > call.tokens.start]

    def _decoding(self, spans: Tensor, tables: Sequence[Tensor], offsets: Sequence[int], rows: range) -> Call:
        """Rows that pad a graph come last, and have no tokens."""
        part, first, last = slice(rows.start, rows.stop), offsets[rows.start], offsets[rows.stop]
        self._spans[:, :, : len(rows)] = spans[:, :, part]
        if first:
            self._spans[:, :, : len(rows), _OFFSET] -= first
        for own, table in zip(self._tables, tables, strict=True):
            own[: len(rows), : table.shape[1]] = table[part]
        counts = {offsets[row + 1] - offsets[row] for row in rows} - {0}
        even = (last - first) // counts.pop() if len(counts) == 1 else 1
        return Call(slice(first, last), even, self._decoding_steps(len(rows)))

    def _chunks(
        self,
        spans: Tensor,
        tables: Sequence[Tensor],
        offsets: Sequence[int],
        rows: list[int],
        known: Span | None = None,
    ) -> Call:
        """The tokens of other requests may lie between those of these rows."""
        chosen, first = self.on_device(rows), offsets[rows[0]]

        @cache
        def step(table: int, ring: int, stored: bool) -> Step:
            own = spans[int(stored), ring, chosen]
            own[:, _OFFSET] -= first
            return Step(tables[table][chosen].int(), own, None if known is None else [known])

        return Call(slice(first, offsets[rows[-1] + 1]), 1, step)
