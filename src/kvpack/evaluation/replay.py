"""Reads a prompt once, and continues from it with any cache.

A prompt that is read in one chunk attends to itself exactly, so its queries, keys and values are the same whatever
the format. They are recorded, and then stored into each format's cache.
"""

from __future__ import annotations

import copy
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kvpack import planning
from kvpack.cache.config import LayerCalibration
from kvpack.calibration import RuinCheck, load_calibration
from kvpack.integrations.transformers import PackedCache, disable, enable
from kvpack.integrations.transformers.enabling.hooks import enabled_recipe
from kvpack.integrations.transformers.enabling.mixes import forward, observe, resolved
from kvpack.integrations.transformers.recipe import Recipe
from kvpack.methods import CacheSpec
from kvpack.mixes.reader import Attention, Observer, Rows
from kvpack.planning import Plan


@contextmanager
def unquantized(model: Any) -> Iterator[Plan]:
    """Enables the model with a cache of its own dtype, whatever its checkpoint asks for."""
    plan = enable(model, kv_cache_dtype=str(model.dtype))
    try:
        yield plan
    finally:
        disable(model)


@dataclass(frozen=True)
class Candidate:
    spec: CacheSpec
    calibration: Sequence[LayerCalibration] = ()  # by layer
    #: False stores the prompt as an engine does that hides its queries.
    sees_queries: bool = True

    def recipe(self, model: Any) -> Recipe:
        """For a model that is `unquantized`. A mix brings its statistics, unless the calibration has some."""
        plan = resolved(model, planning.plan(model, kv_cache_dtype=self.spec, log=False))
        own = load_calibration(plan, log=False)
        layers = tuple(
            given
            if given.balance is not None
            else replace(mix, key_scale=given.key_scale, value_scale=given.value_scale)
            for given, mix in zip(self.calibration or own, own, strict=True)
        )
        return Recipe(plan, layers, ruin_check=RuinCheck(()))


class Replay:
    """One prompt on a model that is `unquantized`."""

    @torch.no_grad()
    def __init__(self, model: Any, prompt: Sequence[int]) -> None:
        self.model = model
        self.rows: dict[int, Rows] = {}
        self.queries: dict[int, Tensor] = {}  # of the fused layers
        self._cache = cache = PackedCache(model.config, replace(enabled_recipe(model), ruin_check=RuinCheck(())))
        cache.observer = partial(observe, self._record)
        for layer in cache.packed_layers:
            layer.record_past = True
        forward(model, cache, prompt, last=1)
        cache.observer = None
        for layer in cache.packed_layers:
            if layer.index not in self.rows and layer.store is not None:
                self.rows[layer.index] = Rows(*layer.store.dequantize())
        for layer in cache.packed_layers:
            layer.record_past = False
        if not self.rows:
            raise ValueError("No layer of this model stores keys and values that kvpack can pack: nothing to measure.")
        #: Whether one forward pass can stand for many steps. Layers that read the cache in another way need real ones.
        self.in_one_pass = (
            len(self.queries) == len(self.rows) and not cache.has_recurrent_state and not cache.recipe.shares_layers
        )

    def fork(self, recipe: Recipe | None = None, sees_queries: bool = True) -> PackedCache:
        """A cache that has read the prompt. By default it is exact."""
        if recipe is None:
            return copy.deepcopy(self._cache)
        queries = self.queries if sees_queries else {}
        chunks = {layer: (*rows, queries.get(layer)) for layer, rows in self.rows.items()}
        return self._cache.repacked(replace(recipe, by_token=self.in_one_pass), chunks)

    def logits(self, cache: PackedCache, tokens: Sequence[int], observer: Observer | None = None) -> Tensor:
        """float32 [tokens, vocabulary]: the prediction after each token, as a decode step makes it."""
        cache.observer = observer and partial(observe, observer)
        chunks = [tokens] if self.in_one_pass else [[token] for token in tokens]
        return torch.cat([forward(self.model, cache, chunk) for chunk in chunks])

    def step_seconds(self, cache: PackedCache, tokens: Sequence[int]) -> list[float]:
        """The time of a whole forward pass for each token."""
        seconds = []
        for token in tokens:
            start = time.perf_counter()
            forward(self.model, cache, [token]).argmax().item()  # waits for an accelerator
            seconds.append(time.perf_counter() - start)
        return seconds

    def _record(self, call: Attention) -> None:
        self.rows[call.layer], self.queries[call.layer] = Rows(call.k, call.v), call.q
