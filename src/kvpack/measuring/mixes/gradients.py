"""What an error in each head's output costs, from one backward pass over a tail.

To second order, errors e add (g . e)^2 / 2 to the KL, on average over gradients g of random logit directions whose
covariance is the prediction's Fisher information.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from kvpack.cache.heap import release_heap_holes
from kvpack.measuring.mixes.harms import Watched
from kvpack.measuring.reader import Attention, Context
from kvpack.measuring.rows import Rows, attend_as_decoding
from kvpack.measuring.tasks import Tail
from kvpack.methods.pages import PAGE_TOKENS, SINK_TOKENS

#: A prediction that is surer than this gets no more weight for it.
LEAST_DOUBT = 1e-4


class _Tap(torch.autograd.Function):
    """Passes keys on, and reduces their gradient at once, so that no layer's is kept."""

    @staticmethod
    def forward(context: Any, keys: Tensor, anchor: Tensor, fishers: dict[int, Tensor], layer: int) -> Tensor:
        context.fishers, context.layer = fishers, layer
        return keys.view_as(keys)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor, None, None]:
        rows = gradient[0, :, SINK_TOKENS:-PAGE_TOKENS].float()  # the others stay exact
        context.fishers[context.layer] = context.fishers.get(context.layer, 0) + (rows.mT @ rows).cpu()
        return None, torch.zeros(()), None, None


def watch_gradients(exact: Context, prompt: dict[int, Rows], tail: Tail, fishers: dict[int, Tensor]) -> list[Watched]:
    """Raises RuntimeError if the model has no backward pass.

    Adds to `fishers`, by layer, the sum of g g^T over the prompt's keys: the queries that predictions depend on.
    """
    anchor = torch.zeros((), requires_grad=True)  # the backward pass is asked for it, so that it reaches every tap
    calls, outputs = [], []

    def attend(call: Attention) -> Tensor:
        release_heap_holes()
        keys, values = prompt[call.layer]
        past = Rows(_Tap.apply(keys, anchor, fishers, call.layer), values)
        calls.append(call._replace(q=call.q.detach(), k=call.k.detach(), v=call.v.detach(), out=None))
        # Computed again on the way back, since every layer's scores would be most of the memory.
        outputs.append(
            checkpoint(lambda: attend_as_decoding(call, past.followed_by(call.k, call.v)), use_reentrant=False)
        )
        return outputs[-1]

    exact.rewind()
    generator = torch.Generator().manual_seed(sum(tail.tokens))
    with torch.enable_grad():
        logits = exact.feed(tail.tokens, attend)[tail.scored]
    p = logits.detach().softmax(-1)
    spread = p.sqrt() * (2.0 * torch.randint(2, p.shape, generator=generator, dtype=torch.int8).to(p.device) - 1)
    direction = spread - p * spread.sum(-1, keepdim=True)  # each row has the covariance diag(p) - p p^T
    _, *gradients = torch.autograd.grad(logits, [anchor, *outputs], direction * _token_weights(p).sqrt())
    return [Watched(tail.task, call, each.float().contiguous()) for call, each in zip(calls, gradients, strict=True)]


def _token_weights(p: Tensor) -> Tensor:
    """A few near ties would decide a plain sum. These weights follow the typical KL: the square of the mean root."""
    doubt = (1 - p.square().sum(-1, keepdim=True)).clamp_min(LEAST_DOUBT)
    return doubt.rsqrt() * doubt.sum() / doubt.sqrt().sum()
