"""Reads a forward pass's mask once, for all layers, without building it."""

from __future__ import annotations

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionMaskInterface

from kvpack.backends.call import AttentionOptions
from kvpack.backends.partial import visibility
from kvpack.integrations.transformers.attention.lazy import LazyMask, Pattern
from kvpack.integrations.transformers.attention.names import is_traceable
from kvpack.integrations.transformers.attention.tracing import TRACING, UNUSUAL_MASK, untraced
from kvpack.integrations.transformers.padding import Flags, suits_kernels
from kvpack.integrations.transformers.passes import Batch, Caller
from kvpack.plumbing.notices import warn_once
from kvpack.plumbing.private_torch import hollow_tensor
from kvpack.plumbing.private_transformers import causal_mask_function

STOCK_MASKS = {name: AttentionMaskInterface()[name] for name in ("sdpa", "eager")}
MASK_ENTRIES_AT_ONCE = 2**22


class KeyCount(int):
    """The `kv_length` of a packed cache."""

    batch: Batch
    window: int | None  # of the layer that was asked


def make_mask(stock: str, **request: Any) -> Tensor | None:
    """The mask function. Without a packed cache, and for encoders, it is the `stock` one."""
    if not torch.compiler.is_dynamo_compiling():
        return _lazy_mask(stock, request)
    traced, TRACING.cache = TRACING.cache, None
    if traced is None:
        plain = type(request["kv_length"]) is not KeyCount and is_traceable(request["config"])
        return STOCK_MASKS[stock](**request) if plain else untraced(_lazy_mask, stock, request)
    if request["q_length"] != 1 and not _is_plain(request):
        raise ValueError("A compiled pass cannot follow this mask. Read this prompt with the model itself.")
    if traced.handle.dtype is torch.int64:  # a graph step has kept the books already
        torch.ops.kvpack.announce(traced.handle, request["batch_size"], request["q_length"], request["attention_mask"])
    return None


def _lazy_mask(stock: str, request: dict[str, Any]) -> Tensor | None:
    keys, stock_mask = request["kv_length"], STOCK_MASKS[stock]
    if type(keys) is not KeyCount:
        return stock_mask(**request)
    request["kv_length"], request["q_offset"] = int(keys), int(request["q_offset"])
    if "allow_is_bidirectional_skip" in request:
        keys.batch.announce(request["q_length"], Caller.ENABLED_MODEL)
        return stock_mask(**request)

    rows, dtype = request["batch_size"], request["dtype"] if stock == "eager" else torch.bool
    shown = keys.batch.show_mask(request.get("attention_mask"), rows)
    mask = hollow_tensor(LazyMask, (rows, 1, request["q_length"], int(keys)), dtype=dtype, device=request["device"])
    mask.past, mask.first, mask.pattern, mask.is_plain = shown.past, request["kv_offset"], None, _is_plain(request)
    if shown.as_stored and request["q_offset"] == shown.past:
        mask.pattern = _find_pattern(request, shown.padding, keys.window)
    if mask.pattern is None and shown.past:
        warn_once(UNUSUAL_MASK)
    mask.whole = cache(partial(stock_mask, **request | {"allow_is_causal_skip": False}))
    return mask


def _is_plain(request: dict[str, Any]) -> bool:
    if request["mask_function"] is causal_mask_function:
        return True
    # transformers gives a window and a chunk the same arguments, each with its size from the config.
    size, config = request.get("local_size"), request.get("config")
    slides = getattr(config, "sliding_window", None) == size
    chunks = getattr(config, "attention_chunk_size", None) == size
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
        seen = STOCK_MASKS["sdpa"](**request | block)[:, 0]
        differs = seen != (visibility(rows, columns, options) & real[:, None])
        differs &= real[:, begin : begin + len(rows), None]
        if differs[..., :split].any():
            return None
        causal = causal and not differs.any()
        within.append(seen[..., split:].clone())
    return Pattern(options.window, within=None if causal else torch.cat(within, 1))
