"""Attention to the tokens that a model's indexer selects, as in DeepSeek-V3.2, GLM-5 and Qwen4.

Such a module gives attention the selected columns as `indices`, and a mask that it built from them. The indices say
everything, since flash attention gets no mask beside them. The indexer and its cache are left alone.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kvpack.integrations.transformers.passes import Chunk


def indices_of(query: Tensor, mask: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """[batch, tokens, count], if all heads share a selection."""
    indices = kwargs.get("indices")
    if type(mask) is not Tensor or type(indices) is not Tensor or indices.is_floating_point():
        return None
    return indices if indices.shape[:-1] == (len(query), query.shape[2]) else None


def as_positions(chunk: Chunk, indices: Tensor) -> Tensor:
    """Positions count from the end of the left padding, unless the model never showed it and so it was stored."""
    if (padding := chunk.batch.mask.padding) is not None:
        indices = indices - torch.from_numpy(padding.sum(1)).to(indices.device)[:, None, None]
    return indices.to(torch.int32).contiguous()


def is_causal_selection(indices: Tensor, mask: Tensor) -> bool:
    """Whether both show each query of a short first chunk the tokens up to its own, and each of them once."""
    columns = torch.arange(indices.shape[1], device=indices.device)
    causal, shown = columns[:, None] >= columns, mask if mask.dtype is torch.bool else mask == 0
    counts = (indices[..., None] == columns).sum(2)
    return shown.shape[-2:] == causal.shape and bool((counts == causal).all() and (shown == causal).all())
