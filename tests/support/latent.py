"""Latent and sparse attention through the raw call shape, against float64 on the stored values."""

from dataclasses import replace

import torch

from kvpack.backends import reference
from kvpack.backends.call import AttentionOptions
from support.paged import PLAIN, Rig, relative_error

OPTIONS = {
    "window": AttentionOptions(window=150),
    "chunk": AttentionOptions(chunk=96),
    "softcap": AttentionOptions(scale=0.3, softcap=4.0),
    "sinks": AttentionOptions(sinks=torch.linspace(-1, 7, 20)),
}


class LatentRig(Rig):
    """Filled by the codecs with rows that share an offset and differ by channel, and then handed to `bind`."""

    def __init__(self, bind, name, lengths, widths=(64, 16), *, kv_heads=None, dtype=torch.float32):
        """With `kv_heads`, the pools are ordinary keys and values."""
        self.heads, self.widths, room = kv_heads or 1, widths, max(lengths) + 192
        super().__init__(
            reference.bind,
            name,
            self.heads,
            widths[0],
            room,
            sequences=len(lengths),
            value_width=widths[1],
            dtype=dtype,
        )
        self.kv = replace(self.kv, latent=not kv_heads, moment=None)
        self.sizes, self.offset = 0.5 + torch.rand(widths[0]), torch.randn(widths[0])
        self.store(*self.rows(lengths))
        self.bind = bind

    def rows(self, counts):
        keys = [torch.randn(self.heads, count, self.widths[0]) * self.sizes + self.offset for count in counts]
        values = [torch.randn(self.heads, count, self.widths[1]) for count in counts]
        return [[rows.to(self.dtype) for rows in side] for side in (keys, values)]

    def queries(self, heads, counts, spread=1.0):
        width = sum(self.widths) if self.kv.latent else self.widths[0]
        return [(spread * torch.randn(heads, count, width)).to(self.dtype) for count in counts]

    def check_step(self, queries, allowed, options=PLAIN, selected=None):
        """`selected` has a [tokens, count] for each sequence."""
        keys, values = self.rows([q.shape[1] for q in queries])
        before = [(self.stored(index), span) for index, span in enumerate(self.spans)]
        kernels, out = self.describe(queries, writing=True), self._output(queries)
        kernels.step(*map(self._join, (queries, keys, values)), out, options, _join_selected(selected))
        self._commit()
        for index, (got, ((k, v), span)) in enumerate(zip(self._split(out, queries), before, strict=True)):
            k, v = torch.cat([k, keys[index]], 1), torch.cat([v, values[index]], 1)
            wanted, _ = self._exact(queries[index], k, v, span, span.length, options, selected and selected[index])
            assert torch.equal(got, wanted.float()) or relative_error(got, wanted) < allowed
        assert self.canaries_are_whole()

    def check_attend(self, queries, allowed, options=PLAIN, selected=None, ahead=False):
        kernels, out = self.describe(queries, writing=False), self._output(queries)
        lse = torch.full(out.shape[:3], torch.nan)
        kernels.attend(self._join(queries), out, lse, options, ahead, _join_selected(selected))
        for index, (span, q) in enumerate(zip(self.spans, queries, strict=True)):
            first = span.length if ahead else span.length - span.tokens
            wanted, wanted_lse = self._exact(q, *self.stored(index), span, first, options, selected and selected[index])
            got = self._split(out, queries)[index]
            assert torch.equal(got, wanted.float()) or relative_error(got, wanted) < allowed
            got_lse = self._split(lse, queries)[index].double()
            torch.testing.assert_close(got_lse, wanted_lse, atol=2 * allowed, rtol=allowed / 4)

    def _output(self, queries):
        return torch.full((*self._join(queries).shape[:3], self.widths[0 if self.kv.latent else 1]), torch.nan)

    def _exact(self, q, k, v, span, first_position, options, selected):
        """Written apart from the product."""
        k, v = (torch.cat([k, v], -1), k) if self.kv.latent else (k, v)
        k, v = (x.double()[0] if len(x) == 1 else x.double().repeat_interleave(len(q) // len(x), 0) for x in (k, v))
        scores = q.double() @ k.mT * (options.scale or q.shape[-1] ** -0.5)
        if options.softcap:
            scores = options.softcap * torch.tanh(scores / options.softcap)
        for row in range(q.shape[1]):
            end = first_position + row + 1
            oldest = max(span.start, end - (options.window or end), end - 1 - (end - 1) % (options.chunk or 2**31))
            scores[:, row, :oldest] = scores[:, row, end:] = -torch.inf
            if selected is not None:
                scores[:, row, ~torch.isin(torch.arange(k.shape[-2]), selected[row])] = -torch.inf
        lse = scores.logsumexp(-1)
        if options.sinks is not None:
            lse = torch.logaddexp(lse, options.sinks.double()[:, None])
        return (scores - lse[..., None]).exp().nan_to_num() @ v, lse


def random_selection(lengths, counts, entries):
    """Some entries are negative, and some lie past what their query sees."""
    return [
        torch.stack([torch.randperm(max(length + count + 30, entries))[:entries] - 10 for _ in range(count)]).int()
        for length, count in zip(lengths, counts, strict=True)
    ]


def _join_selected(selected):
    return None if selected is None else torch.cat(selected)[None]
