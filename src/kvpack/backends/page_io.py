"""Reads and writes one sequence's rows through the torch codecs."""

from dataclasses import replace

import torch
from torch import Tensor

from kvpack.backends.call import PagedKV, Pool, Span, tokens_of
from kvpack.codecs.base import PageContext
from kvpack.codecs.statistics import (
    channel_balance,
    finite_or_zero,
    fold_moment,
    observed_queries,
    page_means,
    unfold_moment,
)
from kvpack.methods.pages import PAGE_TOKENS, RING_TOKENS, SINK_TOKENS, Side, pages_for

# Bounds the scratch memory of a call, whatever the context.
PAGES_AT_ONCE = 32
# The peaks of the rows that suit float16. Scores feel a key's absolute error, which reaches 1/16 at its limit.
SMALLEST_PEAK, LARGEST_PEAK = 2.0**-14, {"keys": 256.0, "values": 65504.0}


def narrowed(chunk: Tensor, pool: Pool, side: Side, spans: list[Span]) -> Tensor:
    """In the dtype of the exact rows, so that a page's bytes do not depend on whether its tokens waited there."""
    if pool.exact is None or pool.exact.dtype == chunk.dtype:
        return chunk
    for span in spans:
        peaks = finite_or_zero(tokens_of(chunk, span)).abs().amax(-1)
        if ((peaks > LARGEST_PEAK[side]) | ((peaks > 0) & (peaks < SMALLEST_PEAK))).any():
            raise OverflowError("A new key or value does not suit exact rows of float16.")
    return chunk.to(pool.exact.dtype)


def exact_row_indices(first: int, last: int, device: torch.device) -> Tensor:
    positions = torch.arange(first, last, device=device)
    return torch.where(positions < SINK_TOKENS, positions, SINK_TOKENS + positions % RING_TOKENS)


class SequenceRows:
    """The keys or the values of one sequence. Rows are [kv_heads, tokens, width]."""

    def __init__(self, kv: PagedKV, index: int, span: Span, side: Side) -> None:
        self.kv, self.span, self.side = kv, span, side
        self.pool: Pool = kv.keys if side == "keys" else kv.values
        self.blocks = kv.block_table[index].long()
        self.device = self.pool.pages.device
        self.exact = None if self.pool.exact is None else self.pool.exact[span.slot]
        self.offsets = kv.key_offsets[span.slot] if side == "keys" and kv.key_offsets is not None else None
        self.coded = span.length if self.exact is None else span.sealed

    def read(self, first: int, last: int) -> Tensor:
        """The stored tokens in [first, last) as attention sees them, in float32."""
        shape = (self.pool.kv_heads, last - first, self.pool.width)
        rows = torch.empty(shape, dtype=torch.float32, device=self.device)
        coded_end = max(min(last, self.coded), first)
        if first < coded_end:
            pages = range(first // PAGE_TOKENS, pages_for(coded_end))
            decoded = self.pool.method.decode(self._load(pages), self._context(pages))
            if self.offsets is not None:
                decoded = decoded + self.offsets[:, pages.start : pages.stop, None]
            rows[:, : coded_end - first] = decoded.flatten(1, 2)[:, first % PAGE_TOKENS :][:, : coded_end - first]
        if self.exact is not None:
            for begin, end in ((first, min(last, SINK_TOKENS)), (coded_end, last)):
                if begin < end:
                    rows[:, begin - first : end - first] = self.exact[:, exact_row_indices(begin, end, self.device)]
        return rows

    def observe(self, queries: Tensor) -> None:
        """Add a chunk's queries [heads, tokens, width] to the moment."""
        if self.kv.moment is not None and self.kv.frozen is None:
            moment = self.kv.moment[self.span.slot]
            seen = observed_queries(queries, self.span.length).float().unflatten(0, (len(moment), -1)).flatten(1, 2)
            moment += fold_moment(seen.mT @ seen)

    def write(self, chunk: Tensor) -> None:
        span = self.span
        end = span.length + span.tokens
        position, code_to = self.coded, end if self.exact is None else span.seal_to
        if self.exact is not None and self.kv.encodes_when_full:
            position, code_to = max(position, span.length - span.length % PAGE_TOKENS), end - end % PAGE_TOKENS
        if self.side == "keys" and code_to > position and self.kv.frozen is None:
            self._set_balance(chunk)

        while position < code_to:
            # A page that already holds tokens is extended on its own.
            page_count = 1 if position % PAGE_TOKENS else PAGES_AT_ONCE
            stop = min((position // PAGE_TOKENS + page_count) * PAGE_TOKENS, code_to)
            self._encode(position, self._unencoded(position, stop, chunk))
            position = stop

        if self.exact is not None:
            for first, last in ((span.length, min(end, SINK_TOKENS)), (max(span.length, end - RING_TOKENS), end)):
                if first < last:
                    rows = chunk[:, first - span.length : last - span.length]
                    self.exact[:, exact_row_indices(first, last, self.device)] = rows

    def rebalance(self, head: int, balance: Tensor) -> None:
        """Give one head's running statistics a new balance [width], and round its sealed keys again for that."""
        assert self.kv.balance is not None
        method, own, end = self.pool.method, slice(head, head + 1), pages_for(self.span.sealed)
        place = own, slice(None)
        if method.head_bits:
            sizes = [method.for_heads(slice(h, h + 1)).page_bytes(self.pool.width, "keys") for h in range(head + 1)]
            place = slice(None), slice(sum(sizes[:-1]), sum(sizes))
        for first in range(self.span.start // PAGE_TOKENS, end, PAGES_AT_ONCE):
            pages = range(first, min(first + PAGES_AT_ONCE, end))
            context = self._encoding_context(pages).for_heads(own)
            rows = method.for_heads(own).decode(self._load(pages)[place[0], :, place[1]].contiguous(), context)
            encoded = method.for_heads(own).encode(rows, replace(context, balance=balance.view(1, 1, 1, -1)))
            self.pool.pages[self.blocks[pages.start : pages.stop], place[0], place[1]] = encoded.transpose(0, 1)
        self.kv.balance[self.span.slot, head] = balance

    def _unencoded(self, first: int, last: int, chunk: Tensor) -> Tensor:
        """Tokens that are still in the exact rows or in the new chunk."""
        length = self.span.length
        new = chunk[:, max(first - length, 0) : max(last - length, 0)].float()
        return torch.cat([self.read(first, min(last, length)), new], 1) if first < length else new

    def _set_balance(self, chunk: Tensor) -> None:
        span, width = self.span, self.pool.width
        if self.kv.balance is None or self.kv.balance[span.slot].all():
            return
        if span.length + span.tokens < RING_TOKENS:
            raise ValueError("To encode a page before token 128, the statistics must be frozen or the balance set.")
        if self.kv.moment is None:
            moment = self.kv.balance.new_zeros(self.pool.kv_heads, width, width)
        else:
            moment = unfold_moment(self.kv.moment[span.slot], width)
        held, fitted = self.kv.balance[span.slot], channel_balance(self._unencoded(0, RING_TOKENS, chunk), moment)
        held.copy_(torch.where(held.all(-1, keepdim=True), held, fitted))  # some heads' may have been set beforehand

    def _encode(self, first: int, rows: Tensor) -> None:
        last, kept = first + rows.shape[1], first % PAGE_TOKENS
        pages = range(first // PAGE_TOKENS, pages_for(last))
        rows = torch.nn.functional.pad(rows, (0, 0, kept, -last % PAGE_TOKENS)).unflatten(1, (-1, PAGE_TOKENS))
        method, context = self.pool.method, self._encoding_context(pages)
        if self.offsets is not None:
            offsets = self.offsets[:, pages.start : pages.stop, None]
            rows = rows - (offsets if kept else offsets.copy_(page_means(rows, context.positions)))
        encoded = method.extend(self._load(pages), kept, rows, context) if kept else method.encode(rows, context)
        expected = (self.pool.pages.shape[1], len(pages), self.pool.pages.shape[2])
        if encoded.dtype != torch.uint8 or encoded.shape != expected:
            raise ValueError(
                f"The KV cache method '{method.name}' encoded pages as {encoded.dtype} {tuple(encoded.shape)}, "
                f"but its page_bytes() calls for torch.uint8 {expected}."
            )
        self.pool.pages[self.blocks[pages.start : pages.stop]] = encoded.transpose(0, 1)

    def _load(self, pages: range) -> Tensor:
        return self.pool.pages[self.blocks[pages.start : pages.stop]].transpose(0, 1).contiguous()

    def _encoding_context(self, pages: range) -> PageContext:
        context = self._context(pages)
        if self.side == "keys" and self.kv.frozen is not None:
            return replace(context, shaping=self.kv.frozen.shaping)
        if self.side == "keys" and self.kv.moment is not None:
            return replace(context, query_moment=unfold_moment(self.kv.moment[self.span.slot], self.pool.width))
        return context

    def _context(self, pages: range) -> PageContext:
        positions = torch.arange(pages.start * PAGE_TOKENS, pages.stop * PAGE_TOKENS, device=self.device)
        balance = None
        if self.side == "keys" and self.kv.frozen is not None:
            balance = self.kv.frozen.balance
        elif self.side == "keys" and self.kv.balance is not None:
            balance = self.kv.balance[self.span.slot]
        return PageContext(
            layer=self.kv.layer,
            side=self.side,
            width=self.pool.width,
            positions=positions.view(-1, PAGE_TOKENS),
            scale=self.pool.scale.view(-1, 1, 1, 1),
            balance=None if balance is None else balance[:, None, None],
        )
