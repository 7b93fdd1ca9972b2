"""Tells whether the kernels can follow the mask that a model asks for, and with which limits."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function, sdpa_mask

from kvpack.backends.call import AttentionOptions
from kvpack.backends.partial import visibility
from kvpack.integrations.transformers.layer import PackedLayer
from kvpack.integrations.transformers.padding import Flags, after_tokens

MASK_ENTRIES_AT_ONCE = 2**22


class Pattern(NamedTuple):
    """A mask that the kernels can follow: causal over the stored tokens, within these limits."""

    window: int | None = None
    chunk: int | None = None
    within: Tensor | None = None  # bool [batch, tokens, tokens], where the new tokens are not causal among themselves


def find_pattern(request: dict[str, Any], padding: Flags | None, layer: PackedLayer) -> Pattern | None:
    """`request` is what a mask function is given. None means that only the stock attention can follow it."""
    function, size, past = request["mask_function"], request.get("local_size"), layer.length
    if request["q_offset"] != past:
        return None
    if function is causal_mask_function:
        # A single token is given only what its layer's window holds, even where the mask itself has no window.
        cut = request["kv_offset"] and request["q_length"] == 1
        pattern: Pattern | None = Pattern(window=layer.sliding_window if cut else None)
    elif size and request.get("allow_is_causal_skip"):
        pattern = Pattern(window=size) if _slides(function, size, request["device"]) else Pattern(chunk=size)
    else:
        pattern = _measured_pattern(request, padding, past, size or layer.sliding_window)
    if pattern is None or padding is None:
        return pattern

    # The kernels give padding no output, which is fine unless a token is sampled from it.
    if after_tokens(padding[:, past:]).any() or after_tokens(padding)[:, -1].any():
        return None
    # Windows and chunks count columns, and the kernels count tokens: they agree unless padding lies between.
    reach = max(past + 1 - pattern.window, 0) if pattern.window else 0
    too_long = (pattern.window or pattern.chunk or padding.shape[1]) < padding.shape[1]
    return None if too_long and after_tokens(padding)[:, reach:].any() else pattern


def _slides(function: Callable[..., Tensor], size: int, device: torch.device) -> bool:
    """Only a window lets two neighbouring queries both see `size - 1` tokens back."""
    queries = torch.tensor([size, size + 1], device=device)
    zero = torch.zeros_like(queries)
    return bool(function(zero, zero, queries, queries - size + 1).all())


def _measured_pattern(request: dict[str, Any], padding: Flags | None, past: int, window: int | None) -> Pattern | None:
    """Evaluate a mask with an overlay, such as image tokens that see each other, a few rows at a time."""
    batch, tokens, first, device = request["batch_size"], request["q_length"], request["kv_offset"], request["device"]
    options = AttentionOptions(window=window)
    columns = torch.arange(first, past + tokens, device=device)
    real = torch.ones(batch, len(columns), dtype=torch.bool, device=device)
    if padding is not None:
        real = torch.from_numpy(~padding[:, first:]).to(device)
    rows_at_once, split = max(MASK_ENTRIES_AT_ONCE // (batch * len(columns)), 1), past - first
    within, causal = [], True
    for begin in range(split, len(columns), rows_at_once):
        rows = columns[begin : begin + rows_at_once]
        block = {"q_offset": first + begin, "q_length": len(rows), "allow_is_causal_skip": False}
        seen = sdpa_mask(**request | block)[:, 0]  # type: ignore[index]
        differs = seen != (visibility(rows, columns, options) & real[:, None])
        differs &= real[:, begin : begin + len(rows), None]
        if differs[..., :split].any():
            return None
        causal = causal and not differs.any()
        within.append(seen[..., split:].clone())
    return Pattern(options.window, within=None if causal else torch.cat(within, 1))
