"""The head statistics that all requests share: measured at start-up, or taken from a calibration file."""

import torch
from torch import Tensor

from kvpack.codecs.statistics import channel_balance, finite_or_zero
from kvpack.pages import RING_TOKENS, SINK_TOKENS


class Observer:
    """Watches one layer read a few passages."""

    def __init__(self) -> None:
        self._keys: list[Tensor] = []
        self._moment = torch.zeros(())

    def add(self, queries: Tensor, keys: Tensor) -> None:
        """Both are [tokens, heads, width], from a passage's first token on."""
        first = SINK_TOKENS if len(keys) > 2 * SINK_TOKENS else 0
        grouped = finite_or_zero(queries[first:]).float().transpose(0, 1).reshape(keys.shape[1], -1, keys.shape[2])
        self._moment = self._moment + (grouped.mT @ grouped).cpu()
        self._keys.append(keys[first:].transpose(0, 1).to("cpu", torch.float32, copy=True))

    def statistics(self, shaped: bool = True) -> tuple[Tensor, Tensor]:
        """The balance is the geometric mean of what a cache would choose from each pair of pages."""
        pairs = torch.cat(self._keys, 1).unfold(1, RING_TOKENS, RING_TOKENS).mT.unbind(1)
        balances = torch.stack([channel_balance(pair, self._moment, shaped) for pair in pairs])
        return balances.log().mean(0).exp(), self._moment


def heads_of_rank(kv_heads: int, rank: int, ranks: int) -> slice:
    """With more ranks than heads, neighbouring ranks hold copies of one head."""
    first = rank * kv_heads // ranks
    return slice(first, first + max(kv_heads // ranks, 1))
