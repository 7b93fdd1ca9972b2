"""The fixed orthogonal rotation of the pack formats, which makes every channel look Gaussian."""

from functools import cache

import torch
from torch import Tensor

# Channel i is negated first if bit i is set. Without this, or with a pattern that repeats, rows with a common offset
# would be rotated into a few spikes.
SIGN_BITS = sum(pow(0x9E3779B97F4A7C15, word + 1, 2**64) << 64 * word for word in range(8))


@cache
def rotation_matrix(width: int, device: torch.device) -> Tensor:
    """`rows @ matrix` flips signs, then applies a Hadamard matrix in blocks of the largest power of two that fits."""
    block = width & -width
    hadamard = torch.ones(1, 1, dtype=torch.float32)
    while len(hadamard) < block:
        hadamard = torch.cat([torch.cat([hadamard, hadamard], 1), torch.cat([hadamard, -hadamard], 1)])
    signs = torch.tensor([1 - 2 * (SIGN_BITS >> channel & 1) for channel in range(width)])
    return (signs[:, None] * torch.block_diag(*[hadamard] * (width // block)) * block**-0.5).to(device)
