"""Layers that keep a state of their own beside their keys and values. That state stays as transformers keeps it."""

from typing import Any

from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import LinearAttentionLayer

from kvpack.integrations.transformers.layer import PackedLayer
from kvpack.methods import LayerFormat

# Its name changed within the supported range.
IndexedLayer: Any = getattr(cache_utils, "DynamicCompressedLayer", None) or vars(cache_utils)["DynamicIndexedLayer"]


class PackedHybridLayer(PackedLayer, LinearAttentionLayer):  # type: ignore[misc]
    """Attention and a recurrence side by side, as in Falcon-H1 and Zamba."""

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

    def activate_past_recording(self, *args: Any, **kwargs: Any) -> None:
        LinearAttentionLayer.activate_past_recording(self, *args, **kwargs)

    def crop(self, tokens_to_remove: int) -> None:
        LinearAttentionLayer.crop(self, tokens_to_remove)
        PackedLayer.crop(self, tokens_to_remove)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        LinearAttentionLayer.reorder_cache(self, beam_idx)  # type: ignore[arg-type]
        PackedLayer.reorder_cache(self, beam_idx)


class PackedIndexedLayer(IndexedLayer, PackedLayer):
    """Sparse attention with an index, as in DeepSeek-V3.2. The stock class's `super()` calls reach `PackedLayer`."""

    def __init__(self, index: int, layer_format: LayerFormat | None, window: int | None, shared: bool) -> None:
        for name, value in vars(IndexedLayer()).items():
            if name not in _PROPERTIES:
                setattr(self, name, value)
        PackedLayer.__init__(self, index, layer_format, window, shared)


_PROPERTIES = ("keys", "values", "is_initialized")


def own_state(layer: Any) -> dict[str, Any]:
    """The attributes of any cache layer that transformers' own code looks after."""
    if not isinstance(layer, PackedLayer):
        return vars(layer)
    ours = vars(PackedLayer(0, None, None, False)).keys() - (
        {"record_past"} if type(layer) is not PackedLayer else set()
    )
    return {name: value for name, value in vars(layer).items() if name not in ours}
