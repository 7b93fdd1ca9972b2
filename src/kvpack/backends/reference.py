"""The torch backend: runs any codec on any device by decoding a few pages at a time. Slow, and the kernels' judge."""

import torch
from torch import Tensor

from kvpack.backends.call import AttentionOptions, PagedKV, Span, spans_of, tokens_of
from kvpack.backends.page_io import PAGES_AT_ONCE, SequenceRows
from kvpack.backends.partial import Partial, attend_rows, visibility
from kvpack.methods.pages import PAGE_TOKENS

KEYS_AT_ONCE = PAGES_AT_ONCE * PAGE_TOKENS
QUERIES_AT_ONCE = 256


class ReferenceKernels:
    def __init__(self, kv: PagedKV) -> None:
        self.kv = kv

    def attend(self, q: Tensor, out: Tensor, lse: Tensor | None, options: AttentionOptions, ahead: bool) -> None:
        for index, span in self._active():
            first_position = span.length if ahead else span.length - span.tokens
            result = self._attend_stored(index, span, tokens_of(q, span), first_position, options)
            tokens_of(out, span).copy_(result.out)
            if lse is not None:
                tokens_of(lse, span).copy_(result.lse)

    def store(self, k: Tensor, v: Tensor, q: Tensor | None) -> None:
        for index, span in self._active():
            keys = SequenceRows(self.kv, index, span, "keys")
            if q is not None:
                keys.observe(tokens_of(q, span))
            keys.write(tokens_of(k, span))
            SequenceRows(self.kv, index, span, "values").write(tokens_of(v, span))

    def step(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, options: AttentionOptions) -> None:
        for index, span in self._active():
            queries, keys, values = tokens_of(q, span), tokens_of(k, span), tokens_of(v, span)
            result = self._attend_stored(index, span, queries, span.length, options)
            for first in range(0, span.tokens, KEYS_AT_ONCE):
                part = slice(first, first + KEYS_AT_ONCE)
                _accumulate(result, queries, span.length, keys[:, part], values[:, part], span.length + first, options)
            tokens_of(out, span).copy_(result.out)
        self.store(k, v, q)

    def _active(self) -> list[tuple[int, Span]]:
        return [(index, span) for index, span in enumerate(spans_of(self.kv)) if span.tokens]

    def _attend_stored(self, index: int, span: Span, q: Tensor, position: int, options: AttentionOptions) -> Partial:
        keys, values = SequenceRows(self.kv, index, span, "keys"), SequenceRows(self.kv, index, span, "values")
        result = Partial.of_sinks(q, self.kv.values.width, options.sinks)
        reach = min(options.window or position + 1, options.chunk or position + 1)
        for first in range(max(span.start, position + 1 - reach), span.length, KEYS_AT_ONCE):
            last = min(first + KEYS_AT_ONCE, span.length)
            _accumulate(result, q, position, keys.read(first, last), values.read(first, last), first, options)
        return result


def _accumulate(
    result: Partial, q: Tensor, query_position: int, k: Tensor, v: Tensor, key_position: int, options: AttentionOptions
) -> None:
    query_positions = query_position + torch.arange(q.shape[1], device=q.device)
    key_positions = key_position + torch.arange(k.shape[1], device=q.device)
    for first in range(0, q.shape[1], QUERIES_AT_ONCE):
        part = slice(first, first + QUERIES_AT_ONCE)
        seen = attend_rows(q[:, part], k, v, visibility(query_positions[part], key_positions, options), options)
        result.out[:, part], result.lse[:, part] = Partial(result.out[:, part], result.lse[:, part]).merge(seen)


def bind(kv: PagedKV) -> ReferenceKernels:
    return ReferenceKernels(kv)
