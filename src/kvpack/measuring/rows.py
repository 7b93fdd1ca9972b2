"""One layer's keys and values outside any cache, and attention over them in plain torch."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from kvpack.backends.partial import visibility
from kvpack.cache.config import LayerCalibration
from kvpack.cache.layer import LayerCache
from kvpack.calibration.exact import masked_attention
from kvpack.measuring.reader import Attention
from kvpack.methods import LayerFormat
from kvpack.methods.pages import PAGE_TOKENS, SINK_TOKENS


class Rows(NamedTuple):
    """[1, kv_heads, tokens, width]"""

    keys: Tensor
    values: Tensor

    def followed_by(self, keys: Tensor, values: Tensor) -> Rows:
        return Rows(torch.cat([self.keys, keys], 2), torch.cat([self.values, values], 2))


def round_trip(rows: Rows, stored_as: LayerFormat, calibration: LayerCalibration, latent: bool) -> Rows:
    """The rows in float32, as a cache of that format gives them back. Its exact rows come back unchanged."""
    _, kv_heads, _, key_dim = rows.keys.shape
    dtype, value_dim = rows.keys.dtype, rows.values.shape[3]
    cache = LayerCache(stored_as, kv_heads, key_dim, dtype, value_dim=value_dim, calibration=calibration, latent=latent)
    cache.append(*rows)
    return Rows(*cache.dequantize(torch.float32))


def attend_as_decoding(call: Attention, coded: Rows, exact: Rows | None = None) -> Tensor:
    """Attention of a sequence's last tokens in one pass. Each reads `exact` where a decode step reads exact rows."""
    positions = torch.arange(coded.keys.shape[2], device=call.q.device)
    asking = positions[-call.q.shape[2] :]
    (k, v), visible = coded, visibility(asking, positions, call.options)
    if exact is not None:
        sealed = (asking[:, None] // PAGE_TOKENS - 1) * PAGE_TOKENS
        is_exact = (positions < SINK_TOKENS) | (positions >= sealed)
        old, recent = (visible & ~is_exact).any(0), (visible & is_exact).any(0)
        k, v = (torch.cat([x[:, :, old], y[:, :, recent]], 2) for x, y in zip(coded, exact, strict=True))
        visible = torch.cat([(visible & ~is_exact)[:, old], (visible & is_exact)[:, recent]], 1)
    if call.latent:
        k, v = torch.cat([k, v], 3), k
    return masked_attention(call.q, k, v, visible, call.options)
