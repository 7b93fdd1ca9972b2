"""Looks at keys before they are sealed, because they may be unlike those that set their channel balance.

The kernels fit a sequence's balance to its first two pages, or take a measured one. A prompt may open with a run of one
token, and the channels of a long answer may grow.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from kvpack.backends.call import Span, tokens_of
from kvpack.backends.page_io import SequenceRows
from kvpack.cache.store import LayerStore, Step
from kvpack.codecs.floats import saturating_cast
from kvpack.codecs.statistics import (
    LARGEST_PLAIN_MEAN,
    balance_for,
    balance_loss,
    centred_power,
    page_moments,
    query_power,
    unevenness,
    unfold_moment,
)
from kvpack.methods.pages import PAGE_TOKENS, RING_TOKENS, SINK_TOKENS, pages_for

# How many times a balance may raise the squared error of scores. In ordinary text the first pages are nearly as good as
# all, and the bytes then do not depend on where chunks end.
TOLERATED_AT_FIRST = 1.5
# Replacing a balance that is in use rounds the sealed keys again, which doubles their squared error.
TOLERATED_LATER = 3.0
SAMPLED_PAGES = 8
SAMPLED_QUERIES = 64 * PAGE_TOKENS
TOKENS_AT_ONCE = 8 * PAGE_TOKENS  # so that the scratch memory stays in the processor's cache


class Findings(NamedTuple):
    balances: dict[int, Tensor]  # [width], for the heads that need another
    needs_offsets: bool  # a page's float16 mean would leave an offset that drowns the keys


def is_one_plain_page(store: LayerStore, step: Step, span: Span) -> bool:
    """The quick answer for decoding: the sequence seals one page out of its ring, and no balance would gain much."""
    if not span.sealed and span.tokens == 1 and not _balance(store, span).any():  # the kernels fit it to these rows
        return float(store.slots["keys"][span.slot].abs().max()) <= LARGEST_PLAIN_MEAN
    if not 0 < span.sealed == span.seal_to - PAGE_TOKENS <= span.length - PAGE_TOKENS:
        return False
    if hasattr(kernels := store.bind(step), "unevenness"):
        return kernels.unevenness(span.slot, span.sealed // PAGE_TOKENS) < TOLERATED_LATER
    page = store.slots["keys"][span.slot].narrow(1, SINK_TOKENS + span.sealed % RING_TOKENS, PAGE_TOKENS)
    return unevenness(page, _balance(store, span)) < TOLERATED_LATER


def review_keys(store: LayerStore, stored: SequenceRows, k: Tensor | None, q: Tensor | None) -> Findings:
    """Of a sequence that is about to seal pages. Without the chunk, only the exact rows are seen."""
    span = stored.span
    if span.tokens == 1:  # a step in a graph is reviewed before its token exists, and must store the same bytes
        k = q = None
    held, ring = _balance(store, span), store.slots["keys"][span.slot, :, SINK_TOKENS:]
    keys = ring.roll(-span.sealed, 1)[:, : span.length - span.sealed]
    means, power = _moments(keys, keys[:, :0] if k is None else tokens_of(k, span).detach(), span.sealed)
    sealing = slice(pages_for(span.seal_to) - span.sealed // PAGE_TOKENS)
    left = (means - saturating_cast(means, torch.float16))[:, sealing].square()
    needs_offsets = bool((left > (4 * power[:, sealing] / PAGE_TOKENS).clamp_min(1)).any())
    needs_offsets &= store.config.format.keys.family == "pack"

    queries = _query_power(store, span, q)
    if held.all():
        # The pages still to be sealed show how far the keys will go.
        peak, due = power.amax(1), power[:, sealing].sum(1)
        fitted = _raised(held, balance_for(peak, queries))
        if span.sealed > span.start and (balance_loss(due, held, fitted) > TOLERATED_LATER).any():
            # Some channels may only have fallen quiet, as in a run of one token. The earlier keys tell.
            fitted = _raised(held, balance_for(peak.maximum(_earlier_peak(stored)), queries))
        misfit = balance_loss(due, held, fitted) > TOLERATED_LATER
        if store.config.calibration.balance is not None:
            # A prompt may open with such a run. Its keys vary by less than their typical size, and grown ones by more.
            size = (due + PAGE_TOKENS * means[:, sealing].square().sum(1)) / held.square()
            misfit &= (due / held.square()).mean(1) > TOLERATED_LATER * size.median(1).values
    else:
        opening, fitted = balance_for(power[:, :2].sum(1), queries), balance_for(power.sum(1), queries)
        misfit = balance_loss(power.sum(1), opening, fitted) > TOLERATED_AT_FIRST
    balances = {head: fitted[head] for head, found in enumerate(misfit.tolist()) if found}
    return Findings(balances, needs_offsets)


def _raised(held: Tensor, fitted: Tensor) -> Tensor:
    """No factor falls, beside the quiet quarter of them, so keys that swing back and forth cause one change."""
    return held.maximum(fitted / (fitted / held).kthvalue(held.shape[1] // 4, keepdim=True).values)


def _earlier_peak(stored: SequenceRows) -> Tensor:
    """Each channel's highest power in a page, among some of the sealed ones."""
    pages = range(stored.span.start, stored.span.sealed, PAGE_TOKENS)
    sampled = pages[:: -(-len(pages) // SAMPLED_PAGES)]
    rows = {first: stored.read(first, min(first + PAGE_TOKENS, stored.span.sealed)) for first in sampled}
    return torch.stack([centred_power(keys, first) for first, keys in rows.items()]).amax(0)


def _balance(store: LayerStore, span: Span) -> Tensor:
    return store.slots["balance"][span.slot] if store.frozen is None else store.frozen.balance


def _moments(held: Tensor, chunk: Tensor, position: int) -> tuple[Tensor, Tensor]:
    """Of the exact rows from `position` on, and of the chunk that follows them."""
    length = position + held.shape[1]
    cuts = range(-length % PAGE_TOKENS + TOKENS_AT_ONCE, chunk.shape[1], TOKENS_AT_ONCE)
    first, *rest = chunk.tensor_split(list(cuts), 1)
    parts = zip([torch.cat([held, first], 1), *rest], [position, *(length + cut for cut in cuts)], strict=True)
    means, power = zip(*(page_moments(part, start) for part, start in parts), strict=True)
    return torch.cat(means, 1), torch.cat(power, 1)


def _query_power(store: LayerStore, span: Span, q: Tensor | None) -> Tensor:
    config, measured = store.config, store.config.calibration.query_moment
    if "moment" in store.slots:
        moment = unfold_moment(store.slots["moment"][span.slot], config.key_dim)
    elif store.frozen is not None and measured is not None:
        moment = RING_TOKENS * measured.detach().to(store.device, torch.float32)
    else:  # a latent's rounding is not shaped
        return torch.zeros(config.kv_heads, config.key_dim, dtype=torch.float32, device=store.device)
    new = 0 if q is None else query_power(tokens_of(q, span)[:, :SAMPLED_QUERIES].detach(), config.kv_heads)
    return moment.diagonal(dim1=-2, dim2=-1) + new
