"""The torch backend: runs any codec on any device by decoding a few pages at a time. Slow, and the kernels' judge."""

from collections.abc import Iterator

import torch
from torch import Tensor

from kvpack.backends.call import AttentionOptions, PagedKV, Span, spans_of, tokens_of
from kvpack.backends.page_io import PAGES_AT_ONCE, SequenceRows, narrowed
from kvpack.backends.partial import Partial, attend_rows, visibility
from kvpack.methods.pages import PAGE_TOKENS

KEYS_AT_ONCE = PAGES_AT_ONCE * PAGE_TOKENS
QUERIES_AT_ONCE = 256
# Queries times heads, since a latent serves a hundred heads and more.
ROWS_AT_ONCE = 4096


class ReferenceKernels:
    def __init__(self, kv: PagedKV) -> None:
        self.kv = kv

    def attend(
        self,
        q: Tensor,
        out: Tensor,
        lse: Tensor | None,
        options: AttentionOptions,
        ahead: bool,
        selected: Tensor | None = None,
    ) -> None:
        self._attend(q, None, out, lse, options, ahead, selected)

    def store(self, k: Tensor, v: Tensor, q: Tensor | None) -> None:
        active = self._active()
        spans = [span for _, span in active]
        k, v = narrowed(k, self.kv.keys, "keys", spans), narrowed(v, self.kv.values, "values", spans)
        for index, span in active:
            keys = SequenceRows(self.kv, index, span, "keys")
            if q is not None:
                keys.observe(tokens_of(q, span))
            keys.write(tokens_of(k, span))
            SequenceRows(self.kv, index, span, "values").write(tokens_of(v, span))

    def step(
        self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, options: AttentionOptions, selected: Tensor | None = None
    ) -> None:
        self._attend(q, (k, v), out, None, options, True, selected)
        self.store(k, v, q)

    def _active(self) -> list[tuple[int, Span]]:
        return [(index, span) for index, span in enumerate(spans_of(self.kv)) if span.tokens]

    def _attend(
        self,
        q: Tensor,
        chunk: tuple[Tensor, Tensor] | None,
        out: Tensor,
        lse: Tensor | None,
        options: AttentionOptions,
        ahead: bool,
        selected: Tensor | None,
    ) -> None:
        for index, span in self._active():
            queries, position = tokens_of(q, span), span.length if ahead else span.length - span.tokens
            positions = position + torch.arange(span.tokens, device=q.device)
            chosen = None if selected is None else tokens_of(selected[:, None], span)[0].long()
            result = Partial.of_sinks(queries, out.shape[-1], options.sinks)
            reach = min(options.window or position + 1, options.chunk or position + 1)
            for first, k, v in self._rows(index, span, max(span.start, position + 1 - reach), chunk):
                if self.kv.latent:
                    k, v = torch.cat([k, v], -1), k
                visible = visibility(positions, first + torch.arange(k.shape[1], device=q.device), options)
                if chosen is not None:
                    visible &= _as_mask(chosen - first, k.shape[1])
                _accumulate(result, queries, k, v, visible, options)
            tokens_of(out, span).copy_(result.out)
            if lse is not None:
                tokens_of(lse, span).copy_(result.lse)

    def _rows(
        self, index: int, span: Span, start: int, chunk: tuple[Tensor, Tensor] | None
    ) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Runs of tokens from `start` on: the first one's position, and their rows in both pools."""
        keys, values = SequenceRows(self.kv, index, span, "keys"), SequenceRows(self.kv, index, span, "values")
        for first in range(start, span.length, KEYS_AT_ONCE):
            last = min(first + KEYS_AT_ONCE, span.length)
            yield first, keys.read(first, last), values.read(first, last)
        if chunk is not None:
            for first in range(0, span.tokens, KEYS_AT_ONCE):
                k, v = (tokens_of(rows, span)[:, first : first + KEYS_AT_ONCE] for rows in chunk)
                yield span.length + first, k, v


def _as_mask(chosen: Tensor, count: int) -> Tensor:
    """bool [queries, count], from indices [queries, any] that may lie outside it."""
    mask = torch.zeros(len(chosen), count + 2, dtype=torch.bool, device=chosen.device)
    return mask.scatter_(1, chosen.clamp(-1, count) + 1, True)[:, 1:-1]


def _accumulate(result: Partial, q: Tensor, k: Tensor, v: Tensor, visible: Tensor, options: AttentionOptions) -> None:
    at_once = max(ROWS_AT_ONCE // len(q), 1)
    for first in range(0, q.shape[1], at_once):
        part = slice(first, first + at_once)
        seen = attend_rows(q[:, part], k, v, visible[part], options)
        result.out[:, part], result.lse[:, part] = Partial(result.out[:, part], result.lse[:, part]).merge(seen)


def bind(kv: PagedKV) -> ReferenceKernels:
    return ReferenceKernels(kv)
