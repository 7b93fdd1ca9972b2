"""The transformers cache whose attention layers are packed."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from transformers import DynamicCache, PreTrainedConfig
from transformers.cache_utils import CacheLayerMixin, LinearAttentionCacheLayerMixin

from kvpack.cache.checks import checked_rows
from kvpack.cache.file import read_cache_file, write_cache_file
from kvpack.cache.operators import handle_of
from kvpack.integrations.transformers import compiled
from kvpack.integrations.transformers.batch import Batch
from kvpack.integrations.transformers.layers import (
    PACKED_KINDS,
    PackedLayer,
    SharedChanges,
    stock_nbytes,
    stock_tensors,
)
from kvpack.integrations.transformers.passes import Observer
from kvpack.integrations.transformers.protocol import TRACING, Handoff, KeyCount, is_traceable
from kvpack.integrations.transformers.recipe import Recipe, as_it_runs
from kvpack.integrations.transformers.saving import contents as saving
from kvpack.methods.spec import name_layers
from kvpack.planning import Plan
from kvpack.plumbing.files import FilePath
from kvpack.plumbing.notices import warn_once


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
        packable = {
            planned.index: stock
            for stock, planned in zip(self.layers, recipe.plan.layers, strict=False)
            if planned.format is not None and type(stock) in PACKED_KINDS
        }
        self.config, self.handle = config, handle_of(self)
        self.batch = Batch(recipe, {index: getattr(stock, "sliding_window", None) for index, stock in packable.items()})
        self._changes = SharedChanges(self.batch)
        for index, stock in packable.items():
            self.layers[index] = PACKED_KINDS[type(stock)](self._changes, index, stock)
        if recipe is not kv_cache_dtype:
            self._report_stock_layers()
        self.has_recurrent_state = any(isinstance(layer, LinearAttentionCacheLayerMixin) for layer in self.layers)
        #: Of a model whose images take fewer positions than tokens: the difference, for each sequence.
        self.rope_deltas: Tensor | None = None
        self.graphs = compiled.Graphs()
        self._all_packed = bool(packable) and len(packable) == sum(isinstance(x, CacheLayerMixin) for x in self.layers)
        self._has_images = config.get_text_config(decoder=True) is not config

    @property
    def recipe(self) -> Recipe:
        return self.batch.recipe

    @property
    def plan(self) -> Plan:
        """With the backends that really hold the layers."""
        return as_it_runs(self.recipe.plan, stored_by={i: x.backend.name for i, x in self.batch.model.stores.items()})

    @property
    def packed_layers(self) -> list[PackedLayer]:
        return [layer for layer in self.layers if isinstance(layer, PackedLayer)]

    @property
    def observer(self) -> Observer | None:
        """Is called after each fused attention, and may return a tensor to use in place of its output."""
        return self.batch.observer

    @observer.setter
    def observer(self, observer: Observer | None) -> None:
        self.batch.observer = observer

    @property
    def nbytes(self) -> int:
        """All memory held: codes, scales, exact rows, unused room, and the layers that are not packed."""
        self.batch.store_pending()
        if self.batch.current is None:
            self.batch.settle()
        return self.batch.model.nbytes() + sum(map(stock_nbytes, self.layers))

    @property
    def batch_size(self) -> int:
        if self.batch.columns or self.batch.model.stores.keys() & {*self.batch.model.written, self.batch.pending_layer}:
            return self.batch.rows
        return next((len(tensor) for layer in self.layers for tensor in stock_tensors(vars(layer))), -1)

    def save(self, path: FilePath) -> None:
        """Write a safetensors file. An interrupted write leaves the old file whole."""
        write_cache_file(path, saving.cache_to_file(self))

    @classmethod
    def load(cls, path: FilePath, config: PreTrainedConfig, device: torch.device | str = "cpu") -> PackedCache:
        """Read what `save` wrote. Packed layers move to their own devices when the model first uses them."""
        return saving.cache_from_file(cls, read_cache_file(path), path, config, device)

    def reserve(self, tokens: int) -> None:
        """Make room for every sequence to reach this length, so that the cache's memory does not move until then."""
        self.batch.settle()
        self.batch.model.reserve(tokens)
        self.graphs.reserved = tokens

    def graph_step(self, tokens: int = 1) -> AbstractContextManager[None]:
        """Keeps the books of one step of `tokens` around a block, in which a forward pass only launches kernels.

        Such a pass can be captured in a CUDA graph, and a later block can replay that instead. It needs `position_ids`.
        """
        return compiled.graph_step(self, tokens)

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        layer: Any = self.layers[layer_idx]
        if not is_dynamo_compiling():
            if type(layer) is PackedLayer:
                return self.batch.take(layer.index, key_states, value_states).lazy_pair()
            return layer.update(key_states, value_states, *args, **kwargs)
        if type(layer) is not PackedLayer or not self._traces(key_states.shape[2]):
            return _untraced(layer.update, key_states, value_states, *args, **kwargs)
        keys, values = key_states[:, :, :0], value_states[:, :, :0]
        keys.handoff = Handoff(self, layer, key_states, value_states)  # type: ignore[attr-defined]
        return keys, values

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        if not is_dynamo_compiling():
            return super().get_seq_length(layer_idx)
        if self._traces(1):  # a number would be compiled in
            packed = layer_idx < len(self.layers) and type(self.layers[layer_idx]) is PackedLayer
            return torch.ops.kvpack.length(self.handle, layer_idx) if packed else super().get_seq_length(layer_idx)
        return _untraced(self.get_seq_length, layer_idx)

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        """Every forward pass begins here."""
        if is_dynamo_compiling():
            if not self._traces(query_length):
                return _untraced(self.get_mask_sizes, query_length, layer_idx)
            TRACING.cache = self
            return -1, 0  # any mask function but ours fails on this
        if not self.batch.windows:
            return super().get_mask_sizes(query_length, layer_idx)
        current = self.batch.announce(query_length)
        current.stock_model = current.stock_model is not False
        length, offset = super().get_mask_sizes(query_length, layer_idx)
        keys, asked = KeyCount(length), self.layers[min(layer_idx, len(self.layers) - 1)]
        keys.layer = asked if isinstance(asked, PackedLayer) else self.layers[min(self.batch.windows)]
        return keys, offset

    def can_crop(self, tokens: int) -> bool:
        """Whether the last `tokens` can still be removed. Windows and recurrences forget, unless they record."""
        length = int(self.get_seq_length())
        return not tokens or (self.batch.can_crop(tokens) and all(_can_crop(each, length) for each in self.layers))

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
        with self._changing():
            for layer in self.layers:
                if count or getattr(layer, "record_past", False):
                    layer.crop(-count)  # type: ignore[union-attr]
            self.batch.crop(count)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._select(beam_idx.tolist())

    def batch_repeat_interleave(self, repeats: int) -> None:
        if repeats < 1:
            raise ValueError(f"repeats must be at least 1, not {repeats}.")
        self._select([row for row in range(self.batch_size) for _ in range(repeats)])

    def batch_select_indices(self, indices: Tensor | Sequence[int]) -> None:
        if (batch := self.batch_size) > 0:
            chosen = torch.as_tensor(indices).cpu()
            try:
                self._select(torch.arange(batch)[chosen].flatten().tolist())
            except IndexError:
                raise ValueError(f"Cannot select {chosen.tolist()} from a batch of {batch}.") from None

    def reset(self) -> None:
        super().reset()
        self.batch.reset()
        self.rope_deltas, self.graphs = None, compiled.Graphs()

    def check_whole(self) -> None:
        """Refuse a cache whose layers were left holding different tokens."""
        self.batch.settle()

    def repacked(self, recipe: Recipe, chunks: Mapping[int, tuple[Tensor, Tensor, Tensor | None]]) -> PackedCache:
        """A copy whose packed layers hold these keys and values instead, stored by `recipe` with these queries."""
        twin = copy.deepcopy(self)
        batch = twin.batch
        batch.recipe = recipe
        batch.reset()
        for layer, (keys, values, queries) in sorted(chunks.items()):
            batch.take(layer, keys, values)
            batch.store_pending(queries)
        batch.settle()
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise TypeError("A PackedCache cannot be pickled. Use its save() and PackedCache.load().")

    def __copy__(self) -> PackedCache:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), handle=handle_of(twin), graphs=compiled.Graphs())
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> PackedCache:
        """The copy shares the pages, until either side writes to one."""
        twin = copy.copy(self)
        twin.batch, twin._changes, twin.layers = copy.deepcopy((self.batch, self._changes, self.layers), memo)
        return twin

    def _traces(self, tokens: int) -> bool:
        if self.has_recurrent_state and not self.batch.watched:  # nothing in a graph could tell that it was cut short
            return False
        # Image tokens may attend to each other, which a trace cannot look into.
        return self._all_packed and is_traceable(self.config) and (not self._has_images or tokens == 1)

    def _report_stock_layers(self) -> None:
        planned = [layer.index for layer in self.plan.layers if layer.format is not None and layer.format.quantized]
        stock = sorted(set(planned) - self.batch.windows.keys())
        if stock and not self.batch.windows:
            raise ValueError(f"Cannot store {self.plan.kv_cache_dtype}: this model keeps a cache of its own kind.")
        if stock:
            warn_once(f"Left unquantized, because the model keeps its own kind of cache there: {name_layers(stock)}.")

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self.batch.changing():
            try:
                self._changes.made_already = True
                yield
            finally:
                self._changes.made_already = False

    def _select(self, rows: list[int]) -> None:
        if (batch := self.batch_size) < 0:
            return
        checked_rows(rows, batch)
        indices = torch.tensor(rows)
        with self._changing():
            for layer in self.layers:
                layer.reorder_cache(indices)  # type: ignore[arg-type]
            self.batch.select(rows)
            if self.rope_deltas is not None and len(self.rope_deltas) == batch:
                self.rope_deltas = self.rope_deltas[rows]


@torch.compiler.disable
def _untraced(function: Any, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _can_crop(layer: Any, length: int) -> bool:
    """As far as transformers' own part of the layer goes."""
    if getattr(layer, "record_past", False):
        return True
    if isinstance(layer, LinearAttentionCacheLayerMixin) or getattr(layer, "compression_tails", None):
        return False
    return isinstance(layer, PackedLayer) or length < (getattr(layer, "sliding_window", None) or length + 1)
