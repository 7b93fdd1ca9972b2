"""Padding is never stored, so a layer remembers where it was."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Flags = NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class Gaps:
    """Which columns were padding. The record ends with the last of them, so decoding never changes it."""

    flags: Flags  # [batch, columns]

    @classmethod
    def of(cls, flags: Flags) -> Gaps | None:
        columns = np.flatnonzero(flags.any(0))
        return cls(flags[:, : columns[-1] + 1].copy()) if len(columns) else None

    def between(self, first: int, last: int) -> Flags:
        flags = np.zeros((len(self.flags), last - first), np.bool_)
        known = self.flags[:, first:last]
        flags[:, : known.shape[1]] = known
        return flags

    def select(self, rows: Sequence[int]) -> Gaps | None:
        return Gaps.of(self.flags[list(rows)])

    def cut(self, length: int) -> Gaps | None:
        return self if length >= self.flags.shape[1] else Gaps.of(self.flags[:, :length])


def with_chunk(gaps: Gaps | None, past: int, padding: Flags) -> Gaps | None:
    earlier = gaps.between(0, past) if gaps else np.zeros((len(padding), past), np.bool_)
    return Gaps.of(np.concatenate([earlier, padding], 1))


def after_tokens(flags: Flags) -> Flags:
    """The padding that follows a token of its own row. Left padding has none."""
    return flags & np.logical_or.accumulate(~flags, 1)


def padding_first(states: Tensor, padding: Flags) -> Tensor:
    """[batch, heads, tokens, width], with each row's padding moved to its left."""
    if not after_tokens(padding).any():
        return states
    order = torch.from_numpy(np.argsort(~padding, 1, kind="stable")).to(states.device)
    return states.gather(2, order[:, None, :, None].expand_as(states))
