"""The transformers cache whose attention layers are packed."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from kvpack.cache.checks import checked_rows
from kvpack.cache.file import read_cache_file, write_cache_file
from kvpack.cache.operators import handle_of
from kvpack.integrations.transformers.base_cache import FusedCache
from kvpack.integrations.transformers.batch import Hold, PaddedBatch
from kvpack.integrations.transformers.graphs import Graphs
from kvpack.integrations.transformers.layers import PACKED_KINDS, PackedLayer, stock_nbytes, stock_tensors
from kvpack.integrations.transformers.passes import Observer
from kvpack.integrations.transformers.recipe import Recipe, as_it_runs
from kvpack.integrations.transformers.saving import contents as saving
from kvpack.methods.spec import name_layers
from kvpack.planning import Plan
from kvpack.plumbing.files import FilePath
from kvpack.plumbing.notices import logger, warn_once
from kvpack.plumbing.private_transformers import AnyRecurrentLayer
from kvpack.plumbing.text import one_line

LEFT_UNQUANTIZED = "Left unquantized, because the model keeps its own kind of cache there: {}."


class PackedCache(FusedCache):
    """Fused on a model that went through `kvpack.enable`, and correct on any other.

    `kv_cache_dtype` is what `enable` accepts, or the plan that it returned. Layers that store no keys and values, or
    that no format can hold, are kept as transformers keeps them.
    """

    batch: PaddedBatch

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
        if not isinstance(recipe := kv_cache_dtype, Recipe):
            recipe = Recipe.for_config(config, recipe, quantization_param_path, calibration)
        super().__init__(config, recipe)
        self.batch, self.graphs = PaddedBatch(recipe, self.windows), Graphs()
        for index in self.windows:
            self.layers[index] = PACKED_KINDS[type(self.layers[index])](self.batch, index, self.layers[index])
        #: Of a model whose images take fewer positions than tokens: the difference, for each sequence.
        self.rope_deltas: Tensor | None = None
        quantized = {layer.index for layer in recipe.plan.layers if layer.format and layer.format.quantized}
        if recipe is not kv_cache_dtype and (stock := quantized - self.windows.keys()):
            if not self.windows:
                raise ValueError(f"Cannot store {self.plan.kv_cache_dtype}: this model keeps a cache of its own kind.")
            warn_once(LEFT_UNQUANTIZED.format(name_layers(stock)))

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
        self.batch.current.store_pending()
        if self.batch.is_at_rest:
            self.batch.settle()
        return self.batch.model.nbytes() + sum(map(stock_nbytes, self.layers))

    @property
    def batch_size(self) -> int:
        if any(map(self.batch.length, self.windows)):
            return self.batch.rows
        return next((len(tensor) for layer in self.layers for tensor in stock_tensors(vars(layer))), -1)

    def save(self, path: FilePath) -> None:
        """Write a safetensors file. An interrupted write leaves the old file whole."""
        write_cache_file(path, saving.cache_to_file(self))

    @classmethod
    def load(cls, path: FilePath, config: PreTrainedConfig, device: torch.device | str = "cpu") -> PackedCache:
        """Read what `save` wrote. Packed layers move to their own devices when the model first uses them."""
        cache = saving.cache_from_file(cls, file := read_cache_file(path), path, config, device)
        if file.version == 1:
            logger.warning(
                "The cache file '%s' is from an earlier kvpack, which recorded only the model's type, sizes and "
                "rope_theta. It is wrong if another setting, such as rotary scaling, has changed since.",
                one_line(path),
            )
        return cache

    def reserve(self, tokens: int) -> None:
        """Make room for every sequence to reach this length, so that the cache's memory does not move until then."""
        self.batch.settle()
        self.batch.model.reserve(tokens)
        self.graphs.reserved = tokens

    @contextmanager
    def graph_step(self, tokens: int = 1) -> Iterator[None]:
        """Keeps the books of one step of `tokens` around a block, in which a forward pass only launches kernels.

        Such a pass can be captured in a CUDA graph, and a later block can replay that instead. It needs `position_ids`.
        """
        with self.batch.graph_step(tokens):
            own, steps = self.handle, self.batch.model.bind(tokens if self.recipe.shares_layers else 0)
            try:
                self.handle = self.graphs.handle_for(self, steps)
                yield
            finally:
                self.handle = own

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
        with self.batch.changing():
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
        self.rope_deltas, self.graphs = None, Graphs()

    def repacked(self, recipe: Recipe, chunks: Mapping[int, tuple[Tensor, Tensor, Tensor | None]]) -> PackedCache:
        """A copy whose packed layers hold these keys and values instead, stored by `recipe` with these queries."""
        twin = copy.deepcopy(self)
        batch = twin.batch
        batch.recipe = recipe
        batch.reset()
        for layer, (keys, values, queries) in sorted(chunks.items()):
            batch.take(layer, keys, values)
            batch.current.store_pending(queries)
        batch.settle()
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise TypeError("A PackedCache cannot be pickled. Use its save() and PackedCache.load().")

    def __copy__(self) -> PackedCache:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), handle=handle_of(twin), graphs=Graphs())
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> PackedCache:
        """The copy shares the pages, until either side writes to one."""
        twin = copy.copy(self)
        twin.batch, twin.layers = copy.deepcopy((self.batch, self.layers), memo)
        return twin

    def traces(self, tokens: int) -> bool:
        """Nothing in a graph could tell that a recurrence was cut short, so the model's hooks must be watching."""
        watched = not self.has_recurrent_state or self.batch.hold in (Hold.CALLED, Hold.FORWARD)
        return watched and super().traces(tokens)

    def _select(self, rows: list[int]) -> None:
        if (batch := self.batch_size) < 0:
            return
        checked_rows(rows, batch)
        indices = torch.tensor(rows)
        with self.batch.changing():
            for layer in self.layers:
                layer.reorder_cache(indices)  # type: ignore[arg-type]
            self.batch.select(rows)
            if self.rope_deltas is not None and len(self.rope_deltas) == batch:
                self.rope_deltas = self.rope_deltas[rows]


def _can_crop(layer: Any, length: int) -> bool:
    """As far as transformers' own part of the layer goes."""
    if getattr(layer, "record_past", False):
        return True
    if isinstance(layer, AnyRecurrentLayer) or getattr(layer, "compression_tails", None):
        return False
    return isinstance(layer, PackedLayer) or length < (getattr(layer, "sliding_window", None) or length + 1)
