"""llama.cpp's q8_0 and q4_0, simulated: rows are rotated as it rotates them, rounded, and kept as floats.

Both have blocks of 32 values with one float16 scale.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from kvpack.codecs.rotation import rotation_matrix

BLOCK = 32


@dataclass(frozen=True)
class Baseline:
    name: str
    bits: float
    round_blocks: Callable[[Tensor], Tensor]

    def __call__(self, rows: Tensor) -> Tensor:
        rotation = _hadamard(rows.shape[-1], rows.device)
        blocks = (rows.float() @ rotation).unflatten(-1, (-1, BLOCK))
        return (self.round_blocks(blocks).flatten(-2) @ rotation.mT).to(rows.dtype)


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


BASELINES = (Baseline("q8_0", 8.5, round_q8_0), Baseline("q4_0", 4.5, round_q4_0))
