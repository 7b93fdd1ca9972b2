"""Follows requests into and out of their slots of the side pool. All of this runs between forward passes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kvpack.integrations.vllm.layer import ServedLayer
from kvpack.pages import PAGE_TOKENS


class SinkHome(NamedTuple):
    """Where a layer's sinks wait for a prefix hit."""

    layer: ServedLayer
    blocks: Tensor
    group: int  # which of a request's lists of blocks holds its sink block


class Requests:
    """A request's slot is its index in the model runner. Slots are not cleared: no span reaches a former row."""

    def __init__(self, layers: Sequence[ServedLayer], slots: int, device: torch.device) -> None:
        self.layers = layers
        self.homes: list[SinkHome] = []
        #: For each slot, the first position that its request wrote there.
        self.first_exact = torch.zeros(slots, dtype=torch.int32, device=device)
        #: False while vLLM runs a dummy batch, whose rows name slots that real requests hold.
        self.live = False
        self._slots: dict[str, int] = {}
        self._unsaved: dict[str, Sequence[Sequence[int]]] = {}

    def admit(self, request: str, slot: int, computed: int, block_ids: Sequence[Sequence[int]]) -> None:
        """A new or resumed request, with `computed` tokens from the prefix cache; or one whose input goes on."""
        source, self._slots[request] = self._slots.get(request), slot
        if not computed:
            self.first_exact[slot].fill_(0)
            self._unsaved[request] = [blocks[:1] for blocks in block_ids]
        elif source is None:
            self.first_exact[slot].fill_(computed - computed % PAGE_TOKENS)
            for layer, blocks, group in self.homes:
                layer.load_sinks(blocks, block_ids[group][0], slot)
        elif source != slot:
            self.first_exact[slot] = self.first_exact[source]
            for layer in self.layers:
                layer.move(source, slot)

    def advance(self, lengths: Mapping[str, int]) -> None:
        """Call after a step with the lengths that it reached. A prefix can be hit once its first page is full."""
        for request in [request for request in self._unsaved if lengths.get(request, 0) >= PAGE_TOKENS]:
            block_ids = self._unsaved.pop(request)
            for layer, blocks, group in self.homes:
                layer.save_sinks(blocks, block_ids[group][0], self._slots[request])

    def release(self, requests: Iterable[str]) -> None:
        for request in requests:
            self._slots.pop(request, None)
            self._unsaved.pop(request, None)
