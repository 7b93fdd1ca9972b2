"""A model's pages when a scheduler owns the blocks, and the forward pass over a batch of its requests."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from kvpack.backends.call import AttentionOptions, Span
from kvpack.cache.shared_pages import KeptSinks, Sinks, replace_statistics, restore_sinks, shared_spans, shared_store
from kvpack.cache.store import LayerStore, Step
from kvpack.codecs.statistics import HeadStatistics
from kvpack.integrations.transformers.cache import PackedCache
from kvpack.integrations.transformers.enabling import mixes
from kvpack.integrations.transformers.passes import LayerCall, Pass
from kvpack.integrations.transformers.protocol import is_traceable
from kvpack.integrations.transformers.recipe import Recipe
from kvpack.methods.pages import PAGE_TOKENS, SINK_TOKENS, pages_for
from kvpack.planning import Plan


class Work(NamedTuple):
    """One request's part in a forward pass."""

    request: str
    opening: tuple[int, ...]  # its first tokens, as many as there are sinks
    past: int
    tokens: list[int]
    blocks: list[int]


def why_not_batched(plan: Plan) -> str | None:
    """As far as the config tells."""
    kinds = {layer.geometry.kind for layer in plan.layers} - {"full", "sliding", "none"}
    return f"it has {' and '.join(sorted(kinds))} layers" if kinds else None


class PagePool:
    """Stands in for a `ModelCache` under a `Batch`: its sequences are whichever requests the last `plan` was given."""

    def __init__(self, model: Any, recipe: Recipe) -> None:
        if cause := why_not_batched(recipe.plan) or (not is_traceable(model.config) and "not all of it is fused"):
            raise ValueError(f"kvpack cannot batch {type(model).__name__} continuously: {cause}. Use generate().")
        self.device, self.stores = model.device, _stores(model, recipe)
        self.written: frozenset[int] = frozenset()
        self.step: Step | None = None
        self._slots: dict[str, tuple[int, int]] = {}  # by request: its slot, and where it began to fill its ring
        self._capacity, self._sinks = 0, KeptSinks(1)
        self._promised: dict[str, Sinks] = {}

    @property
    def block_bytes(self) -> int:
        return sum(rows * size for store in self.stores.values() for rows, size in store.config.block_shapes)

    @property
    def slot_bytes(self) -> int:
        """A running request's exact rows, and one entry of the kept sinks."""
        rows = [(x.shape[1] * x.shape[3] * x.itemsize, x.shape[2]) for x in self._exact()]
        return sum(size * (count + SINK_TOKENS) for size, count in rows)

    @property
    def running(self) -> int:
        return len(self._slots)

    def allocate(self, blocks: int, requests: int) -> None:
        """A CPU commits this memory as it is written."""
        self._sinks, self.step = KeptSinks(requests), None
        for store in self.stores.values():
            keys, values = (
                torch.empty(blocks, *shape, dtype=torch.uint8, device=store.device)
                for shape in store.config.block_shapes
            )
            store.pages = keys, values

    def can_share(self, request: str, opening: tuple[int, ...]) -> bool:
        """Whether the request could start from shared pages. If so, that stays true until it is released."""
        if (sinks := self._sinks.find(opening)) is not None:
            self._promised[request] = sinks
        return request in self._promised

    def release(self, request: str | None = None) -> None:
        """Without a request, all."""
        for held in (self._slots, self._promised):
            held.clear() if request is None else held.pop(request, None)

    def plan(self, works: Sequence[Work], padded_to: int = 0) -> None:
        """The pass has the works' tokens end to end, and then others up to `padded_to` that belong to none."""
        for work in works:
            if work.request not in self._slots:
                self._admit(work)
        pages = max(pages_for(work.past + len(work.tokens)) for work in works)
        if self.step is None or pages > self.step.block_table.shape[1]:
            table = torch.zeros(self._capacity, 1 << pages.bit_length(), dtype=torch.int32, device=self.device)
            self.step = Step(table, table.new_zeros(self._capacity, len(Span._fields)))
        blocks = np.zeros((len(works), pages), np.int32)
        for row, work in enumerate(works):
            blocks[row, : min(len(work.blocks), pages)] = work.blocks[:pages]
        slots, first_exact, lengths = torch.tensor([(*self._slots[work.request], work.past) for work in works]).T
        offsets = torch.tensor([0, *(len(work.tokens) for work in works)]).cumsum(0)
        spans = shared_spans(slots, first_exact, lengths, offsets, drafts=0)
        self.step.block_table[: len(works), :pages] = torch.from_numpy(blocks)
        self.step.spans.zero_()[: len(works)] = spans
        self.step.host_spans, self.step.padded = [Span(*row) for row in spans.tolist()], padded_to > len(works)

    def run(
        self,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        options: AttentionOptions,
        *_: None,
        out: Tensor | None = None,
    ) -> Tensor:
        assert self.step is not None
        if out is not None and self.step.padded:
            out.zero_()
        return self.stores[layer].run(self.step, q, k, v, options, out=out)

    def append(self, layer: int, *chunk: Tensor | None) -> NoReturn:
        raise RuntimeError(f"Layer {layer} left the fused attention, which continuous batching cannot follow.")

    def keep_sinks(self, works: Sequence[Work]) -> None:
        """After the pass. A prefix can be shared once its first page is full."""
        for work in works:
            if work.past < PAGE_TOKENS <= work.past + len(work.tokens):
                self._sinks.keep(work.opening, self._exact(), self._slots[work.request][0])

    def _exact(self) -> list[Tensor]:
        return [rows for store in self.stores.values() for rows in store.slots.values()]

    def _admit(self, work: Work) -> None:
        if len(self._slots) == self._capacity:
            self._capacity, self.step = max(2 * self._capacity, 1), None
            for store in self.stores.values():
                for name, rows in store.slots.items():
                    store.slots[name] = rows.new_empty(self._capacity, *rows.shape[1:])
                    store.slots[name][: len(rows)] = rows
        slot = min(set(range(self._capacity)) - {slot for slot, _ in self._slots.values()})
        self._slots[work.request] = slot, work.past
        if work.past:
            restore_sinks(self._promised.pop(work.request), self._exact(), slot)


class PagedCache(PackedCache):
    """What the model is given. To the model it is always empty: the pool knows each request's past."""

    def __init__(self, model: Any, recipe: Recipe) -> None:
        super().__init__(model.config, replace(recipe, ruin_check=None, by_token=False))
        self.pool = PagePool(model, recipe)
        self.batch.model = self.pool  # type: ignore[assignment]

    def inputs_for(self, works: Sequence[Work], rows: int = 0) -> dict[str, Tensor]:
        """Plans a pass. With `rows`, each work is one token, and has a row of its own among that many."""
        self.pool.plan(works, rows)
        filler = [0] * max(rows - len(works), 0)
        ids = [token for work in works for token in work.tokens] + filler
        positions = [work.past + index for work in works for index in range(len(work.tokens))] + filler
        both = torch.tensor([ids, positions], device=self.pool.device).unsqueeze(2 if rows else 1)
        self.batch.current, self.batch.lent = Pass(both.shape[2], begun=True, held=True), []
        return {"input_ids": both[0], "position_ids": both[1]}

    def graph_step(self, tokens: int = 1) -> AbstractContextManager[None]:
        return nullcontext()


def _stores(model: Any, recipe: Recipe) -> dict[int, LayerStore]:
    """Shared pages need frozen statistics: those of a mix or a calibration file, or else of built-in text."""
    configs = {}
    measured: dict[int, HeadStatistics] = {}

    def observe(call: LayerCall) -> None:
        seen = call.cache.config
        configs[call.layer] = recipe.layer_config(call.layer, (seen.kv_heads, seen.key_dim, seen.value_dim), seen.dtype)
        if call.k is not None:
            queries = torch.zeros_like(call.k[0]) if seen.latent else call.q[0]
            measured.setdefault(call.layer, HeadStatistics()).add(queries, call.k[0])

    packed = [layer for layer in recipe.plan.layers if layer.format is not None]
    passages = [[0] * SINK_TOKENS]
    if any(layer.format.keys.statistics and recipe.calibration[layer.index].balance is None for layer in packed):  # type: ignore[union-attr]
        passages = mixes.sample_for(model)
    for passage in passages:
        cache = PackedCache(model.config, mixes.unquantized_recipe(recipe.plan))
        cache.observer = observe
        mixes.forward(model, cache, passage, last=1)

    stores = {}
    for index, config in configs.items():
        device = cache.batch.model.stores[index].device
        if device != model.device:
            raise ValueError(f"Continuous batching needs the model on one device, not on {model.device} and {device}.")
        store = stores[index] = shared_store(config, recipe.backend_for(config, device), device)
        known = config.calibration
        if store.frozen is not None and known.balance is not None and known.query_moment is not None:
            replace_statistics(store, known.balance, known.query_moment)
        elif store.frozen is not None:
            replace_statistics(store, measured[index].balance(), measured[index].query_moment())
    return stores
