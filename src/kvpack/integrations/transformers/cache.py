"""The transformers cache whose attention layers are packed."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig
from transformers.cache_utils import LinearAttentionCacheLayerMixin

from kvpack.cache.file import read_cache_file, write_cache_file
from kvpack.files import FilePath
from kvpack.integrations.transformers.chunk import Pass
from kvpack.integrations.transformers.layer import INTERRUPTED, PackedLayer
from kvpack.integrations.transformers.masks import KeyCount
from kvpack.integrations.transformers.recipe import Recipe
from kvpack.integrations.transformers.stock_layers import batch_rows, stock_nbytes
from kvpack.methods.spec import name_layers
from kvpack.notices import warn_once

if TYPE_CHECKING:
    from kvpack.planning import Plan


class PackedCache(DynamicCache):
    """Fused on a model that went through `kvpack.enable`, and correct on any other.

    `kv_cache_dtype` is what `enable` accepts, or the plan that it returned. Layers that store no keys and values, or
    that no format can hold, are kept as transformers keeps them.
    """

    def __init__(
        self,
        config: PreTrainedConfig,
        kv_cache_dtype: FilePath | Plan | Recipe = "auto",
        *,
        quantization_param_path: FilePath | None = None,
        calibration: FilePath | None = None,
    ) -> None:
        if not isinstance(config, PreTrainedConfig):
            raise TypeError(f"PackedCache needs a model's config, such as model.config, not {type(config).__name__}.")
        super().__init__(config=config)
        if not isinstance(recipe := kv_cache_dtype, Recipe):
            recipe = Recipe.for_config(config, recipe, quantization_param_path, calibration)
        self.config, self.recipe = config, recipe
        self.layers = recipe.pack(self.layers)
        self.packed_layers: list[PackedLayer] = [layer for layer in self.layers if isinstance(layer, PackedLayer)]
        if recipe is not kv_cache_dtype:
            self._report_stock_layers()
        self.has_recurrent_state = any(isinstance(layer, LinearAttentionCacheLayerMixin) for layer in self.layers)
        #: Set while a change is under way that an interruption would leave half done.
        self.changing = False
        #: A recurrent state does not show how far a pass got, so an enabled model says when one begins and ends.
        self.watched = self.running = False

    @property
    def plan(self) -> Plan:
        return self.recipe.plan

    @property
    def nbytes(self) -> int:
        """All memory held: codes, scales, exact rows, unused room, and the layers that are not packed."""
        self._settle()
        packed = sum(layer.store.nbytes for layer in self.packed_layers if layer.store)
        return packed + sum(map(stock_nbytes, self.layers))

    @property
    def batch_size(self) -> int:
        return next(filter(None, map(batch_rows, self.layers)), -1)

    def save(self, path: FilePath) -> None:
        """Write a safetensors file. An interrupted write leaves the old file whole."""
        from kvpack.integrations.transformers.saving import cache_to_file

        write_cache_file(path, cache_to_file(self))

    @classmethod
    def load(cls, path: FilePath, config: PreTrainedConfig, device: torch.device | str = "cpu") -> PackedCache:
        """Read what `save` wrote. Packed layers move to their own devices when the model first uses them."""
        from kvpack.integrations.transformers.saving import cache_from_file

        return cache_from_file(read_cache_file(path), path, config, device)

    @torch.compiler.disable
    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        layer = self.layers[layer_idx]
        # A layer must not get a second chunk while the last layer still waits for the first.
        if self.changing or (getattr(layer, "announced", True) is None and self.packed_layers[-1].announced):
            raise RuntimeError(INTERRUPTED)
        return layer.update(key_states, value_states, *args, **kwargs)  # type: ignore[union-attr]

    @torch.compiler.disable
    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        """Every forward pass begins here. Some models ask again before each layer."""
        length, offset = super().get_mask_sizes(query_length, layer_idx)
        self.running |= self.watched
        if not self.packed_layers:
            return length, offset
        keys = KeyCount(length)
        asked = self.layers[min(layer_idx, len(self.layers) - 1)]
        keys.layer = asked if isinstance(asked, PackedLayer) else self.packed_layers[0]
        keys.layer.settle()
        keys.announced = keys.layer.announced or Pass(
            keys.layer.length, stock_model=True, last_layer=self.packed_layers[-1].index
        )
        if keys.layer.announced is None:
            for layer in self.packed_layers:
                layer.announced = keys.announced
        return keys, offset

    def can_crop(self, tokens: int) -> bool:
        """Whether the last `tokens` can still be removed. Windows and recurrences forget, unless they record."""
        length = int(self.get_seq_length())
        return not tokens or all(_can_crop(layer, tokens, length) for layer in self.layers)

    def crop(self, tokens_to_remove: int) -> None:
        """Remove the last `-tokens_to_remove` tokens. What is kept is not rounded again."""
        count = -int(tokens_to_remove)
        if count < 0:
            raise ValueError(f"crop takes the number of tokens to remove as a negative number: {count}, not {-count}.")
        if not self.can_crop(count):
            raise ValueError(
                f"Cannot remove {count} tokens: a sliding window or a recurrent layer has forgotten what came before "
                "them. Call activate_past_recording() before the tokens that may have to go."
            )
        with self._change():
            for layer in self.layers:
                if count or getattr(layer, "record_past", False):
                    layer.crop(-count)  # type: ignore[union-attr]

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._select(beam_idx.tolist())

    def batch_repeat_interleave(self, repeats: int) -> None:
        if repeats < 1:
            raise ValueError(f"repeats must be at least 1, not {repeats}.")
        self._settle()
        self._select([row for row in range(self.batch_size) for _ in range(repeats)])

    def batch_select_indices(self, indices: Tensor | Sequence[int]) -> None:
        self._settle()
        if (batch := self.batch_size) > 0:
            chosen = torch.as_tensor(indices).cpu()
            try:
                self._select(torch.arange(batch)[chosen].flatten().tolist())
            except IndexError:
                raise ValueError(f"Cannot select {chosen.tolist()} from a batch of {batch}.") from None

    def reset(self) -> None:
        super().reset()
        self.changing = self.watched = self.running = False

    def check_whole(self) -> None:
        """Refuse a cache whose layers were left holding different tokens."""
        self._settle()
        lengths = {layer.length for layer in self.packed_layers}
        if len(lengths) > 1 or self.running:
            raise RuntimeError(INTERRUPTED)

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise TypeError("A PackedCache cannot be pickled. Use its save() and PackedCache.load().")

    def __copy__(self) -> PackedCache:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> PackedCache:
        """The copy shares the pages, until either side writes to one."""
        self._settle()
        twin = copy.copy(self)
        twin.layers = [copy.deepcopy(layer, memo) for layer in self.layers]
        twin.packed_layers = [layer for layer in twin.layers if isinstance(layer, PackedLayer)]
        return twin

    def _report_stock_layers(self) -> None:
        planned = [layer.index for layer in self.plan.layers if layer.format is not None and layer.format.quantized]
        stock = sorted(set(planned) - {layer.index for layer in self.packed_layers})
        if stock and not self.packed_layers:
            raise ValueError(f"Cannot store {self.plan.kv_cache_dtype}: this model keeps a cache of its own kind.")
        if stock:
            warn_once(f"Left unquantized, because the model keeps its own kind of cache there: {name_layers(stock)}.")

    def _settle(self) -> None:
        if self.changing:
            raise RuntimeError(INTERRUPTED)
        for layer in self.packed_layers:
            layer.settle()

    @contextmanager
    def _change(self) -> Iterator[None]:
        self._settle()
        self.changing = True
        yield
        self.changing = False

    def _select(self, rows: list[int]) -> None:
        self._settle()
        if (batch := self.batch_size) < 0:
            return
        if not rows or not all(0 <= row < batch for row in rows):
            raise ValueError(f"The rows to select must be one or more of 0 to {batch - 1}, not {rows}.")
        indices = torch.tensor(rows)
        with self._change():
            for layer in self.layers:
                layer.reorder_cache(indices)  # type: ignore[arg-type]


def _can_crop(layer: Any, tokens: int, length: int) -> bool:
    recording = getattr(layer, "record_past", False)
    summarizes = isinstance(layer, LinearAttentionCacheLayerMixin) or getattr(layer, "compression_tails", None)
    if summarizes and not recording:
        return False
    if isinstance(layer, PackedLayer):
        return layer.can_cut_to(layer.get_seq_length() - tokens)
    return recording or length < (getattr(layer, "sliding_window", None) or length + 1)
