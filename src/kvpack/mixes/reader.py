"""All that measuring asks of a model, and the attention that it puts in the place of the model's own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from kvpack.backends.call import AttentionOptions
from kvpack.backends.partial import visibility
from kvpack.cache.config import LayerCalibration
from kvpack.cache.layer import LayerCache
from kvpack.calibration.exact import masked_attention
from kvpack.methods import LayerFormat
from kvpack.methods.pages import PAGE_TOKENS, SINK_TOKENS


class Attention(NamedTuple):
    """One layer's exact attention over some tokens of one sequence. Tensors are [1, heads, tokens, width]."""

    layer: int
    q: Tensor
    k: Tensor
    v: Tensor
    options: AttentionOptions
    out: Tensor


#: Sees each layer once in a pass, and may return an output to use in place of the exact one.
Observer = Callable[[Attention], Tensor | None]
#: Runs tokens that directly follow a prompt, and forgets them. Gives float32 logits [tokens, vocabulary].
Continuation = Callable[[Sequence[int], Observer | None], Tensor]


class Reader(Protocol):
    #: Why gradients cannot flow from a continuation's logits to what its observer returned, if that is known.
    why_no_gradients: str | None

    def read(self, prompt: Sequence[int], observer: Observer) -> Continuation: ...


class Rows(NamedTuple):
    """[1, kv_heads, tokens, width]"""

    keys: Tensor
    values: Tensor

    def followed_by(self, call: Attention) -> Rows:
        return Rows(torch.cat([self.keys, call.k], 2), torch.cat([self.values, call.v], 2))


def round_trip(rows: Rows, stored_as: LayerFormat, calibration: LayerCalibration | None, layer: int) -> Rows:
    """The rows in float32, as a cache of that format gives them back. Its exact rows come back unchanged."""
    _, kv_heads, _, key_dim = rows.keys.shape
    dtype, value_dim = rows.keys.dtype, rows.values.shape[3]
    cache = LayerCache(stored_as, kv_heads, key_dim, dtype, value_dim=value_dim, layer=layer, calibration=calibration)
    cache.append(*rows)
    return Rows(*cache.dequantize(torch.float32))


def attend_as_decoding(q: Tensor, coded: Rows, exact: Rows | None, options: AttentionOptions) -> Tensor:
    """Attention of a sequence's last tokens in one pass. Each reads `exact` where a decode step reads exact rows."""
    positions = torch.arange(coded.keys.shape[2], device=q.device)
    asking = positions[-q.shape[2] :]
    visible = visibility(asking, positions, options)
    if exact is None:
        return masked_attention(q, *coded, visible, options)
    sealed = (asking[:, None] // PAGE_TOKENS - 1) * PAGE_TOKENS
    is_exact = (positions < SINK_TOKENS) | (positions >= sealed)
    old, recent = (visible & ~is_exact).any(0), (visible & is_exact).any(0)
    k, v = (torch.cat([x[:, :, old], y[:, :, recent]], 2) for x, y in zip(coded, exact, strict=True))
    return masked_attention(
        q, k, v, torch.cat([(visible & ~is_exact)[:, old], (visible & is_exact)[:, recent]], 1), options
    )
