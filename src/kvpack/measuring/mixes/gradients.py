"""How much each head's keys and values matter, from one backward pass over each tail.

To second order, errors e in the stored rows add sum((g . e)^2) / 2 to the KL, on average over gradients g of random
logit directions whose covariance is the prediction's Fisher information. So a head is described by F, the sum of g g^T
over its rows, and a format whose errors have the covariance C costs trace(F C) / 2 there.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kvpack.measuring.reader import Attention, Context
from kvpack.measuring.rows import Rows, attend_as_decoding
from kvpack.measuring.tasks import Tail
from kvpack.methods.pages import Side

#: A prediction that is surer than this gets no more weight for it.
LEAST_DOUBT = 1e-4

#: (layer, side, whether the rows are those that a format with exact rows keeps) -> F, as [kv_heads, width, width]
Fishers = dict[tuple[int, Side, bool], Tensor]


class _Tap(torch.autograd.Function):
    """Passes rows on, and reduces their gradient to F at once, so that no layer's gradient is kept."""

    @staticmethod
    def forward(context: Any, rows: Tensor, anchor: Tensor, fishers: Fishers, name: tuple[int, Side, bool]) -> Tensor:
        context.fishers, context.name = fishers, name
        return rows.view_as(rows)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        rows = gradient[0].float()
        context.fishers[context.name] = context.fishers.get(context.name, 0) + (rows.mT @ rows).cpu()
        return gradient, torch.zeros(()), None, None


def add_fishers(fishers: Fishers, exact: Context, prompt: dict[int, Rows], tail: Tail, exact_rows_too: bool) -> None:
    """Add one tail's F, summed over its scored tokens. Raises RuntimeError if the model has no backward pass."""
    anchor = torch.zeros((), requires_grad=True)  # what the backward pass is asked for, so that it reaches every tap

    def tapped(rows: Rows, layer: int, exact: bool) -> Rows:
        keys = _Tap.apply(rows.keys, anchor, fishers, (layer, "keys", exact))
        return Rows(keys, _Tap.apply(rows.values, anchor, fishers, (layer, "values", exact)))

    read: dict[int, tuple[Rows, Rows]] = {}  # layers that share a cache share its taps

    def attend(call: Attention) -> Tensor:
        if call.layer not in read:
            rows = prompt[call.layer].followed_by(call.k, call.v)
            read[call.layer] = (
                tapped(rows, call.layer, False),
                tapped(rows, call.layer, True) if exact_rows_too else rows,
            )
        return attend_as_decoding(call, *read[call.layer])

    exact.rewind()
    generator = torch.Generator().manual_seed(sum(tail.tokens))
    with torch.enable_grad():
        logits = exact.feed(tail.tokens, attend)[tail.scored]
    p = logits.detach().softmax(-1)
    spread = p.sqrt() * (2.0 * torch.randint(2, p.shape, generator=generator, dtype=torch.int8).to(p.device) - 1)
    direction = spread - p * spread.sum(-1, keepdim=True)  # each row has the covariance diag(p) - p p^T
    torch.autograd.grad(logits, anchor, direction * _token_weights(p).sqrt())


def _token_weights(p: Tensor) -> Tensor:
    """A few near ties would decide a plain sum. These weights follow the typical KL: the square of the mean root."""
    doubt = (1 - p.square().sum(-1, keepdim=True)).clamp_min(LEAST_DOUBT)
    return doubt.rsqrt() * doubt.sum() / doubt.sqrt().sum()
