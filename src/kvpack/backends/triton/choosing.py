"""Which of the GPU's kernels serve a call: the fastest that passed their check on this card, or else the reference."""

import hashlib
import os
from collections.abc import Callable, Hashable
from functools import cache, partial
from pathlib import Path

import torch
import triton
from torch import Tensor

from kvpack.backends.call import PagedKV, spans_of
from kvpack.backends.cuda import driver, nvrtc, program
from kvpack.backends.page_io import SequenceRows
from kvpack.backends.reference import ReferenceKernels
from kvpack.backends.triton.launches import decode_kinds, decode_tokens
from kvpack.backends.triton.prepared import PreparedKernels
from kvpack.backends.triton.runner import INTERPRETED, card_of
from kvpack.backends.trust.trial import PROMPT, Bind, Subject, rehearse
from kvpack.backends.trust.verdicts import Machine, trusted
from kvpack.plumbing.notices import logger

SETTING = "KVPACK_GPU_KERNELS"


class Fallback(ReferenceKernels):
    """The reference, with what the GPU's kernels offer beyond `Kernels`."""

    def unpack(self, index: int, first: int, last: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        span = spans_of(self.kv)[index]
        keys, values = SequenceRows(self.kv, index, span, "keys"), SequenceRows(self.kv, index, span, "values")
        return keys.read(first, last).to(dtype), values.read(first, last).to(dtype)


Chosen = PreparedKernels | Fallback


class Chooser:
    """For one cache. The group and the dtype are known only from a call, so its first call of each kind decides."""

    def __init__(self, kv: PagedKV) -> None:
        self.kv, self.device = kv, kv.sequences.device
        self.card = card_of(self.device)  # refuses before anything is written
        self._chosen: dict[Hashable, Chosen] = {}

    def attending(self, q: Tensor) -> Chosen:
        batch, heads, tokens, _ = q.shape
        return self._kernels(q.dtype, heads, decode_tokens(batch, tokens, self.kv.sequences.shape[0]))

    def writing(self, dtype: torch.dtype) -> Chosen:
        return self._kernels(dtype, 0, None)

    def warm_up(self, heads: int, dtype: torch.dtype) -> bool:
        group = heads // self.kv.keys.kv_heads
        steps = [Subject.of(self.kv, dtype, group, tokens) for tokens in decode_kinds(self.card, self.kv, dtype, group)]
        for subject in (*steps, *(Subject.of(self.kv, dtype, each, PROMPT) for each in (group, 0))):
            rehearse(self._bind(subject), self.kv, subject)
        return Fallback not in map(self._bind, steps)

    def _kernels(self, dtype: torch.dtype, heads: int, count: int | None) -> Chosen:
        if (kernels := self._chosen.get(key := (dtype, heads, count))) is None:
            group = heads // self.kv.keys.kv_heads
            tokens = next((each for each in decode_kinds(self.card, self.kv, dtype, group) if count in each), PROMPT)
            kernels = self._chosen[key] = self._bind(Subject.of(self.kv, dtype, group, tokens))(self.kv)
        return kernels

    def _bind(self, subject: Subject) -> Callable[[PagedKV], Chosen]:
        return BINDS[choice(subject, self.device, program.is_aligned(self.kv))]


BINDS: dict[str | None, Callable[[PagedKV], Chosen]] = {
    "triton": PreparedKernels,
    "cuda": partial(PreparedKernels, with_cuda=True),
    None: Fallback,
}


@cache
def choice(subject: Subject, device: torch.device, aligned: bool) -> str | None:
    if not needs_checks():
        return "triton"
    name = trusted(subject, candidates(subject, device, aligned), device, describe_card(device))
    logger.debug("On %s, %s run on the %s kernels.", device, subject, name or "torch")
    return name


def needs_checks() -> bool:
    """The interpreter is what the tests have run."""
    return not INTERPRETED


def candidates(subject: Subject, device: torch.device, aligned: bool = True) -> dict[str, Bind]:
    asked = os.environ.get(SETTING, "").strip().lower() or "auto"
    if asked not in ("auto", "triton", "cuda"):
        raise ValueError(f"{SETTING} is '{os.environ[SETTING]}'. Use auto, triton or cuda.")
    able = ["triton", "cuda"] if aligned and why_not_cuda(subject, device) is None else ["triton"]
    return {name: BINDS[name] for name in ([asked] if asked in able else able)}


def why_not_cuda(subject: Subject, device: torch.device) -> str | None:
    if card_of(device).capability is None:
        return "it runs on NVIDIA cards"
    if subject.tokens == PROMPT or subject.latent:
        return "it serves decode steps over keys and values"
    if nvrtc.version() is None:
        return "NVRTC is not installed"
    return program.why_not(subject.format, subject.key_dim, subject.value_dim)


@cache
def describe_card(device: torch.device) -> Machine:
    software = {"torch": str(torch.__version__), "triton": triton.__version__, "kernels": source_digest()}
    if INTERPRETED:
        return {"architecture": "interpreted", **software}
    card, amd = torch.cuda.get_device_properties(device), bool(torch.version.hip)
    return {
        "card": card.name,
        "architecture": card.gcnArchName if amd else f"sm_{card.major}{card.minor}",
        "processors": str(card.multi_processor_count),
        "driver": f"ROCm {torch.version.hip}" if amd else driver.version(),
        "nvrtc": None if amd else nvrtc.version(),
        **software,
    }


def source_digest() -> str:
    """Of the kernels, their checks and the codecs whose constants they take."""
    package, digest = Path(__file__).parents[2], hashlib.sha256()
    for folder in ("backends/triton", "backends/cuda", "backends/trust", "codecs"):
        for path in sorted(path for path in (package / folder).rglob("*") if path.suffix in (".py", ".cuh")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
