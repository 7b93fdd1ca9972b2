"""Turns the lengths of a step into the kernels' spans, on the device and without waiting for it.

vLLM shares a block as soon as it is full, so a page is encoded in the step that fills it. Its owner goes on reading it
from the exact rows for one more page. A span has one boundary for both, so that page is then encoded a second time, to
the same bytes, since the statistics are fixed.
"""

import torch
from torch import Tensor

from kvpack.pages import PAGE_TOKENS


def step_spans(slots: Tensor, offsets: Tensor, ends: Tensor, first_exact: Tensor, drafts: int) -> Tensor:
    """int32 [requests, 7], a `Span` each.

    `offsets` is [requests + 1] into the step's tokens, and `ends` the lengths after the step. `first_exact` is where
    each request began to fill its ring: the length of its prefix hit. Up to `drafts` rejected tokens may lie in the
    ring beyond a request's length, on top of its oldest rows.
    """
    tokens = offsets[1:] - offsets[:-1]
    lengths = ends - tokens
    sealed = torch.maximum(_page_start(lengths + drafts) - PAGE_TOKENS, first_exact)
    seal_to = torch.where(_page_start(ends) > lengths, _page_start(ends), sealed)
    return torch.stack([slots, torch.zeros_like(slots), lengths, sealed, seal_to, offsets[:-1], tokens], 1)


def _page_start(positions: Tensor) -> Tensor:
    return positions - positions % PAGE_TOKENS
