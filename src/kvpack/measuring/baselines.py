"""Other tools' caches, simulated: rows are rounded, and kept as floats.

llama.cpp's q8_0 and q4_0 rotate the rows, and have blocks of 32 values with one float16 scale. `NAME+exact` adds the
exact rows of the pack formats, which shows how much of their lead comes from those alone.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kvpack.codecs.base import PageContext
from kvpack.codecs.floats import saturating_cast
from kvpack.codecs.rotation import rotation_matrix
from kvpack.measuring.reader import Attention, Candidate, Context, Footprint, Observer
from kvpack.measuring.rows import Rows, attend_as_decoding
from kvpack.methods import CacheSpec, KVCacheQuantMethodBase, LayerFormat
from kvpack.methods.pages import EXACT_ROWS, PAGE_TOKENS

BLOCK = 32


@dataclass(frozen=True)
class Baseline(KVCacheQuantMethodBase):
    """Also a method whose pages hold the rounded floats, for models that cannot be simulated in one pass."""

    name: str = ""
    true_bits: float = 0
    round_blocks: Callable[[Tensor], Tensor] = torch.clone
    #: It rotates the rows and cuts them into blocks, so these must divide a head.
    in_blocks: bool = True
    exact_rows: bool = False
    bits = 32

    def candidate(self) -> Candidate:
        return Candidate(CacheSpec(LayerFormat(self, self)))

    def __call__(self, rows: Tensor) -> Tensor:
        if not self.in_blocks:
            return self.round_blocks(rows.float()).to(rows.dtype)
        rotation = _hadamard(rows.shape[-1], rows.device)
        blocks = (rows.float() @ rotation).unflatten(-1, (-1, BLOCK))
        return (self.round_blocks(blocks).flatten(-2) @ rotation.mT).to(rows.dtype)

    def encode(self, rows: Tensor, context: PageContext) -> Tensor:
        return self(rows).flatten(2).contiguous().view(torch.uint8)

    def decode(self, pages: Tensor, context: PageContext) -> Tensor:
        return pages.view(torch.float32).unflatten(2, (PAGE_TOKENS, -1))

    def extend(self, pages: Tensor, kept: int, rows: Tensor, context: PageContext) -> Tensor:
        kept_bytes = kept * pages.shape[2] // PAGE_TOKENS
        return torch.cat([pages[..., :kept_bytes], self.encode(rows, context)[..., kept_bytes:]], 2)

    def footprint(self, tokens: int, exact_bits: float) -> Footprint:
        exact_share = min(EXACT_ROWS / tokens, 1) * self.exact_rows
        return Footprint("simulated", self.true_bits + exact_share * exact_bits, self.true_bits)


class Simulation:
    """A `Context` that puts attention over rounded rows in the place of an exact one's."""

    def __init__(self, exact: Context, prompt: dict[int, Rows], baseline: Baseline) -> None:
        self._exact, self._baseline = exact, baseline
        self._prompt = {layer: (Rows(*map(baseline, rows)), rows) for layer, rows in prompt.items()}
        self._held = dict(self._prompt)

    def feed(self, tokens: Sequence[int], observer: Observer | None = None) -> Tensor:
        def attend(call: Attention) -> Tensor:
            (coded, exact), baseline = self._held[call.layer], self._baseline
            coded = coded.followed_by(baseline(call.k), baseline(call.v))
            exact = exact.followed_by(call.k, call.v) if baseline.exact_rows else exact
            self._held[call.layer] = coded, exact
            out = attend_as_decoding(call, coded, exact if baseline.exact_rows else None)
            if observer:
                observer(call._replace(out=out))
            return out

        return self._exact.feed(tokens, attend)

    def rewind(self) -> None:
        self._exact.rewind()
        self._held = dict(self._prompt)

    def footprint(self) -> Footprint:
        keys = next(iter(self._held.values()))[0].keys
        return self._baseline.footprint(keys.shape[2], 8 * keys.itemsize)


def _hadamard(width: int, device: torch.device) -> Tensor:
    """The pack formats' rotation without its sign flips, which the first column of each block shows."""
    signed, channels = rotation_matrix(width, device), torch.arange(width, device=device)
    return signed * signed[channels, channels - channels % (width & -width)].sign()[:, None]


def round_q8_0(blocks: Tensor) -> Tensor:
    scale = blocks.abs().amax(-1, keepdim=True) / 127
    return torch.where(scale == 0, 0, blocks / scale).round() * scale.half().float()


def round_q4_0(blocks: Tensor) -> Tensor:
    """The value of the largest magnitude gets the code -8, whatever its sign."""
    scale = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) / -8
    return (torch.where(scale == 0, 0, blocks / scale) + 0.5).floor().clamp(max=7) * scale.half().float()


def round_fp8(rows: Tensor) -> Tensor:
    return saturating_cast(rows, torch.float8_e4m3fn).float()


BASELINES = (Baseline("q8_0", 8.5, round_q8_0), Baseline("q4_0", 4.5, round_q4_0))
WITH_EXACT_ROWS = tuple(
    replace(baseline, name=f"{baseline.name}+exact", exact_rows=True)
    for baseline in (Baseline("fp8", 8, round_fp8, in_blocks=False), *BASELINES)
)
