"""Runs a backend's kernels beside the torch reference, which always computes on the CPU."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from kvpack.backends import reference
from kvpack.backends.call import AttentionOptions, PagedKV, Span
from kvpack.backends.page_io import SequenceRows
from kvpack.backends.prompt import Unpacking
from kvpack.backends.trust.trial import PROMPT, Bind, Subject, copied, empty_cache, spans_for
from kvpack.codecs.statistics import HeadStatistics, freeze
from kvpack.methods.pages import PAGE_TOKENS, RING_TOKENS, Side

CPU = torch.device("cpu")
SIDES: tuple[Side, Side] = ("keys", "values")
# The longer sequence ends here, where a page is sealed. A server's has more splits than are merged in one turn.
END, SERVED_END = 7 * PAGE_TOKENS, 40 * PAGE_TOKENS
IDLE_ROWS = 8  # as pad a server's captured batch
# Kernels that round their queries to 8 bits come to half of this. A wrong index or code errs by far more.
ALLOWED_ERROR = 0.025
# Ties may round either way, so written pages are judged by their error, as a multiple of the reference's.
ALLOWED_WRITE_RATIO = 1.15


class Mismatch(Exception):
    pass


class Check:
    """One call's inputs and what the reference makes of them, for any number of candidates.

    It is a padded batch or, if `served`, what an engine brings: a long context, idle rows, a ragged list where the kind
    allows one, and pages that are encoded as they fill.
    """

    def __init__(self, subject: Subject, served: bool) -> None:
        self.subject, self.end = subject, SERVED_END if served else END
        fewest, most, idle = subject.tokens[0], subject.tokens[-1], [0] * IDLE_ROWS * served
        # The last sequence seals its first page, which sets a running balance.
        lengths, counts = [self.end - most, *idle, max(RING_TOKENS - fewest, 0)], [most, *idle, fewest]
        ends = [length + count for length, count in zip(lengths, counts, strict=True)]
        q, k, v = _random_rows(subject, PAGE_TOKENS + sum(counts), sum(ends))
        self.earlier_queries, *queries = q.split([PAGE_TOKENS, *counts], 1)
        self.rows = k.split(ends, 1), v.split(ends, 1)

        when_full = served and subject.statistics == "frozen"
        self.before = replace(empty_cache(subject, len(ends), self.end, CPU), encodes_when_full=when_full)
        self._fill(lengths)
        ragged = served and (fewest == 1 or subject.tokens == PROMPT)
        self.spans = spans_for(lengths, counts, None if ragged else most)
        self.before.sequences.copy_(torch.tensor(self.spans))
        new = ([rows[:, length:] for rows, length in zip(side, lengths, strict=True)] for side in self.rows)
        self.chunk = [_joined(parts, None if ragged else most) for parts in (queries, *new)]
        self.wanted, self.wanted_write_errors = self._run(reference.bind, CPU)

    def error_of(self, bind: Bind, device: torch.device) -> float:
        """The largest relative error of any head's output. Raises `Mismatch` if anything is off."""
        results, write_errors = self._run(bind, device)
        errors = {name: float(_head_errors(got, self.wanted[name]).max()) for name, got in results.items()}
        for name, error in errors.items():
            if not error <= ALLOWED_ERROR:
                raise Mismatch(f"its {name} is off by {error:.1%}, where {ALLOWED_ERROR:.1%} is allowed")
        for side, error in write_errors.items():
            if not error <= ALLOWED_WRITE_RATIO * (wanted := self.wanted_write_errors[side]) + 1e-6:
                raise Mismatch(f"the {side} that it stored are off by {error:.2%}, and the reference's by {wanted:.2%}")
        return max(errors.values(), default=0.0)

    def _fill(self, lengths: list[int]) -> None:
        """Shaping is slow in torch, so the statistics learn of the queries only when the past is stored."""
        kv, spans, seen = self.before, spans_for([0] * len(lengths), lengths, None), HeadStatistics()
        queries = self.earlier_queries[..., : self.subject.key_dim]
        seen.add(queries, self.rows[0][0])
        balance, shaping = freeze(seen.balance(), seen.query_moment())
        if kv.frozen is not None:
            kv.frozen.balance.copy_(balance)
        for index, span in enumerate(spans):
            for side, rows in zip(SIDES, self.rows, strict=True):
                SequenceRows(kv, index, span, side).write(rows[index][:, : span.tokens])
            SequenceRows(kv, index, span, "keys").observe(queries)
        if kv.frozen is not None and not kv.latent:
            kv.frozen.shaping.copy_(shaping)

    def _run(self, bind: Bind, device: torch.device) -> tuple[dict[str, Tensor], dict[str, float]]:
        kv, (q, k, v), results = copied(self.before, device), (x.to(device) for x in self.chunk), {}
        kernels = bind(kv)
        if self.subject.group:
            sinks = torch.linspace(-1, 3, q.shape[1], dtype=torch.float32, device=device)
            out = q.new_zeros(*q.shape[:3], self.subject.widths[3])
            # A prompt's past is merged with torch's attention in float32, which is another compiled kernel.
            past = torch.zeros_like(out, dtype=torch.float32 if self.subject.tokens == PROMPT else None)
            lse = q.new_zeros(q.shape[:3], dtype=torch.float32)
            kernels.attend(q, past, lse, AttentionOptions(window=END // 2, softcap=5.0, sinks=sinks), True)
            kernels.step(q, k, v, out, AttentionOptions())
            results = {"attention with a window, a cap and sinks": past, "softmax's sum": lse.exp(), "step": out}
        else:
            if isinstance(kernels, Unpacking) and not kv.latent:
                self._check_unpacking(kernels)
            kernels.store(k, v, q)
        by_head = {name: result.cpu().transpose(0, 1) for name, result in results.items()}
        return by_head, self._write_errors(copied(kv, CPU))

    def _check_unpacking(self, kernels: Unpacking) -> None:
        span = self.spans[0]
        for side, got in zip(SIDES, kernels.unpack(0, 1, span.length, self.subject.dtype), strict=True):
            wanted = SequenceRows(self.before, 0, span, side).read(1, span.length)
            if not (error := float(_head_errors(got.cpu(), wanted).max())) <= ALLOWED_ERROR:
                raise Mismatch(f"the {side} that it unpacked are off by {error:.1%}")

    def _write_errors(self, kv: PagedKV) -> dict[str, float]:
        """Of the tokens that this call encoded or added. Keys count as queries see them, which shows the shaping."""
        width, errors = self.subject.key_dim, {"keys": 0.0, "values": 0.0}
        queries = self.earlier_queries[..., :width].float().reshape(kv.keys.kv_heads, -1, width).mT
        for index in (0, len(self.spans) - 1):
            span = self.spans[index]
            first, coded, end = span.sealed, span.seal_to, span.length + span.tokens
            if kv.encodes_when_full:
                first, coded = span.length - span.length % PAGE_TOKENS, end - end % PAGE_TOKENS
            after = Span(span.slot, 0, end, coded, coded, 0, 0)
            for side, rows in zip(SIDES, self.rows, strict=True):
                pair = SequenceRows(kv, index, after, side).read(first, end), rows[index][:, first:].float()
                errors[side] += float(_head_errors(*(x @ queries if side == "keys" else x for x in pair)).mean()) / 2
        return errors


def _random_rows(subject: Subject, queries: int, tokens: int) -> list[Tensor]:
    """Queries, keys and values [heads, count, width], with the uneven channels and the offsets of real ones."""
    generator = torch.Generator().manual_seed(0)  # the caller's own random numbers must not change

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device=CPU)

    heads, group, (query_dim, width, value_dim, _) = subject.kv_heads, subject.group or 2, subject.widths
    directions = noise(heads, 8, query_dim).repeat_interleave(group, 0)
    q = noise(heads * group, queries, 8) @ directions / 3 + noise(heads * group, queries, query_dim) / 2
    k = noise(heads, tokens, width) * (noise(width) / 3).exp() + noise(heads, 1, width) / 2
    v = noise(heads, tokens, value_dim) * (noise(tokens, 1) / 2).exp()
    return [x.to(subject.dtype) for x in (q, k, v)]


def _joined(parts: list[Tensor], row_tokens: int | None) -> Tensor:
    if row_tokens is None:
        return torch.cat(parts, 1)[None]
    return torch.stack([pad(part, (0, 0, 0, row_tokens - part.shape[1])) for part in parts])


def _head_errors(got: Tensor, wanted: Tensor) -> Tensor:
    got, wanted = got.double().flatten(1), wanted.double().flatten(1)
    return (got - wanted).norm(dim=1) / wanted.norm(dim=1)
