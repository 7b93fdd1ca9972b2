"""How a forward pass of an enabled model comes by a packed cache."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from kvpack.integrations.transformers.attention.names import NAME_FOR, STOCK_OF, is_traceable
from kvpack.integrations.transformers.attention.tracing import untraced
from kvpack.integrations.transformers.base_cache import FusedCache
from kvpack.integrations.transformers.batch import Hold
from kvpack.integrations.transformers.cache import PackedCache
from kvpack.integrations.transformers.enabling.enabled import STATE, Enabled, decoder_cache
from kvpack.integrations.transformers.recipe import Recipe
from kvpack.plumbing.private_transformers import attention_of

SCORING = (
    "This model seems to be only scored, and within one forward pass tokens attend to each other exactly: the scores "
    "say nothing about {}. To score what decoding would see, use kvpack.enable(model, ..., score_through_cache=True)."
)


def install(model: Any, state: Enabled) -> None:
    state.handles += [
        model.register_forward_pre_hook(partial(_hook, _provide_cache), with_kwargs=True),
        model.register_forward_hook(partial(_hook, _end_forward), with_kwargs=True),
    ]


def enabled_recipe(model: Any) -> Recipe:
    return getattr(model, STATE).recipe


def _hook(function: Any, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any = None) -> Any:
    if is_dynamo_compiling():
        cache = kwargs.get("cache")
        if isinstance(cache, FusedCache) and not cache.has_recurrent_state and is_traceable(model.config):
            return None  # the operators of a traced pass do this work
        return untraced(_hook, function, model, args, kwargs)
    state: Enabled = getattr(model, STATE)
    given = dict(zip(state.parameters, args, strict=False)) | kwargs
    return function(model, state, decoder_cache(given.get("cache", given.get("past_key_values"))), given, args, kwargs)


def _provide_cache(model: Any, state: Enabled, cache: Any, given: dict[str, Any], args: Any, kwargs: Any) -> Any:
    if not state.recipe.packs and cache is None:
        return None
    if others := [name for config, _ in state.configs if (name := attention_of(config)) not in STOCK_OF]:
        _switch_again(model, state, others[0])
    result = None
    if cache is None:
        if cause := _why_no_cache(model, state, given, args):
            return state.goes_round(cause)
        _watch_for_scoring(state, given)
        cache = PackedCache(model.config, state.recipe)
        kwargs = {name: value for name, value in kwargs.items() if name != "past_key_values"}
        result = args, kwargs | {"cache": cache} | ({"use_cache": True} if kwargs.get("use_cache") is False else {})
    elif isinstance(cache, PackedCache):
        state.scoring_passes = 0
        state.equip(cache, model)
    else:
        if state.recipe.packs and not isinstance(cache, FusedCache):
            state.goes_round(f"it was given a {type(cache).__name__}", type(cache).__name__)
        return None
    if given.get("position_ids") is None:
        state.restore_rope_deltas(model, cache)
    if cache.has_recurrent_state:
        cache.batch.settle()
        cache.batch.hold = Hold.CALLED
    return result


def _end_forward(model: Any, state: Enabled, cache: Any, *_: Any) -> None:
    if isinstance(cache, PackedCache):
        if state.keeps_rope_deltas is not None:
            cache.rope_deltas = model.get_submodule(state.keeps_rope_deltas).rope_deltas
        if cache.batch.hold in (Hold.CALLED, Hold.FORWARD):
            cache.batch.hold = None


def _switch_again(model: Any, state: Enabled, chosen: str | None) -> None:
    """Somebody has chosen another attention since, as Whisper's `generate` does for word timestamps."""
    if chosen in NAME_FOR:
        state.switch_attention(model)
        state.verify(model)
    else:
        state.say_once(f"{chosen}", f"The model's attention is now {chosen}, which dequantizes the cache at each step.")


def _why_no_cache(model: Any, state: Enabled, given: dict[str, Any], args: tuple[Any, ...]) -> str | None:
    """A pass that does not ask for a cache and may be differentiated keeps the stock one, which has gradients."""
    config, use_cache = model.config, given.get("use_cache")
    if config.is_encoder_decoder or given.get("encoder_hidden_states") is not None:
        return "outside generate(), a pass with an encoder needs to be given one"
    if "cache" not in state.parameters[len(args) :]:
        return "its cache argument is None"
    if torch.is_grad_enabled() and (model.training or not (use_cache or state.by_token)):
        return "autograd is on, and a packed cache has no gradients"
    if use_cache is None:
        use_cache = getattr(config.get_text_config(decoder=True), "use_cache", False)
    return None if use_cache or state.by_token else "use_cache is False"


def _watch_for_scoring(state: Enabled, given: dict[str, Any]) -> None:
    if not state.by_token and not given.get("use_cache"):
        state.scoring_passes += 1
        quantized = any(layer.format and layer.format.quantized for layer in state.recipe.plan.layers)
        if quantized and (state.scoring_passes > 1 or given.get("labels") is not None):
            state.say_once("scoring", SCORING.format(state.recipe.plan.kv_cache_dtype))
