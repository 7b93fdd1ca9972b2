"""Reads a forward pass's mask once, for all layers, without building it."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.masking_utils import eager_mask

from kvpack.integrations.transformers.chunk import Pass
from kvpack.integrations.transformers.layer import PackedLayer
from kvpack.integrations.transformers.lazy import LazyTensor
from kvpack.integrations.transformers.padding import Flags
from kvpack.integrations.transformers.patterns import Pattern, find_pattern
from kvpack.notices import warn_once

UNUSUAL_MASK = (
    "The fused kernels cannot follow this attention mask, so these steps dequantize the cache, which is correct but "
    "slow. The usual causes are padding on the right, and padding inside a sliding window."
)


class KeyCount(int):
    """The `kv_length` of a packed cache. A mask function is handed this number, but never the cache."""

    layer: PackedLayer
    announced: Pass


class LazyMask(LazyTensor):
    pattern: Pattern | None
    past: int
    first: int
    build: Callable[[], Tensor]
    _built: Tensor | None = None

    @cached_property
    def device_type(self) -> str:
        return self.device.type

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

    def on(self, device: torch.device) -> LazyMask:
        moved = LazyMask.shaped(self.shape, self.dtype, device)
        moved.pattern, moved.past, moved.first = self.pattern, self.past, self.first
        if self.pattern is not None and self.pattern.within is not None:
            moved.pattern = self.pattern._replace(within=self.pattern.within.to(device))
        moved.build = lambda: self.materialize().to(device)
        return moved


@torch.compiler.disable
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
    mask.pattern = find_pattern(request, padding, keys.layer) if as_stored else None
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
    announced.padding = announced.padding_counts = None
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
