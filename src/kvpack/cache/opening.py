"""Kernels set a sequence's channel balance from its first two pages. Here a longer first chunk overrules them."""

import torch
from torch import Tensor

from kvpack.backends.call import Span, tokens_of
from kvpack.codecs.statistics import balance_for, balance_loss, centred_power, finite_or_zero, query_power
from kvpack.methods.pages import RING_TOKENS
from kvpack.plumbing.notices import warn_once

#: In ordinary text the first pages are nearly as good as all, and the bytes then do not depend on where chunks end.
TOLERATED_LOSS = 1.5
#: Bounds the scratch memory.
MOST_TOKENS = 4096
LARGEST_MEAN = torch.finfo(torch.float16).max


def overrule_opening(balance: Tensor, spans: list[Span], k: Tensor, q: Tensor | None) -> None:
    """Sets `balance` [slots, kv_heads, width] in the heads whose first keys are unlike those that follow.

    That happens when a prompt opens with a run of one token. The host never waits for a device here.
    """
    for span in spans:
        if span.length or span.tokens <= RING_TOKENS:
            continue
        keys, unset = tokens_of(k, span)[:, :MOST_TOKENS], balance[span.slot]
        power = centred_power(keys)
        queries = torch.zeros_like(power) if q is None else query_power(tokens_of(q, span)[:, :MOST_TOKENS], len(keys))
        opening, whole = balance_for(centred_power(keys[:, :RING_TOKENS]), queries), balance_for(power, queries)
        misled = balance_loss(power, opening, whole) > TOLERATED_LOSS
        # What a page's mean cannot take out stays in the codes, so such a channel is scaled down to the others' size.
        excess = (finite_or_zero(keys).mean(1, dtype=torch.float32).abs() - LARGEST_MEAN).clamp_min(0)
        typical = ((power / keys.shape[1]).sqrt() / whole).median(1, keepdim=True).values
        whole = torch.where((excess > 0) & (typical > 0), whole.maximum(excess / typical), whole)
        unset.copy_(torch.where((misled | excess.any(1))[:, None] & (unset == 0), whole, unset))
        if keys.is_cpu and excess.any():
            warn_once(
                f"A key channel has a mean of about {float(excess.max()) + LARGEST_MEAN:.0e}, past the "
                f"{LARGEST_MEAN:,.0f} that the pack formats can take out, so attention will be far off if the queries "
                "use that channel. Use bfloat16 or float32."
            )
