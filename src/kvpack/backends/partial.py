"""Attention over a part of the context, in plain torch, and the one rule that merges such parts."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from kvpack.backends.call import AttentionOptions


class Partial(NamedTuple):
    out: Tensor  # float32 [..., heads, tokens, width]
    lse: Tensor  # float32 [..., heads, tokens]; -inf where nothing was visible

    @classmethod
    def of_sinks(cls, q: Tensor, width: int, sinks: Tensor | None) -> Partial:
        """What the queries have before they see any token."""
        lse = torch.full(q.shape[:-1], -torch.inf, dtype=torch.float32, device=q.device)
        if sinks is not None:
            lse[:] = sinks[:, None]
        return cls(lse.new_zeros(*lse.shape, width), lse)

    def merge(self, other: Partial) -> Partial:
        lse = torch.logaddexp(self.lse, other.lse)
        base = lse.masked_fill(lse == -torch.inf, 0)
        out = self.out * (self.lse - base).exp()[..., None]
        return Partial(out.addcmul_(other.out, (other.lse - base).exp()[..., None]), lse)


def visibility(query_positions: Tensor, key_positions: Tensor, options: AttentionOptions) -> Tensor:
    """bool [queries, keys]"""
    queries = query_positions[:, None]
    visible = key_positions <= queries
    if options.window is not None:
        visible &= key_positions > queries - options.window
    if options.chunk is not None:
        visible &= key_positions // options.chunk == queries // options.chunk
    return visible


def attend_rows(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, options: AttentionOptions) -> Partial:
    """q is [heads, queries, width], and k and v are [kv_heads, keys, width]. Sinks are left to the caller."""
    grouped = q.float().unflatten(0, (k.shape[0], -1))
    scores = grouped @ k.float().mT[:, None] * options.scale_for(q.shape[-1])
    if options.softcap is not None:
        scores = options.softcap * (scores / options.softcap).tanh()
    scores = scores.masked_fill(~visible, -torch.inf)
    lse = scores.logsumexp(-1, keepdim=True)
    weights = (scores - lse.masked_fill(lse == -torch.inf, 0)).exp()
    return Partial((weights @ v.float()[:, None]).flatten(0, 1), lse.flatten(0, 1)[..., 0])
