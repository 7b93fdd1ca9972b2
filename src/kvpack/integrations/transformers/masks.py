"""Reads a forward pass's mask once, for all layers, without building it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function, eager_mask, sdpa_mask

from kvpack.backends.call import AttentionOptions
from kvpack.backends.partial import visibility
from kvpack.integrations.transformers.padding import Flags, suits_kernels
from kvpack.integrations.transformers.protocol import TRACING, KeyCount, LazyMask, Pattern, is_traceable, make_lazy
from kvpack.plumbing.notices import warn_once

UNUSUAL_MASK = (
    "The fused kernels cannot follow this attention mask, so these steps dequantize the cache, which is correct but "
    "slow. The usual causes are padding on the right, and padding inside a sliding window."
)
MASK_ENTRIES_AT_ONCE = 2**22


def make_mask(stock_mask: Callable[..., Any], **request: Any) -> Tensor | None:
    """The mask function. Without a packed cache, and for encoders, it is `stock_mask`."""
    if not torch.compiler.is_dynamo_compiling():
        return _lazy_mask(stock_mask, request)
    cache, TRACING.cache = TRACING.cache, None
    if cache is None:
        keys = request["kv_length"]
        plain = type(keys) is not KeyCount and is_traceable(request["config"])
        return stock_mask(**request) if plain else _untraced_mask(stock_mask, request)
    if request["q_length"] != 1 and not _is_plain(request):
        raise ValueError("A compiled pass cannot follow this mask. Read this prompt with the model itself.")
    if cache.graphs.handle is None:
        torch.ops.kvpack.announce(cache.handle, request["batch_size"], request["q_length"], request["attention_mask"])
    return None


def _lazy_mask(stock_mask: Callable[..., Any], request: dict[str, Any]) -> Tensor | None:
    keys = request["kv_length"]
    if type(keys) is not KeyCount:
        return stock_mask(**request)
    request["kv_length"], request["q_offset"], layer = int(keys), int(request["q_offset"]), keys.layer
    if "allow_is_bidirectional_skip" in request:
        layer.batch.current.stock_model = False
        return stock_mask(**request)

    rows, past = request["batch_size"], layer.batch.columns
    shown = layer.batch.show_mask(request.get("attention_mask"), rows)
    dtype = request["dtype"] if stock_mask is eager_mask else torch.bool
    mask = make_lazy(LazyMask, (rows, 1, request["q_length"], int(keys)), dtype=dtype, device=request["device"])
    mask.past, mask.first, mask.pattern, mask.is_plain = past, request["kv_offset"], None, _is_plain(request)
    if shown.as_stored and request["q_offset"] == past:
        mask.pattern = _find_pattern(request, shown.padding, layer.sliding_window)
    if mask.pattern is None and past:
        warn_once(UNUSUAL_MASK)
    mask.build = partial(stock_mask, **request | {"allow_is_causal_skip": False})
    return mask


_untraced_mask = torch.compiler.disable(_lazy_mask)


def _is_plain(request: dict[str, Any]) -> bool:
    if request["mask_function"] is causal_mask_function:
        return True
    # transformers gives a window and a chunk the same arguments, each with its size from the config.
    size, config = request.get("local_size"), request.get("config")
    slides, chunks = (
        getattr(config, "sliding_window", None) == size,
        getattr(config, "attention_chunk_size", None) == size,
    )
    return bool(size and request.get("allow_is_causal_skip")) and slides != chunks


def _find_pattern(request: dict[str, Any], padding: Flags | None, layer_window: int | None) -> Pattern | None:
    """`request` is what a mask function is given. None means that only the stock attention can follow it."""
    size, past = request.get("local_size"), request["q_offset"]
    pattern: Pattern | None
    if request["mask_function"] is causal_mask_function:
        # A single token is given only what its layer's window holds, even where the mask itself has no window.
        is_cut = request["kv_offset"] and request["q_length"] == 1
        pattern = Pattern(window=layer_window if is_cut else None)
    elif _is_plain(request):
        slides = getattr(request["config"], "sliding_window", None) == size
        pattern = Pattern(window=size) if slides else Pattern(chunk=size)
    else:
        pattern = _measured_pattern(request, padding, past, size or layer_window)
    if pattern is None or padding is None or suits_kernels(padding, past, pattern.window, pattern.chunk):
        return pattern
    return None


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
