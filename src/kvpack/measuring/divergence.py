"""How far one model's predictions are from another's."""

import torch
from torch import Tensor


def divergence(exact_logits: Tensor, logits: Tensor) -> Tensor:
    """KL(exact || other) for each token, in nats. Rounding in float32 sums would drown the 8-bit formats."""
    parts = []
    for exact, other in zip(exact_logits.cpu().split(32), logits.cpu().split(32), strict=True):
        exact, other = exact.double().log_softmax(-1), other.double().log_softmax(-1)
        parts.append(torch.where(exact == -torch.inf, 0, exact.exp() * (exact - other)).sum(-1))
    return torch.cat(parts).clamp_min(0)
