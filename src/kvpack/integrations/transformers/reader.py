"""A transformers model as `kvpack.measuring` reads it.

A prompt that is read in one chunk attends to itself exactly, so its queries, keys and values are the same whatever
the format. They are recorded once, and then stored into each format's cache.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers import AutoTokenizer

from kvpack import planning
from kvpack.cache.config import LayerCalibration
from kvpack.calibration import RuinCheck, load_calibration
from kvpack.integrations.transformers.cache import PackedCache
from kvpack.integrations.transformers.passes import LayerCall
from kvpack.integrations.transformers.recipe import Recipe
from kvpack.integrations.transformers.saving.identity import settings_of
from kvpack.measuring.baselines import Baseline, Simulation
from kvpack.measuring.reader import Attention, Candidate, Context, Footprint, Observer
from kvpack.measuring.rows import Rows
from kvpack.measuring.tokens import Tokenizer
from kvpack.methods.pages import PAGE_TOKENS
from kvpack.planning import Plan
from kvpack.plumbing.notices import logger
from kvpack.plumbing.private_transformers import EXPAND
from kvpack.plumbing.text import one_line
from kvpack.weights.fingerprint import weights_fingerprint


def unquantized_recipe(plan: Plan) -> Recipe:
    """Packs the plan's layers, but in the dtype of whatever arrives."""
    return Recipe(plan, (LayerCalibration(),) * len(plan.layers), follows_model=True, ruin_check=RuinCheck(()))


def positions_of(config: Any) -> int | None:
    """The longest text that the model was made for."""
    text = config.get_text_config(decoder=True)
    limit = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
    return limit if isinstance(limit, int) and limit > 0 else None


def tokenizer_of(model: Any) -> Tokenizer:
    vocabulary = model.config.get_text_config(decoder=True).vocab_size
    if name := model.config.name_or_path:
        try:
            tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            # With no tokenizer files, transformers makes one that turns every text into nothing.
            if len(tokenizer.all_special_ids) < len(tokenizer) and tokenizer.vocab_size <= vocabulary:
                return Tokenizer.of(tokenizer, vocabulary)
        except Exception as error:  # a missing tokenizer fails in the error types of several libraries
            logger.debug("Cannot load the tokenizer of '%s': %s", one_line(name), one_line(error))
    return Tokenizer.of(None, vocabulary)


@dataclass
class _Prompt:
    cache: PackedCache  # exact
    rows: dict[int, Rows]
    queries: dict[int, Tensor]
    #: Whether one forward pass can stand for many steps. Layers that read the cache in another way need real ones.
    in_one_pass: bool


class ModelReader:
    """For a model whose attention is switched over. It remembers its latest `prompts`, with their queries if asked."""

    def __init__(self, model: Any, plan: Plan, prompts: int = 1, keeps_queries: bool = True) -> None:
        self.model, self._exact = model, unquantized_recipe(plan)
        self._most_prompts, self._keeps_queries = prompts, keeps_queries
        self._prompts: dict[tuple[int, ...], _Prompt] = {}
        self._recipes: WeakKeyDictionary[Candidate, Recipe] = WeakKeyDictionary()
        self._recurrent = PackedCache(model.config, self._exact).has_recurrent_state
        offloaded = any(parameter.is_meta for parameter in model.parameters())
        self.why_no_gradients = (
            "it has recurrent layers" if self._recurrent else "its weights are offloaded" if offloaded else None
        )

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return tokenizer_of(self.model)

    def identity(self) -> Any:
        settings = {name: value for name, value in settings_of(self.model.config).items() if not name.startswith("_")}
        return weights_fingerprint(self.model, any_precision=True), settings

    def read(
        self, prompt: Sequence[int], candidate: Candidate | None = None, observer: Observer | None = None
    ) -> Context:
        if observer or tuple(prompt) not in self._prompts:
            self._prompts.pop(tuple(prompt), None)
            if len(self._prompts) == self._most_prompts:
                del self._prompts[next(iter(self._prompts))]
            self._prompts[tuple(prompt)] = self._record(prompt, observer)
        known = self._prompts[tuple(prompt)]
        exact = _Context(self.model, known.cache, in_one_pass=not self._recurrent)
        if candidate is None:
            return exact
        if isinstance(baseline := candidate.spec.default.keys, Baseline) and known.in_one_pass:
            return Simulation(exact, known.rows, baseline)
        queries = known.queries if candidate.sees_queries else {}
        chunks = {layer: (*rows, queries.get(layer)) for layer, rows in known.rows.items()}
        recipe = replace(self._recipe(candidate), by_token=known.in_one_pass)
        return _Context(self.model, known.cache.repacked(recipe, chunks), known.in_one_pass)

    def rows(self, prompt: Sequence[int]) -> dict[int, Rows]:
        """Of a prompt that was just read, also in the layers that an observer does not see."""
        return self._prompts[tuple(prompt)].rows

    @torch.no_grad()
    def _record(self, prompt: Sequence[int], observer: Observer | None) -> _Prompt:
        known = _Prompt(cache := PackedCache(self.model.config, self._exact), {}, {}, False)
        if self.model.config.is_encoder_decoder:  # it does not run on token ids alone
            return known

        def note(call: Attention) -> None:
            known.rows[call.layer] = Rows(call.k, call.v)
            if self._keeps_queries and not call.latent:  # a latent's rounding is not shaped
                known.queries.setdefault(call.layer, call.q)
            if observer:
                observer(call)

        for layer in cache.packed_layers:
            layer.record_past = True
        _forward(self.model, cache, prompt, note, last=1)
        unseen = [layer for layer in cache.packed_layers if layer.index not in known.rows]
        known.rows |= {layer.index: Rows(*layer.store.dequantize()) for layer in unseen if layer.store is not None}
        for layer in cache.packed_layers:
            layer.record_past = False
        if not known.rows:
            raise ValueError("No layer of this model stores keys and values that kvpack can pack: nothing to measure.")
        known.in_one_pass = not (unseen or self._recurrent or self._exact.shares_layers)
        return known

    def _recipe(self, candidate: Candidate) -> Recipe:
        """A mix brings its statistics, unless the calibration has some."""
        if candidate not in self._recipes:
            plan = planning.plan(self.model, kv_cache_dtype=candidate.spec, log=False)
            own = load_calibration(plan, log=False)
            layers = tuple(
                replace(mix, key_scale=given.key_scale, value_scale=given.value_scale)
                if given.balance is None
                else given
                for given, mix in zip(candidate.calibration or own, own, strict=True)
            )
            self._recipes[candidate] = Recipe(plan, layers, ruin_check=RuinCheck(()))
        return self._recipes[candidate]


class _Context:
    def __init__(self, model: Any, start: PackedCache, in_one_pass: bool) -> None:
        self._model, self._start, self._in_one_pass = model, start, in_one_pass
        self.rewind()

    def rewind(self) -> None:
        self._cache = copy.deepcopy(self._start)

    def feed(self, tokens: Sequence[int], observer: Observer | None = None) -> Tensor:
        if self._in_one_pass:
            return _forward(self._model, self._cache, tokens, observer)
        steps: list[list[Attention]] = [[] for _ in tokens]
        logits = [
            _forward(self._model, self._cache, [token], observer and calls.append)
            for token, calls in zip(tokens, steps, strict=True)
        ]
        for calls in zip(*steps, strict=True):
            assert observer is not None
            joined = {name: torch.cat([getattr(call, name) for call in calls], 2) for name in ("q", "k", "v", "out")}
            observer(calls[0]._replace(**joined))
        return torch.cat(logits)

    def footprint(self) -> Footprint:
        stores = [layer.store for layer in self._cache.packed_layers if layer.store is not None]
        if isinstance(baseline := stores[0].config.format.keys, Baseline):
            return baseline.footprint(stores[0].lengths[0], 8 * stores[0].config.dtype.itemsize)
        held_values = token_values = page_bytes = 0
        for store in stores:
            config = store.config
            values = config.kv_heads * (config.key_dim + config.value_dim)
            held_values += values * (store.lengths[0] - store.starts[0])
            token_values += values
            page_bytes += config.format.block_bytes(config.kv_heads, config.key_dim, config.value_dim)
        bits = 8 * self._cache.batch.model.nbytes() / held_values, 8 * page_bytes / (PAGE_TOKENS * token_values)
        return Footprint("+".join(sorted({store.backend for store in stores})), *bits)


def _forward(model: Any, cache: PackedCache, tokens: Sequence[int], observer: Observer | None, last: int = 0) -> Tensor:
    """float32 [tokens, vocabulary], or only that many of the last tokens' logits."""
    keep = {"logits_to_keep": last} if last and "logits_to_keep" in inspect.signature(model.forward).parameters else {}
    device = model.device if model.device.type != "meta" else torch.device("cpu")  # offloaded weights move the inputs
    cache.observer = observer and partial(_observe, observer, {})
    with _for_measuring(model):
        logits = model(torch.tensor([tokens], device=device), cache=cache, use_cache=True, **keep).logits
    cache.observer = None
    return logits[0, -last:].float()


def _observe(observer: Observer, stored: dict[int, Rows], call: LayerCall) -> Tensor | None:
    """`stored` has this pass's rows so far, for the layers that read an earlier one's."""
    if call.selected is not None:
        return None
    dtype = call.out.dtype
    if call.k is not None and call.v is not None:
        stored[call.layer] = Rows(call.k.to(dtype), call.v.to(dtype))
    if (rows := stored.get(call.layer)) is None:
        return None
    return observer(Attention(call.layer, call.q.to(dtype), *rows, call.options, call.out, call.cache.config.latent))


@contextmanager
def _for_measuring(model: Any) -> Iterator[None]:
    """No dropout and no gradients of weights, and the model is left as it was."""
    with ExitStack() as undo:
        for module in model.modules():
            if module.training:
                undo.callback(setattr, module, "training", True)
                module.training = False
            if torch.is_grad_enabled() and not hasattr(module, EXPAND):  # a latent's projection must have no hooks
                for child in module.children():
                    if any(word in type(child).__name__ for word in ("Linear", "Experts")):
                        undo.enter_context(child.register_forward_hook(_check_gradient))
        for parameter in model.parameters() if torch.is_grad_enabled() else ():
            if parameter.requires_grad and not parameter.is_inference():
                undo.callback(parameter.requires_grad_, True)
                parameter.requires_grad_(False)
        yield


def _check_gradient(module: Any, inputs: tuple[Any, ...], output: Any) -> None:
    """Some quantized layers cut the graph without a word, which would leave only the residual stream's share."""
    if inputs and getattr(inputs[0], "requires_grad", False) and not getattr(output, "requires_grad", True):
        raise RuntimeError(f"{type(module).__name__} has no backward pass.")
