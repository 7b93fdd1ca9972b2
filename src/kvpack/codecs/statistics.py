"""What the pack formats learn about a head from its keys and queries."""

from functools import cache

import torch
from torch import Tensor

from kvpack.pages import PAGE_TOKENS, RING_TOKENS, SINK_TOKENS

# Channels that are quiet at first may wake up later, so no channel's power counts as less than this share of the mean.
KEY_POWER_FLOOR = 2.0**-8
QUERY_POWER_FLOOR = 2.0**-14
# Later queries look elsewhere, but their channels keep their sizes: shaping adds this much of each channel's power.
CHANNEL_DAMPING = 0.3
# Updating the moment costs as much as attending to a short context, so single steps are sampled.
DECODE_SAMPLING = 4


def finite_or_zero(x: Tensor) -> Tensor:
    """One broken token must not spoil the statistics that its neighbours are encoded with."""
    return x.nan_to_num(0.0, 0.0, 0.0)


def page_means(rows: Tensor, positions: Tensor) -> Tensor:
    """[heads, pages, 64, width] -> [heads, pages, 1, width]. The sinks, which are outliers, do not count."""
    counted = (positions >= SINK_TOKENS)[..., None]
    return (finite_or_zero(rows) * counted).sum(2, keepdim=True) / counted.sum(1, keepdim=True)


def channel_balance(first_keys: Tensor, query_moment: Tensor, shaped: bool = True) -> Tensor:
    """Factors [heads, width] that even out the channels of keys / balance and queries * balance.

    `first_keys` is the first two pages, [heads, 128, width]. Plain rounding errs least if keys and queries share the
    unevenness equally. Shaped rounding profits from uneven queries, so there they are left with most of it.
    With a zero moment, nothing is shaped and the keys alone decide.
    """
    pages = finite_or_zero(first_keys).unflatten(1, (2, PAGE_TOKENS))
    positions = torch.arange(RING_TOKENS, device=pages.device).view(2, PAGE_TOKENS)
    centred = (pages - page_means(pages, positions)).flatten(1, 2)[:, SINK_TOKENS:]
    key_power = _relative_power(centred.square().sum(1), KEY_POWER_FLOOR)
    diagonal = query_moment.diagonal(dim1=-2, dim2=-1)
    query_power, total = _relative_power(diagonal, QUERY_POWER_FLOOR), diagonal.sum(-1, keepdim=True)
    will_shape = (total > 0) & total.isfinite() & shaped
    return torch.where(will_shape, key_power ** (3 / 8) / query_power ** (1 / 16), (key_power / query_power) ** (1 / 4))


def expected_moment(query_moment: Tensor) -> Tensor:
    """What shaping assumes of the queries still to come, given the moment [heads, width, width] of those so far."""
    return query_moment + CHANNEL_DAMPING * _pair_means(query_moment.diagonal(dim1=-2, dim2=-1)).diag_embed()


def _pair_means(power: Tensor) -> Tensor:
    return (power + power.roll(power.shape[-1] // 2, -1)) / 2  # rotary embeddings mix channels i and i + width / 2


def _relative_power(power: Tensor, floor: float) -> Tensor:
    paired = _pair_means(power)
    mean = paired.mean(-1, keepdim=True)
    return torch.where((mean > 0) & mean.isfinite(), (paired / mean).clamp_min(floor), 1)


def observed_queries(queries: Tensor, first_position: int) -> Tensor:
    """The part of a chunk's queries [..., tokens, width] that enters the moment."""
    if queries.shape[-2] == 1 and first_position >= RING_TOKENS and first_position % DECODE_SAMPLING:
        return queries[..., :0, :]
    return finite_or_zero(queries[..., max(SINK_TOKENS - first_position, 0) :, :])


def moment_size(width: int) -> int:
    """The moment is symmetric, so row i keeps only the columns up to the next multiple of 16 above i."""
    return width * (width + 16) // 2


@cache
def _kept_entries(width: int, device: torch.device) -> Tensor:
    block = torch.arange(width) // 16
    return (block[:, None] >= block).flatten().nonzero()[:, 0].to(device)


def fold_moment(moment: Tensor) -> Tensor:
    """[..., width, width] -> [..., moment_size]"""
    return moment.flatten(-2)[..., _kept_entries(moment.shape[-1], moment.device)]


def unfold_moment(folded: Tensor, width: int) -> Tensor:
    flat = folded.new_zeros(*folded.shape[:-1], width * width)
    flat[..., _kept_entries(width, folded.device)] = folded
    lower = flat.unflatten(-1, (width, width)).tril()
    return lower + lower.tril(-1).mT
