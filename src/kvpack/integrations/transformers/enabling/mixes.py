"""Measures a transformers model for `mixB`, once for each set of weights."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer

from kvpack.cache.config import LayerCalibration
from kvpack.calibration import RuinCheck
from kvpack.integrations.transformers.cache import PackedCache
from kvpack.integrations.transformers.passes import LayerCall
from kvpack.integrations.transformers.recipe import Recipe
from kvpack.integrations.transformers.saving.identity import settings_of
from kvpack.mixes import store
from kvpack.mixes.fingerprint import weights_fingerprint
from kvpack.mixes.measure import measure
from kvpack.mixes.measurement import Measurement
from kvpack.mixes.reader import Attention, Continuation, Observer
from kvpack.mixes.space import allocate, pack_methods
from kvpack.mixes.tasks import joint_trial
from kvpack.mixes.text import Encode, encoder_of, sample_passages, search_passages, start_tokens
from kvpack.planning import Plan
from kvpack.plumbing.notices import logger, progress_bar
from kvpack.plumbing.text import one_line

PASSAGES, CONTEXT, STEPS = 2, 2048, 192


def resolved(model: Any, plan: Plan) -> Plan:
    """The plan with widths in place of each `mixB`, under the name that it had. Attention must be switched over."""
    if not any(layer.format and layer.format.needs_measuring for layer in plan.layers):
        return plan
    spec = allocate(plan, measurement_of(model, plan))
    layers = tuple(replace(layer, format=layer.format and spec.for_layer(layer.index)) for layer in plan.layers)
    return replace(plan, spec=spec, layers=layers)


def unquantized_recipe(plan: Plan) -> Recipe:
    """Packs the plan's layers, but in the dtype of whatever arrives."""
    return Recipe(plan, (LayerCalibration(),) * len(plan.layers), follows_model=True, ruin_check=RuinCheck(()))


def measurement_of(model: Any, plan: Plan) -> Measurement:
    """The stored one, if it is whole and is for these weights and settings."""
    settings = {name: value for name, value in settings_of(model.config).items() if not name.startswith("_")}
    facts = weights_fingerprint(model, any_precision=True), settings
    reader, keys = ModelReader(model, plan), [store.key_of(*facts), store.key_of(*facts, "without a tokenizer")]
    if found := _stored(keys[0], reader):
        return found
    encode, start = _tokenizer_of(model)
    if encode is None:
        logger.warning(
            "Found no tokenizer for this model, so %s is measured on the bytes of the text, and may be little better "
            "than the plain format. Set model.config.name_or_path to a folder or a hub name that has the tokenizer.",
            plan.kv_cache_dtype,
        )
        if found := _stored(keys[1], reader):
            return found
    found = _measure(reader, encode or partial(_bytes_as_tokens, _vocabulary(model)), start)
    store.keep(keys[encode is None], found)
    return found


def _stored(key: str, reader: ModelReader) -> Measurement | None:
    """One from forward passes is stale once the same weights are loaded in a way that gives gradients."""
    found = store.recall(key)
    return found if found and (found.tried_gradients or reader.why_no_gradients) else None


def _measure(reader: ModelReader, encode: Encode, start: list[int]) -> Measurement:
    text_config = reader.model.config.get_text_config(decoder=True)
    limit = getattr(text_config, "max_position_embeddings", None) or getattr(text_config, "max_seq_len", None)
    length = min(CONTEXT, limit) if isinstance(limit, int) and limit > 0 else CONTEXT
    passages = search_passages(encode, length, PASSAGES, start)
    trials = [joint_trial(passage, min(STEPS, length // 4), encode, seed) for seed, passage in enumerate(passages)]
    logger.info("Measuring which heads this model looks things up with. That happens once for these weights.")
    with progress_bar("Measuring the heads", 1) as advance:
        return measure(reader, trials, pack_methods(), reader.recipe.calibration, advance)


def _tokenizer_of(model: Any) -> tuple[Encode | None, list[int]]:
    if name := model.config.name_or_path:
        try:
            tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            # With no tokenizer files, transformers makes one that turns every text into nothing.
            if len(tokenizer.all_special_ids) < len(tokenizer) and tokenizer.vocab_size <= _vocabulary(model):
                return encoder_of(tokenizer), start_tokens(tokenizer)
        except Exception as error:  # a missing tokenizer fails in the error types of several libraries
            logger.debug("Cannot load the tokenizer of '%s': %s", one_line(name), one_line(error))
    return None, []


def sample_for(model: Any) -> list[list[int]]:
    """Passages of built-in text. Without a tokenizer, their bytes are taken for tokens."""
    (encode, start), text_config = _tokenizer_of(model), model.config.get_text_config(decoder=True)
    longest = getattr(text_config, "max_position_embeddings", None) or CONTEXT
    return sample_passages(encode or partial(_bytes_as_tokens, _vocabulary(model)), longest, start)


def _vocabulary(model: Any) -> int:
    return model.config.get_text_config(decoder=True).vocab_size


def _bytes_as_tokens(vocabulary: int, text: str) -> list[int]:
    return [byte % vocabulary for byte in text.encode()]


def forward(model: Any, cache: PackedCache, tokens: Sequence[int], last: int = 0) -> Tensor:
    """float32 [tokens, vocabulary], or only that many of the last tokens' logits."""
    options = (
        {"logits_to_keep": last} if last and "logits_to_keep" in inspect.signature(model.forward).parameters else {}
    )
    device = model.device if model.device.type != "meta" else torch.device("cpu")  # offloaded weights move the inputs
    return (
        model(torch.tensor([tokens], device=device), cache=cache, use_cache=True, **options).logits[0, -last:].float()
    )


class ModelReader:
    """A `mixes.reader.Reader`: the model on an unquantized cache, whose fused layers are observed."""

    def __init__(self, model: Any, plan: Plan) -> None:
        self.model, self.recipe = model, unquantized_recipe(plan)
        self.recurrent = PackedCache(model.config, self.recipe).has_recurrent_state
        offloaded = any(parameter.is_meta for parameter in model.parameters())
        self.why_no_gradients = (
            "it has recurrent layers" if self.recurrent else "its weights are offloaded" if offloaded else None
        )

    def read(self, prompt: Sequence[int], observer: Observer) -> Continuation:
        if self.model.config.is_encoder_decoder or self.recipe.shares_layers:
            return _unobserved  # a layer that reads another's cache could not be given other rows than that one
        cache = PackedCache(self.model.config, self.recipe)
        self._run(cache, prompt, observer, last=1)
        return partial(self._again, prompt) if self.recurrent else partial(self._after, cache)

    def _after(self, cache: PackedCache, tokens: Sequence[int], observer: Observer | None) -> Tensor:
        return self._run(copy.deepcopy(cache), tokens, observer)

    def _again(self, prompt: Sequence[int], tokens: Sequence[int], observer: Observer | None) -> Tensor:
        """Not every recurrent layer can go on from its state by several tokens, so the prompt is read once more."""

        def observe_tail(call: Attention) -> Tensor | None:
            q, k, v, out = (x[:, :, len(prompt) :] for x in (call.q, call.k, call.v, call.out))
            replaced = observer and observer(Attention(call.layer, q, k, v, call.options, out))
            return None if replaced is None else torch.cat([call.out[:, :, : len(prompt)], replaced], 2)

        return self._run(PackedCache(self.model.config, self.recipe), [*prompt, *tokens], observe_tail, len(tokens))

    def _run(self, cache: PackedCache, tokens: Sequence[int], observer: Observer | None, last: int = 0) -> Tensor:
        cache.observer = observer and partial(observe, observer)
        with _for_measuring(self.model):
            return forward(self.model, cache, tokens, last)


def observe(observer: Observer, call: LayerCall) -> Tensor | None:
    """Shows `observer` the layers that attend plainly to keys and values of their own."""
    if call.k is None or call.v is None or call.cache.config.latent or call.selected is not None:
        return None
    dtype = call.out.dtype
    return observer(Attention(call.layer, call.q.to(dtype), call.k.to(dtype), call.v.to(dtype), call.options, call.out))


def _unobserved(tokens: Sequence[int], observer: Observer | None) -> Tensor:
    raise ValueError("This model's attention cannot be observed.")


@contextmanager
def _for_measuring(model: Any) -> Iterator[None]:
    """No dropout and no gradients of weights, and the model is left as it was."""
    with ExitStack() as undo:
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            module.training = False
            if torch.is_grad_enabled() and any(word in type(module).__name__ for word in ("Linear", "Experts")):
                undo.enter_context(module.register_forward_hook(_check_gradient))
        for parameter in model.parameters():
            if parameter.requires_grad and not parameter.is_inference() and torch.is_grad_enabled():
                undo.callback(parameter.requires_grad_, True)
                parameter.requires_grad_(False)
        yield


def _check_gradient(module: Any, inputs: tuple[Any, ...], output: Any) -> None:
    """Some quantized layers cut the graph without a word, which would leave only the residual stream's share."""
    if inputs and getattr(inputs[0], "requires_grad", False) and not getattr(output, "requires_grad", True):
        raise RuntimeError(f"{type(module).__name__} has no backward pass.")
