"""Which of the GPU's kernels serve a call: the fastest that passed their check on this card, or else the reference."""

import hashlib
from collections.abc import Hashable
from functools import cache, partial
from pathlib import Path

import torch
import triton
from torch import Tensor

from kvpack.backends.call import AttentionOptions, PagedKV, spans_of, tokens_of
from kvpack.backends.cuda import driver, nvrtc, program
from kvpack.backends.page_io import SequenceRows
from kvpack.backends.partial import Partial, attend_rows, visibility
from kvpack.backends.reference import ReferenceKernels
from kvpack.backends.triton.launches import decode_tokens
from kvpack.backends.triton.prepared import PreparedKernels
from kvpack.backends.triton.runner import INTERPRETED, card_of
from kvpack.backends.trust.checks import Bind
from kvpack.backends.trust.trial import PROMPT, Subject
from kvpack.backends.trust.verdicts import Machine, trusted
from kvpack.plumbing.notices import logger


class Fallback(ReferenceKernels):
    """The reference, with what the GPU's kernels offer beyond `Kernels`."""

    def attend_with_chunk(
        self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, options: AttentionOptions, lse: Tensor | None
    ) -> None:
        past = Partial.of_sinks(q, v.shape[3], None)
        self.attend(q, past.out, past.lse, options, ahead=True)
        for _, span in self._active():
            positions = span.length + torch.arange(span.tokens, device=q.device)
            queries, keys, values = (tokens_of(x, span) for x in (q, k, v))
            own = attend_rows(queries, keys, values, visibility(positions, positions, options), options)
            result = Partial(tokens_of(past.out, span), tokens_of(past.lse, span)).merge(own)
            tokens_of(out, span).copy_(result.out)
            if lse is not None:
                tokens_of(lse, span).copy_(result.lse)

    def unpack(self, index: int, first: int, last: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        span = spans_of(self.kv)[index]
        keys, values = SequenceRows(self.kv, index, span, "keys"), SequenceRows(self.kv, index, span, "values")
        return keys.read(first, last).to(dtype), values.read(first, last).to(dtype)


class Chooser:
    """For one cache. The group and the dtype are known only from a call, so its first call of each kind decides."""

    def __init__(self, kv: PagedKV) -> None:
        self.kv, self.device = kv, kv.sequences.device
        card_of(self.device)  # refuses before anything is written
        self._by_shape: dict[Hashable, PreparedKernels | Fallback] = {}
        self._by_name: dict[str | None, PreparedKernels | Fallback] = {}

    def kernels_for(self, rows: Tensor, has_queries: bool = True) -> PreparedKernels | Fallback:
        """`rows` is the call's queries, or else its keys."""
        batch, heads, tokens, _ = rows.shape
        count = decode_tokens(batch, tokens, self.kv.sequences.shape[0]) if has_queries else None
        return self.kernels_of(rows.dtype, heads if has_queries else 0, count or PROMPT)

    def kernels_of(self, dtype: torch.dtype, heads: int, tokens: int) -> PreparedKernels | Fallback:
        key = (dtype, heads, tokens)
        if (kernels := self._by_shape.get(key)) is None:
            subject = Subject.of(self.kv, dtype, heads // self.kv.keys.kv_heads, tokens)
            name = choice(subject, self.device, program.is_aligned(self.kv))
            if name not in self._by_name:
                self._by_name[name] = Fallback(self.kv) if name is None else PreparedKernels(self.kv, name == "cuda")
            kernels = self._by_shape[key] = self._by_name[name]
        return kernels


@cache
def choice(subject: Subject, device: torch.device, aligned: bool) -> str | None:
    if not needs_checks():
        return "triton"
    binds, machine = candidates(subject, device), dict(describe_card(device))
    if not aligned and "cuda" in binds:
        del binds["cuda"]
        machine["pages"] = "not aligned"
    name = trusted(subject, binds, device, machine)
    logger.debug("On %s, %s run on the %s kernels.", device, subject, name or "torch")
    return name


def needs_checks() -> bool:
    """The interpreter is what the tests have run."""
    return not INTERPRETED


def candidates(subject: Subject, device: torch.device) -> dict[str, Bind]:
    binds: dict[str, Bind] = {"triton": PreparedKernels}
    if why_not_cuda(subject, device) is None:
        binds["cuda"] = partial(PreparedKernels, with_cuda=True)
    return binds


def why_not_cuda(subject: Subject, device: torch.device) -> str | None:
    if card_of(device).capability is None:
        return "it runs on NVIDIA cards"
    if subject.tokens == PROMPT:
        return "it serves decode steps"
    if nvrtc.version() is None:
        return "NVRTC is not installed"
    return program.why_not(subject.format, subject.key_dim, subject.value_dim)


@cache
def describe_card(device: torch.device) -> Machine:
    card, amd = torch.cuda.get_device_properties(device), bool(torch.version.hip)
    return {
        "card": card.name,
        "architecture": card.gcnArchName if amd else f"sm_{card.major}{card.minor}",
        "processors": str(card.multi_processor_count),
        "driver": f"ROCm {torch.version.hip}" if amd else driver.version(),
        "torch": str(torch.__version__),
        "triton": triton.__version__,
        "nvrtc": None if amd else nvrtc.version(),
        "kernels": source_digest(),
    }


def source_digest() -> str:
    """Of the kernels, their checks and the codecs whose constants they take."""
    package, digest = Path(__file__).parents[2], hashlib.sha256()
    for folder in ("backends/triton", "backends/cuda", "backends/trust", "codecs"):
        for path in sorted(path for path in (package / folder).rglob("*") if path.suffix in (".py", ".cuh")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
