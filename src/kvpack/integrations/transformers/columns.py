"""transformers counts columns of the batch, and a layer cache counts each sequence's own tokens.

Each function here is about the columns from `first` up to `end`, where the stored ones end.
"""

import numpy as np
import torch
from torch import Tensor

from kvpack.cache.layer import LayerCache
from kvpack.integrations.transformers.padding import Flags, Gaps


def token_counts(store: LayerCache, gaps: Gaps | None, first: int, end: int) -> list[int]:
    if gaps is None:
        return [end - first] * len(store.lengths)
    return (~gaps.between(first, end)).sum(1).tolist()


def are_held(store: LayerCache, gaps: Gaps | None, first: int, end: int) -> bool:
    spans = zip(store.starts, store.lengths, token_counts(store, gaps, first, end), strict=True)
    return all(wanted <= length - start for start, length, wanted in spans)


def keeps_window(store: LayerCache, gaps: Gaps | None, first: int, end: int, window: int) -> bool:
    """Whether a whole window would be left without these columns."""
    spans = zip(store.starts, store.lengths, token_counts(store, gaps, first, end), strict=True)
    return all(not start or length == cut or length - cut >= start + window for start, length, cut in spans)


def read(store: LayerCache, gaps: Gaps | None, first: int, end: int) -> tuple[Tensor, Tensor]:
    """Keys and values, with zeros for padding."""
    with torch.autocast(store.device.type, enabled=False):
        keys, values = store.dequantize() if any(store.lengths) else no_rows(store)
    if gaps is None:
        skipped = keys.shape[2] - (end - first)
        return keys[:, :, skipped:], values[:, :, skipped:]
    padding = gaps.between(first, end)
    return _spread(keys, padding), _spread(values, padding)


def no_rows(store: LayerCache) -> tuple[Tensor, Tensor]:
    config = store.config
    keys = torch.zeros(len(store.lengths), config.kv_heads, 0, config.key_dim, dtype=config.dtype, device=store.device)
    return keys, keys.new_zeros(*keys.shape[:3], config.value_dim)


def _spread(rows: Tensor, padding: Flags) -> Tensor:
    """Lay the last of each sequence's rows into the columns that are not padding, and zeros into the rest."""
    out = rows.new_zeros(*rows.shape[:2], padding.shape[1], rows.shape[3])
    for sequence, flags in enumerate(padding):
        if len(columns := np.flatnonzero(~flags)):
            out[sequence, :, torch.from_numpy(columns).to(rows.device)] = rows[sequence, :, -len(columns) :]
    return out
