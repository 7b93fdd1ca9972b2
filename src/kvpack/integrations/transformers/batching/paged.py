"""A model's forward pass over a batch of requests, on a `ServedCache` whose blocks a scheduler owns."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvpack.backends.call import AttentionOptions
from kvpack.integrations.transformers.cache import PackedCache
from kvpack.integrations.transformers.planned import PlannedCache
from kvpack.integrations.transformers.reader import positions_of, tokenizer_of
from kvpack.integrations.transformers.recipe import Recipe
from kvpack.methods.pages import PAGE_TOKENS, SINK_TOKENS
from kvpack.plumbing.text import one_line
from kvpack.served import Arrival, ServedCache, served_layers
from kvpack.weights.fingerprint import row_sums

#: Two requests' tokens in each pass of the trial: alone, in chunks beside a longer one, and decoding.
_TRIAL = ((9, 0), (7, 48), (1, 1), (1, 0))
#: Rotary positions go on past the trained length, though badly.
_MOST_TIMES_TRAINED = 8


class CannotBatch(ValueError):
    def __init__(self, model: Any, cause: str) -> None:
        super().__init__(f"kvpack cannot batch {type(model).__name__} continuously: {cause}. Use generate().")
        self.cause = cause


class Work(NamedTuple):
    """One request's part in a forward pass."""

    request: str
    opening: Sequence[int]  # its first tokens, as many as there are sinks
    past: int
    tokens: list[int]
    blocks: list[int]


class BatchedModel:
    """Refuses a model whose batched pass is not its own. `needed` is the longest request, if that is known."""

    @torch.no_grad()
    def __init__(self, model: Any, recipe: Recipe, needed: int | None = None) -> None:
        self.model, config = model, model.config.get_text_config(decoder=True)
        trained, rope = positions_of(model.config), getattr(config, "rope_parameters", None)
        #: The most tokens of a request.
        self.longest: int = trained * (_MOST_TIMES_TRAINED if rope else 1) if trained else 2**31
        if kinds := {layer.geometry.kind for layer in recipe.plan.layers} - {"full", "sliding", "none"}:
            raise CannotBatch(model, f"it has {' and '.join(sorted(kinds))} layers")
        if len({weight.device for weight in model.parameters()}) > 1:
            raise CannotBatch(model, "it is on several devices")
        if rope and re.search("dynamic|longrope", str(rope)):  # these go by the largest position in a pass
            self.longest = min(trained or 0, rope.get("original_max_position_embeddings") or self.longest)
            if (needed or trained or 1) > self.longest:
                cause = f"past {self.longest:,} tokens, one request would change the others' rotary frequencies"
                raise CannotBatch(model, cause)
        #: Compiled decode steps by their rows. The one with the fewest that hold a batch runs it.
        self.compiled: dict[int, Callable[[Any, Mapping[str, Tensor]], Tensor]] = {}
        try:
            self.served = ServedCache(served_layers(recipe.plan, recipe.calibration), model.device, model.dtype)
            self.stores = self.served.stores
            self._cache = PlannedCache(model.config, recipe, self)
            self.served.measure(tokenizer_of(model), config.vocab_size, min(self.longest, trained or 2**31), self._read)
            error = self._trial_error(recipe, config.vocab_size)
        except Exception as failure:  # a model's own code may raise anything
            raise CannotBatch(model, f"a batched pass fails ({one_line(failure).rstrip('.')})") from failure
        if not error <= (0.01 if model.dtype == torch.float32 else 0.1):
            raise CannotBatch(model, "a batched pass does not give its own logits")

    def allocate(self, blocks: int, requests: int) -> None:
        """No request may get block 0."""
        self.served.allocate([blocks], requests + 1, min(self.longest, blocks * PAGE_TOKENS), rows=2 * requests)
        self.slots: dict[str, int] = {}
        self._all_slots = set(range(1, requests + 1))

    def logits(self, works: Sequence[Work], wanted: list[int], epoch: int = 0) -> Tensor:
        """Runs a pass. float32 [wanted, vocabulary], after those works. No sinks are shared between epochs."""
        arrivals = {}
        for work in (work for work in works if work.request not in self.slots):
            slot = self.slots[work.request] = min(self._all_slots.difference(self.slots.values()))
            arrivals[slot] = Arrival(work.past, work.opening, epoch)
        self.served.admit(arrivals, self._read)
        counts = [len(work.tokens) for work in works]
        rows = min((size for size in self.compiled if size >= len(works)), default=0) if max(counts) == 1 else 0
        filler = [0] * max(rows - len(works), 0)
        table = np.zeros((len(works) + len(filler), max(len(work.blocks) for work in works)), np.int32)
        for row, work in enumerate(works):
            table[row, : len(work.blocks)] = work.blocks
        slots, pasts = [self.slots[work.request] for work in works] + filler, [work.past for work in works] + filler
        self.served.begin(slots, pasts, counts + filler, [torch.from_numpy(table).to(self.model.device)])
        inputs = self._inputs([(work.past, work.tokens) for work in works] + [(0, [0]) for _ in filler])
        if max(counts) > 1:
            return self._forward(inputs, torch.tensor(counts).cumsum(0)[wanted] - 1)
        inputs = {name: row.view(-1, 1) for name, row in inputs.items()}
        if rows:
            return self.compiled[rows](self._cache, inputs)[wanted, 0].float()
        return self.model.forward(**inputs, cache=self._cache, use_cache=True).logits[wanted, 0].float()

    def run(
        self,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        options: AttentionOptions,
        mask: Any = None,
        selected: Any = None,
        out: Any = None,
    ) -> Tensor:
        """For the model's cache. Tensors are [rows, heads, tokens, width], and either the rows or the tokens are 1."""
        rows, (q, k, v) = len(q), (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
        into = None if out is None else out.zero_().transpose(1, 2).flatten(0, 1)
        return self.served.attend(layer, q, k, v, options, into).unflatten(0, (rows, -1)).transpose(1, 2)

    @torch.no_grad()
    def stamp(self) -> Tensor:
        """Changes with the weights, however they were written, and with an adapter that is switched on or off."""
        self.served.begin([0], [0], [SINK_TOKENS], [torch.zeros(1, 1, dtype=torch.int32, device=self.model.device)])
        logits = self._forward(self._inputs([(0, range(SINK_TOKENS))]), torch.tensor([SINK_TOKENS - 1]))
        return torch.cat([logits[0], *row_sums(self.model)]).nan_to_num()

    def _inputs(self, chunks: Sequence[tuple[int, Sequence[int]]]) -> dict[str, Tensor]:
        ids = [token for _, tokens in chunks for token in tokens]
        positions = [past + index for past, tokens in chunks for index in range(len(tokens))]
        both = torch.tensor([[ids], [positions]], device=self.model.device)
        return {"input_ids": both[0], "position_ids": both[1]}

    def _forward(self, inputs: Mapping[str, Tensor], ends: Tensor) -> Tensor:
        ends, options = ends.to(self.model.device), {"cache": self._cache, "use_cache": True}
        if not self.model._supports_logits_to_keep():
            return self.model.forward(**inputs, **options).logits[0, ends].float()
        logits = self.model.forward(**inputs, **options, logits_to_keep=ends if len(ends) else 1).logits
        return logits[0, : len(ends)].float()

    def _read(self, prompts: Mapping[int, Sequence[int]]) -> None:
        self._forward(self._inputs([(0, tokens) for tokens in prompts.values()]), torch.arange(0))

    def _trial_error(self, recipe: Recipe, vocabulary: int) -> float:
        """The logits' mean relative error, against each request's own cache in the same format and chunks."""
        self.allocate(3, 2)
        own = [PackedCache(self.model.config, replace(recipe, ruin_check=None)) for _ in range(2)]
        chance, errors = torch.Generator().manual_seed(0), []
        for counts in _TRIAL:
            works, expected = [], []
            for row, count in ((row, count) for row, count in enumerate(counts) if count):
                ids = torch.randint(vocabulary // 4, vocabulary // 2, (1, count), generator=chance)
                works.append(Work(str(row), (), int(own[row].get_seq_length()), ids[0].tolist(), [1 + row]))
                expected.append(self.model(ids.to(self.model.device), cache=own[row], use_cache=True).logits[0, -1])
            for got, wanted in zip(self.logits(works, list(range(len(works)))), expected, strict=True):
                shown = wanted > -1e4  # some models mask a part of their vocabulary
                errors.append(float((got - wanted)[shown].std() / wanted[shown].float().std().clamp(min=1e-20)))
        return sum(errors) / len(errors)
