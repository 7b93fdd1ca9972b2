"""Layers that run attention and a recurrence side by side, as in Falcon-H1 and Zamba."""

from typing import Any

from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer

from kvpack.integrations.transformers.layer import PackedLayer
from kvpack.methods import LayerFormat


class PackedHybridLayer(PackedLayer, LinearAttentionLayer):  # type: ignore[misc]
    """The keys and values are packed, and the recurrent state is kept as transformers keeps it."""

    is_compileable = False
    supports_early_init = False

    def __init__(
        self, index: int, layer_format: LayerFormat | None, window: int | None, shared: bool, states: int
    ) -> None:
        PackedLayer.__init__(self, index, layer_format, window, shared)
        LinearAttentionLayer.__init__(self, number_of_states=states)

    def lazy_initialization(self, *keys_and_values: Any, **states: Any) -> None:
        if keys_and_values:
            PackedLayer.lazy_initialization(self, *keys_and_values)
        else:
            LinearAttentionLayer.lazy_initialization(self, **states)

    def reset(self) -> None:
        LinearAttentionLayer.reset(self)
        PackedLayer.reset(self)

    def activate_past_recording(self, **kwargs: Any) -> None:
        LinearAttentionLayer.activate_past_recording(self, **kwargs)

    def crop(self, tokens_to_remove: int) -> None:
        LinearAttentionLayer.crop(self, tokens_to_remove)
        PackedLayer.crop(self, tokens_to_remove)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        LinearAttentionLayer.reorder_cache(self, beam_idx)  # type: ignore[arg-type]
        PackedLayer.reorder_cache(self, beam_idx)
