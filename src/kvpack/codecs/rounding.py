"""Rounding rotated rows to uniform half-integer levels, with one scale per row.

Only encoders run this, so it can improve without changing what the bytes mean.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# The best uniform step for a Gaussian, in units of its deviation. Eight bits have room for the largest value instead.
GAUSSIAN_STEP = {2: 0.9957, 3: 0.5860, 4: 0.3352, 5: 0.1881, 6: 0.1041}
CANDIDATES = 5
# Added to the normalized moment's diagonal, so that it can be factored even if some channels are always zero.
DAMPING = 2.0**-8
SMALLEST_ROW = 1e-30


class Shaping(NamedTuple):
    """The queries' moment as U diag(weights) U^T, with U unit upper triangular. `feedback` is U less its diagonal."""

    feedback: Tensor  # [heads, 1, width, width]
    weights: Tensor  # [heads, 1, 1, width]


def factor_moment(moment: Tensor) -> Tensor:
    """[heads, width, width], in the basis of the codes -> its factors in one matrix of that shape.

    Row k has column k of U before its diagonal, and weight k on it. A head that has seen no queries gets zeros.
    """
    mean_power = moment.diagonal(dim1=-2, dim2=-1).mean(-1)[:, None, None]
    usable = (mean_power > 0) & mean_power.isfinite()
    damped = torch.where(usable, moment / mean_power, 0) + DAMPING * torch.eye(moment.shape[-1]).to(moment)
    upper = torch.linalg.cholesky(damped.flip(-2, -1)).flip(-2, -1)
    roots = upper.diagonal(dim1=-2, dim2=-1)[:, None]
    return torch.where(usable, (upper / roots).triu(1).mT + roots[:, 0].square().diag_embed(), 0).contiguous()


def shaping_for(factors: Tensor) -> Shaping | None:
    """From the result of `factor_moment`. None if no head is shaped."""
    shaped = factors[:, :1, :1] != 0
    if not shaped.any():
        return None
    weights = torch.where(shaped, factors.diagonal(dim1=-2, dim2=-1)[:, None], 1)
    return Shaping(torch.where(shaped, factors.tril(-1).mT, 0)[:, None], weights[:, None])


def round_rows(rows: Tensor, bits: int, shaping: Shaping | None) -> tuple[Tensor, Tensor]:
    """Codes uint8 [..., width] and scales [..., 1], for rows ~ (codes - (2**bits - 1) / 2) * scales.

    The scale keeps x . x_hat = x . x, in the queries' metric if shaped. Least squares would shrink every score instead.
    """
    peak = rows.abs().amax(-1, keepdim=True)
    usable = peak.isfinite() & (peak > SMALLEST_ROW)
    unit = torch.where(usable, rows / peak, 1)
    seen = unit if shaping is None else unit + unit @ shaping.feedback
    weights = 1 if shaping is None else shaping.weights
    energy = (weights * seen * seen).sum(-1, keepdim=True)

    best_levels, best_scale, least = torch.zeros_like(unit), torch.zeros_like(peak), torch.full_like(peak, torch.inf)
    for candidate in range(CANDIDATES):
        step = _step(unit, bits, candidate)
        levels, residue = _round(unit, step, bits, shaping)
        along = (weights * seen * residue).sum(-1, keepdim=True)
        gain = energy / (energy - along)
        error = gain.square() * ((weights * residue * residue).sum(-1, keepdim=True) - along.square() / energy)
        better = (error < least) & (gain > 0)
        best_levels = torch.where(better, levels, best_levels)
        best_scale, least = torch.where(better, gain * step, best_scale), torch.where(better, error, least)

    codes = torch.where(usable, best_levels + 2 ** (bits - 1), 0).to(torch.uint8)
    return codes, torch.where(usable, best_scale * peak, torch.where(peak.isfinite(), 0, torch.nan))


def _step(unit: Tensor, bits: int, candidate: int) -> Tensor:
    if bits == 8:
        return torch.full_like(unit[..., :1], (1 + 0.01 * candidate) / 128)
    return unit.square().mean(-1, keepdim=True).sqrt() * (GAUSSIAN_STEP[bits] * (0.82 + 0.1 * candidate))


def _round(unit: Tensor, step: Tensor, bits: int, shaping: Shaping | None) -> tuple[Tensor, Tensor]:
    """Integer levels n, standing for (n + 0.5) * step, and the error that each rounding left."""

    def nearest(target: Tensor) -> Tensor:
        return (target / step).floor().clamp(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)

    if shaping is None:
        levels = nearest(unit)
        return levels, unit - (levels + 0.5) * step
    # Each channel's error is handed to the channels still to come, so that the sum lands where queries do not look.
    targets, levels = unit.clone(), torch.empty_like(unit)
    for channel in range(unit.shape[-1]):
        here = slice(channel, channel + 1)
        levels[..., here] = nearest(targets[..., here])
        targets += (unit[..., here] - (levels[..., here] + 0.5) * step) * shaping.feedback[..., here, :]
    return levels, targets - (levels + 0.5) * step
