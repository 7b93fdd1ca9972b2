"""The KL that a method would add in each head of a layer.

The real encoder stores the layer's rows, and attention over them shows how far each head's output moves. A mean error
would not do: many heads look at a few tokens whose keys are far larger, and whose values far smaller, than the rest.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kvpack.cache.config import LayerCalibration
from kvpack.measuring.reader import Attention
from kvpack.measuring.rows import Rows, attend_as_decoding, round_trip
from kvpack.methods import KVCacheQuantMethodBase, LayerFormat
from kvpack.methods.builtin import PACK_METHODS

#: Each bit of a pack format divides the squared error by this.
GAIN_PER_BIT = 3.8
#: One width's figure is a noisy sample, so these are pooled, and the others follow from them.
POOLED_BITS = (2, 3, 4, 5)


class Watched(NamedTuple):
    """One layer's attention over a tail, and what an error in its output costs."""

    task: str
    call: Attention
    #: A gradient [1, heads, tokens, width] of the output, or else [tokens]: the KL for each unit of squared error.
    price: Tensor

    def harm(self, movement: Tensor) -> Tensor:
        """[2 sides, kv_heads], summed over the tokens."""
        if self.price.ndim == 1:
            return movement.square().sum((2, 4)) @ self.price.to(movement.device)
        return (movement * self.price.view(movement.shape[1:])).sum((2, 4)).square().sum(-1) / 2


def layer_harms(
    prompt: Rows, watched: Sequence[Watched], methods: Sequence[KVCacheQuantMethodBase], known: LayerCalibration
) -> Tensor:
    """[watched, 2 sides, kv_heads, methods]. Not a number where a method cannot store the rows."""

    def harms(method: KVCacheQuantMethodBase) -> Tensor:
        moved = movements(prompt, [each.call for each in watched], method, known)
        return torch.stack([each.harm(movement) for each, movement in zip(watched, moved, strict=True)]).cpu()

    packs = [method for method in methods if type(method) in PACK_METHODS.values()]
    tried = [method for method in packs if method.bits in POOLED_BITS] or packs
    pooled = sum(harms(method) * GAIN_PER_BIT**method.bits / len(tried) for method in tried)
    return torch.stack([pooled / GAIN_PER_BIT**each.bits if each in packs else harms(each) for each in methods], -1)


def movements(
    prompt: Rows, calls: Sequence[Attention], method: KVCacheQuantMethodBase, known: LayerCalibration
) -> Iterator[Tensor]:
    """For each call, [2 sides, kv_heads, group, tokens, width]: its output's error if only that side were stored so."""
    # All tails are stored end to end, so that the prompt is encoded once.
    whole = prompt.followed_by(torch.cat([call.k for call in calls], 2), torch.cat([call.v for call in calls], 2))
    fits = [not method.why_not(x.shape[3]) for x in whole]
    stored_as = LayerFormat(*(method if fit else LayerFormat.parse("float32").keys for fit in fits))
    sizes = [prompt.keys.shape[2], *(call.k.shape[2] for call in calls)]
    keys, values = (x.split(sizes, 2) for x in round_trip(whole, stored_as, known, calls[0].latent))
    for index, call in enumerate(calls, 1):
        call, rows = call._replace(q=call.q.float()), Rows(*(x.float() for x in prompt.followed_by(call.k, call.v)))
        coded, exact = Rows(keys[0], values[0]).followed_by(keys[index], values[index]), attend_as_decoding(call, rows)
        errors = [
            attend_as_decoding(call, one_side, rows if method.exact_rows else None) - (exact if fit else torch.nan)
            for one_side, fit in zip((Rows(coded.keys, rows.values), Rows(rows.keys, coded.values)), fits, strict=True)
        ]
        yield torch.cat(errors).unflatten(1, (rows.keys.shape[1], -1))
