"""Reads a prompt once, and continues from it with any cache.

A prompt that is read in one chunk attends to itself exactly, so its queries, keys and values are the same whatever
the format. They are recorded, and then stored into each format's cache.
"""

from __future__ import annotations

import copy
import inspect
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from kvpack.backends.call import AttentionOptions
from kvpack.cache.layer import LayerCache
from kvpack.calibration import RuinCheck
from kvpack.evaluation.stores import Rows, SimulatedCache
from kvpack.integrations.transformers import PackedCache, disable, enable
from kvpack.integrations.transformers.hooks import STATE
from kvpack.planning import Plan

MakeStore = Callable[[Rows], LayerCache]


@contextmanager
def unquantized(model: Any) -> Iterator[Plan]:
    """Enables the model with a cache of its own dtype, whatever its checkpoint asks for."""
    plan = enable(model, kv_cache_dtype=str(model.dtype))
    try:
        yield plan
    finally:
        disable(model)


class _Recorder(RuinCheck):
    """Takes the ruin check's place, which is shown each layer's first fused chunk."""

    def __init__(self) -> None:
        super().__init__(())
        self.rows: dict[int, Rows] = {}

    def observe(self, cache: LayerCache, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, *_: Any) -> None:
        self.rows[cache.config.layer] = Rows(cache.config.layer, k, v, q, options)


class Replay:
    """One prompt on a model that is `unquantized`."""

    @torch.no_grad()
    def __init__(self, model: Any, prompt: Sequence[int]) -> None:
        self.model = model
        self._cache, recorder = PackedCache(model.config, getattr(model, STATE).recipe), _Recorder()
        for layer in self._cache.packed_layers:
            layer.ruin_check, layer.record_past = recorder, True
        last_only = {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}
        self._forward(self._cache, prompt, **last_only)

        self.rows: dict[int, Rows] = {}
        for layer in self._cache.packed_layers:
            layer.settle()
            layer.ruin_check, layer.record_past = None, False
            if layer.store is not None:
                self.rows[layer.index] = recorder.rows.get(layer.index) or Rows(layer.index, *layer.store.dequantize())
            layer.store = None
        if not self.rows:
            raise ValueError("No layer of this model stores keys and values that kvpack can pack: nothing to measure.")
        #: Whether one forward pass can stand for many steps. Layers that read the cache in another way need real ones.
        self.in_one_pass = (
            len(recorder.rows) == len(self.rows)
            and not self._cache.has_recurrent_state
            and all(layer.geometry.kind != "shared" for layer in self._cache.plan.layers)
        )

    def fork(self, make_store: MakeStore = SimulatedCache) -> PackedCache:
        """A cache that has read the prompt. By default it is exact."""
        cache = copy.deepcopy(self._cache)
        for layer in cache.packed_layers:
            if layer.index in self.rows:
                layer.store = make_store(self.rows[layer.index])
        return cache

    def logits(self, cache: PackedCache, tokens: Sequence[int]) -> Tensor:
        """float32 [tokens, vocabulary]: the prediction after each token, as a decode step makes it."""
        chunks = [tokens] if self.in_one_pass else [[token] for token in tokens]
        return torch.cat([self._forward(cache, chunk) for chunk in chunks]).float()

    def step_seconds(self, cache: PackedCache, tokens: Sequence[int]) -> list[float]:
        """The time of a whole forward pass for each token."""
        seconds = []
        for token in tokens:
            start = time.perf_counter()
            self._forward(cache, [token]).argmax().item()  # waits for an accelerator
            seconds.append(time.perf_counter() - start)
        return seconds

    def _forward(self, cache: PackedCache, tokens: Sequence[int], **options: Any) -> Tensor:
        ids = torch.tensor([tokens], device=self.model.device)
        return self.model(ids, cache=cache, use_cache=True, **options).logits[0]


def stores_of(cache: PackedCache) -> dict[int, Any]:
    for layer in cache.packed_layers:
        layer.settle()
    return {layer.index: layer.store for layer in cache.packed_layers if layer.store is not None}
