"""Reads a forward pass's mask once, for all layers, without building it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function, eager_mask, sdpa_mask

from kvpack.backends.call import AttentionOptions
from kvpack.backends.partial import visibility
from kvpack.integrations.transformers.chunk import Pass
from kvpack.integrations.transformers.layer import PackedLayer
from kvpack.integrations.transformers.lazy import LazyTensor
from kvpack.integrations.transformers.padding import Flags, after_tokens
from kvpack.notices import warn_once

MASK_ENTRIES_AT_ONCE = 2**22
UNUSUAL_MASK = (
    "The fused kernels cannot follow this attention mask, so these steps dequantize the cache, which is correct but "
    "slow. The usual causes are padding on the right, and padding inside a sliding window."
)


class KeyCount(int):
    """The `kv_length` of a packed cache. A mask function is handed this number, but never the cache."""

    layer: PackedLayer
    announced: Pass


class Pattern(NamedTuple):
    """A mask that the kernels can follow: causal over the stored tokens, within these limits."""

    window: int | None = None
    chunk: int | None = None
    within: Tensor | None = None  # bool [batch, tokens, tokens], where the new tokens are not causal among themselves


class LazyMask(LazyTensor):
    pattern: Pattern | None
    past: int
    first: int
    build: Callable[[], Tensor]
    _built: Tensor | None = None

    def materialize(self) -> Tensor:
        if self._built is None:
            self._built = self.build().contiguous()
        return self._built

    def __getitem__(self, index: Any) -> Tensor:
        """Layers that share keys may run on the last queries only, and cut the mask to match."""
        everything = slice(None)
        if isinstance(index, tuple) and len(index) == 4 and all(isinstance(part, slice) for part in index):
            first, last, stride = index[2].indices(self.shape[2])
            if index[0] == index[1] == index[3] == everything and first < last == self.shape[2] and stride == 1:
                return self._last_rows(first)
        return super().__getitem__(index)

    def _last_rows(self, first: int) -> LazyMask:
        batch, _, rows, columns = self.shape
        part = LazyMask.shaped((batch, 1, rows - first, columns), self.dtype, self.device)
        part.pattern, part.past, part.first = self.pattern, self.past, self.first
        part.build = lambda: self.materialize()[:, :, first:]
        return part


def make_mask(stock_mask: Callable[..., Any], **request: Any) -> Tensor | None:
    """The mask function. Without a packed cache, and for encoders, it is `stock_mask`."""
    keys = request["kv_length"]
    if not isinstance(keys, KeyCount):
        return stock_mask(**request)
    request["kv_length"], keys.announced.stock_model = int(keys), False
    if "allow_is_bidirectional_skip" in request:
        return stock_mask(**request)

    past, tokens = keys.announced.past, request["q_length"]
    padding = _padding(request.get("attention_mask"), request["batch_size"], past + tokens)
    as_stored = _announce(padding, keys.layer, keys.announced)
    dtype = request["dtype"] if stock_mask is eager_mask else torch.bool
    mask = LazyMask.shaped((request["batch_size"], 1, tokens, int(keys)), dtype, torch.device(request["device"]))
    mask.past, mask.first = past, request["kv_offset"]
    mask.pattern = _pattern(request, padding, past) if as_stored else None
    if mask.pattern is None and past:
        warn_once(UNUSUAL_MASK)
    mask.build = partial(stock_mask, **request | {"allow_is_causal_skip": False})
    return mask


def _padding(attention_mask: Tensor | None, batch: int, columns: int) -> Flags | None:
    if attention_mask is None:
        return None
    attended = attention_mask.cpu().numpy()[:, :columns]
    if attended.shape[1] == columns and attended.all():
        return None
    padding = np.ones((batch, columns), np.bool_)  # transformers hides the columns that a short mask lacks
    padding[:, : attended.shape[1]] = ~attended
    return padding


def _announce(padding: Flags | None, layer: PackedLayer, announced: Pass) -> bool:
    """Tell the layers which new tokens are padding. True if the mask shows exactly the past that is stored."""
    past = announced.past
    if past and padding is not None and len(padding) != layer.rows:
        raise ValueError(f"The batch has {len(padding)} sequences, but this cache holds {layer.rows}.")
    if padding is not None and padding[:, past:].any():
        announced.padding = padding[:, past:]
        announced.padding_counts = announced.padding.sum(1).tolist()
    if layer.gaps is None:
        return padding is None or not padding[:, :past].any()
    dropped = layer.gaps.between(0, past)
    if padding is None or (dropped & ~padding[:, :past]).any():
        raise ValueError(
            "The attention_mask shows tokens that were padding when this cache read them, and it did not keep those. "
            f"Pass a mask that covers the {past} cached columns, with their zeros, and then the new ones."
        )
    return np.array_equal(dropped, padding[:, :past])


def _pattern(request: dict[str, Any], padding: Flags | None, past: int) -> Pattern | None:
    function, size = request["mask_function"], request.get("local_size")
    if request["q_offset"] != past:
        return None
    if function is causal_mask_function:
        pattern: Pattern | None = Pattern()
    elif size and request.get("allow_is_causal_skip"):
        pattern = Pattern(window=size) if _slides(function, size, request["device"]) else Pattern(chunk=size)
    else:
        pattern = _measured_pattern(request, padding, past)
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


def _measured_pattern(request: dict[str, Any], padding: Flags | None, past: int) -> Pattern | None:
    """Evaluate a mask with an overlay, such as image tokens that see each other, a few rows at a time."""
    batch, tokens, first, device = request["batch_size"], request["q_length"], request["kv_offset"], request["device"]
    options = AttentionOptions(window=request.get("local_size"))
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
