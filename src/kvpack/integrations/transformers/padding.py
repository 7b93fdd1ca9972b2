"""transformers counts the columns of a batch, and the runtime each sequence's own tokens: padding is never stored."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

#: [batch, columns], true for padding.
Flags = NDArray[np.bool_]


@dataclass
class Columns:
    """Those that a cache has read."""

    count: int = 0
    #: It ends with the last padding, so that decoding never changes it.
    padding: Flags | None = None

    def flags(self, rows: int, first: int, last: int) -> Flags:
        flags = np.zeros((rows, last - first), np.bool_)
        if self.padding is not None:
            known = self.padding[:, first:last]
            flags[:, : known.shape[1]] = known
        return flags

    def tokens_from(self, rows: int, first: int) -> list[int]:
        """How many tokens each sequence has from this column on."""
        first = max(first, 0)
        if self.padding is None:
            return [self.count - first] * rows
        return (self.count - first - self.padding[:, first:].sum(1)).tolist()

    def extended(self, count: int, padding: Flags | None) -> Columns:
        if padding is None:
            return Columns(self.count + count, self.padding)
        whole = np.hstack([self.flags(len(padding), 0, self.count), padding])
        return Columns(self.count + count, trimmed(whole))

    def keep(self, rows: slice | list[int], count: int) -> None:
        self.count, self.padding = count, None if self.padding is None else trimmed(self.padding[rows, :count])


def trimmed(flags: Flags) -> Flags | None:
    columns = np.flatnonzero(flags.any(0))
    return flags[:, : columns[-1] + 1].copy() if len(columns) else None


def of_mask(attention_mask: Tensor | None, batch: int, columns: int) -> Flags | None:
    if attention_mask is None:
        return None
    attended = attention_mask.cpu().numpy()[:, :columns]
    if attended.shape[1] == columns and attended.all():
        return None
    padding = np.ones((batch, columns), np.bool_)  # transformers hides the columns that a short mask lacks
    padding[:, : attended.shape[1]] = ~attended
    return padding


def after_tokens(flags: Flags) -> Flags:
    """The padding that follows a token of its own row. Left padding has none."""
    return flags & np.logical_or.accumulate(~flags, 1)


def suits_kernels(padding: Flags, past: int, window: int | None, chunk: int | None) -> bool:
    """Whether the kernels compute what a causal mask with these limits and this padding asks for."""
    # They give padding no output, which is fine unless a token is sampled from it.
    if after_tokens(padding[:, past:]).any() or after_tokens(padding)[:, -1].any():
        return False
    # Windows and chunks count columns, and the kernels count tokens: they agree unless padding lies between.
    reach = max(past + 1 - window, 0) if window else 0
    return (window or chunk or padding.shape[1]) >= padding.shape[1] or not after_tokens(padding)[:, reach:].any()


def padding_first(states: Tensor, padding: Flags) -> Tensor:
    """[batch, heads, tokens, width], with each row's padding moved to its left."""
    if not after_tokens(padding).any():
        return states
    order = torch.from_numpy(np.argsort(~padding, 1, kind="stable")).to(states.device)
    return states.gather(2, order[:, None, :, None].expand_as(states))


def spread(rows: Tensor, padding: Flags) -> Tensor:
    """Lay the last of each sequence's rows into the columns that are not padding, and zeros into the rest."""
    if not padding.any():
        return rows[:, :, rows.shape[2] - padding.shape[1] :]
    out = rows.new_zeros(*rows.shape[:2], padding.shape[1], rows.shape[3])
    for sequence, flags in enumerate(padding):
        if len(columns := np.flatnonzero(~flags)):
            out[sequence, :, torch.from_numpy(columns).to(rows.device)] = rows[sequence, :, -len(columns) :]
    return out
