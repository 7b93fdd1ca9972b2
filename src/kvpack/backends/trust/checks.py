"""Runs a backend's kernels beside the torch reference, which always computes on the CPU, and times them."""

import time
from collections.abc import Callable

import torch
from torch import Tensor

from kvpack.backends import reference
from kvpack.backends.call import AttentionOptions, FrozenStatistics, Kernels, PagedKV, Span
from kvpack.backends.page_io import SequenceRows
from kvpack.backends.prompt import Unpacking, attend_prompt, is_plain_prompt
from kvpack.backends.trust.trial import Subject, copied, empty_cache, set_spans
from kvpack.codecs.statistics import HeadStatistics, freeze
from kvpack.methods.pages import PAGE_TOKENS, RING_TOKENS, Side

Bind = Callable[[PagedKV], Kernels]

CPU = torch.device("cpu")
SIDES: tuple[Side, Side] = ("keys", "values")
# The longer sequence ends here: enough for several splits, and on the boundary that seals a page.
END = 11 * PAGE_TOKENS
# Kernels that round their queries to 8 bits come to half of this. A wrong index or code errs by far more.
ALLOWED_ERROR = 0.025
# Ties may round either way, so written pages are judged by their error, as a multiple of the reference's.
ALLOWED_WRITE_RATIO = 1.15
TIMED_BYTES, TIMED_SEQUENCES, TIMED_CALLS = 2**28, 16, 10


class Mismatch(Exception):
    pass


class Check:
    """One call's inputs and what the reference makes of them, for any number of candidates."""

    def __init__(self, subject: Subject) -> None:
        self.subject, tokens = subject, subject.tokens
        # The second sequence seals its first page, which sets a running balance. In a prompt it is also padded.
        self.counts = [tokens, min(tokens, RING_TOKENS + 5)]
        self.lengths = [END - tokens, max(RING_TOKENS - tokens, 0)]
        self.rows = q, k, v = _random_rows(subject)
        frozen = None
        if subject.statistics == "frozen":
            seen = HeadStatistics()
            seen.add(q[0], k[0])
            frozen = FrozenStatistics(*freeze(seen.balance(), seen.query_moment()))
        self.before = empty_cache(subject, 2, END, CPU, frozen)
        set_spans(self.before, [0, 0], self.lengths, END)
        reference.bind(self.before).store(k, v, q if subject.group else None)
        self.spans = set_spans(self.before, self.lengths, self.counts, tokens)
        self.chunk = [
            torch.stack([x[row, :, at : at + tokens] for row, at in enumerate(self.lengths)]) for x in self.rows
        ]
        self.wanted, self.wanted_write_errors = self._run(reference.bind, CPU)

    def error_of(self, bind: Bind, device: torch.device) -> float:
        """The largest relative error of any head's output. Raises `Mismatch` if anything is off."""
        results, write_errors = self._run(bind, device)
        errors = {name: _largest_error(results[name], wanted) for name, wanted in self.wanted.items()}
        for name, error in errors.items():
            if not error <= ALLOWED_ERROR:
                raise Mismatch(f"its {name} is off by {error:.1%}, where {ALLOWED_ERROR:.1%} is allowed")
        for side, error in write_errors.items():
            if not error <= ALLOWED_WRITE_RATIO * (wanted := self.wanted_write_errors[side]) + 1e-6:
                raise Mismatch(f"the {side} that it stored are off by {error:.2%}, and the reference's by {wanted:.2%}")
        return max(errors.values(), default=0.0)

    def _run(self, bind: Bind, device: torch.device) -> tuple[dict[str, Tensor], dict[str, float]]:
        kv, (q, k, v), results = copied(self.before, device), (x.to(device) for x in self.chunk), {}
        kernels, plain = bind(kv), AttentionOptions()
        if self.subject.group:
            sinks = torch.linspace(-1, 3, q.shape[1], dtype=torch.float32, device=device)
            limited = AttentionOptions(window=END // 2, softcap=5.0, sinks=sinks)
            out, past = (q.new_zeros(*q.shape[:3], v.shape[3]) for _ in range(2))
            lse = torch.zeros(q.shape[:3], dtype=torch.float32, device=device)
            kernels.attend(q, past, lse, limited, True)
            results = {
                "step": out,
                "attention with a window, a cap and sinks": past,
                "softmax's sum": lse.exp()[..., None],
            }
            if is_plain_prompt(self.chunk[0], self.chunk[2], self.spans, plain):
                fused = is_plain_prompt(q, v, self.spans, plain)
                results["prompt"] = attend_prompt(kernels, self.spans, q, k, v, plain, None) if fused else out
            kernels.step(q, k, v, out, plain)
        else:
            if isinstance(kernels, Unpacking):
                self._check_unpacking(kernels)
            kernels.store(k, v, None)
        return {name: result.cpu() for name, result in results.items()}, self._write_errors(copied(kv, CPU))

    def _check_unpacking(self, kernels: Unpacking) -> None:
        rows = kernels.unpack(0, 1, self.lengths[0], self.subject.dtype)
        for side, got in zip(SIDES, rows, strict=True):
            wanted = SequenceRows(self.before, 0, self.spans[0], side).read(1, self.lengths[0])
            if not (error := _mean_error(got.cpu(), wanted)) <= ALLOWED_ERROR:
                raise Mismatch(f"the {side} that it unpacked are off by {error:.1%}")

    def _write_errors(self, kv: PagedKV) -> dict[str, float]:
        """Of the tokens that this call encoded or added. Keys count as queries see them, which shows the shaping."""
        (q, k, v), errors = (x.float() for x in self.rows), {"keys": 0.0, "values": 0.0}
        for row, span in enumerate(self.spans):
            first, end = span.sealed, span.length + span.tokens
            after = Span(span.slot, 0, end, span.seal_to, span.seal_to, 0, 0)
            keys, values = (SequenceRows(kv, row, after, side).read(first, end) for side in SIDES)
            queries = q[row, :, :PAGE_TOKENS].reshape(len(keys), -1, q.shape[3]).mT
            errors["keys"] += _mean_error(keys @ queries, k[row, :, first:end] @ queries) / len(self.spans)
            errors["values"] += _mean_error(values, v[row, :, first:end]) / len(self.spans)
        return errors


def seconds_per_call(bind: Bind, subject: Subject, device: torch.device) -> float:
    """Of attention over a cache that outgrows the card's own. The pages are zeros, which take as long as any."""
    size = min(TIMED_BYTES, torch.cuda.mem_get_info(device)[0] // 8) if device.type == "cuda" else 0
    block_bytes = subject.format.block_bytes(subject.kv_heads, subject.key_dim, subject.value_dim)
    length = max(size // block_bytes // TIMED_SEQUENCES, 4) * PAGE_TOKENS
    kv = empty_cache(subject, TIMED_SEQUENCES, length, device)
    set_spans(kv, [length] * TIMED_SEQUENCES, [subject.tokens] * TIMED_SEQUENCES, subject.tokens)
    shape = (TIMED_SEQUENCES, subject.kv_heads * subject.group, subject.tokens)
    q, out = (
        torch.ones(*shape, width, dtype=subject.dtype, device=device) for width in (kv.keys.width, kv.values.width)
    )
    kernels, rounds = bind(kv), []
    for _ in range(3):  # the first one may compile
        start = time.perf_counter()
        for _ in range(TIMED_CALLS):
            kernels.attend(q, out, None, AttentionOptions(), True)
        out[0, 0, 0, 0].item()  # waits for the device
        rounds.append((time.perf_counter() - start) / TIMED_CALLS)
    return min(rounds)


def _random_rows(subject: Subject) -> list[Tensor]:
    """Queries, keys and values [2, heads, END, width], with the uneven channels and the offsets of real ones."""
    generator = torch.Generator().manual_seed(0)  # the caller's own random numbers must not change

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device=CPU)

    heads, width, group = subject.kv_heads, subject.key_dim, max(subject.group, 1)
    directions = noise(heads, 8, width).repeat_interleave(group, 0)
    q = noise(2, heads * group, END, 8) @ directions / 3 + noise(2, heads * group, END, width) / 2
    k = noise(2, heads, END, width) * (noise(width) / 3).exp() + noise(heads, 1, width) / 2
    v = noise(2, heads, END, subject.value_dim) * (noise(END, 1) / 2).exp()
    return [x.to(subject.dtype) for x in (q, k, v)]


def _head_errors(got: Tensor, wanted: Tensor, head_axis: int) -> Tensor:
    got, wanted = (x.double().transpose(0, head_axis).flatten(1) for x in (got, wanted))
    return (got - wanted).norm(dim=1) / wanted.norm(dim=1)


def _largest_error(got: Tensor, wanted: Tensor) -> float:
    return float(_head_errors(got, wanted, 1).max())


def _mean_error(got: Tensor, wanted: Tensor) -> float:
    return float(_head_errors(got, wanted, 0).mean())
