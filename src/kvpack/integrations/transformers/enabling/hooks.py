"""How an enabled model comes by a packed cache. These are plain functions, so that the model still pickles."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from transformers import DynamicCache, EncoderDecoderCache

from kvpack.integrations.transformers import compiled
from kvpack.integrations.transformers.cache import PackedCache
from kvpack.integrations.transformers.enabling.enabled import STATE, Enabled
from kvpack.integrations.transformers.protocol import NAME_FOR, STOCK_OF, is_traceable
from kvpack.integrations.transformers.recipe import Recipe
from kvpack.plumbing.extras import require_batching

GOES_ROUND = "This call does not use kvpack's cache, because {}."
SCORING = (
    "This model seems to be only scored, and within one forward pass tokens attend to each other exactly: the scores "
    "say nothing about {}. To score what decoding would see, use kvpack.enable(model, ..., score_through_cache=True)."
)


def install(model: Any, state: Enabled) -> None:
    state.override(model, STATE, state)
    compiled.ENABLED[id(model.config)] = model
    if hasattr(model, "_prepare_cache_for_generation"):
        stand_ins: dict[str, Any] = {
            "_prepare_cache_for_generation": _prepare_cache,
            "_valid_auto_compile_criteria": _should_compile,
            "get_compiled_call": compiled.compiled_call,
            "init_continuous_batching": _start_batching,
        }
        if state.keeps_rope_deltas is not None:
            stand_ins["_prepare_position_ids_for_generation"] = _prepare_positions
        for name, function in stand_ins.items():
            state.override(model, name, partial(function, model))
        state.override(model, "_cached_continuous_batching_manager", None)  # so that `disable` drops ours
    state.handles += [
        model.register_forward_pre_hook(_before_forward, with_kwargs=True),
        model.register_forward_hook(_after_forward, with_kwargs=True),
    ]


def enabled_recipe(model: Any) -> Recipe:
    return getattr(model, STATE).recipe


def _prepare_cache(model: Any, generation_config: Any, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    """Stands in for the method with which `generate` makes its cache."""
    state, given = getattr(model, STATE), _decoder_cache(model_kwargs.get("cache"))
    default = getattr(model.generation_config, "cache_implementation", None)
    if default and generation_config.cache_implementation == default:
        generation_config.cache_implementation = None  # this call's own copy: `enable` wins over a checkpoint's default
    result = type(model)._prepare_cache_for_generation(model, generation_config, model_kwargs, *args, **kwargs)
    made = model_kwargs.get("cache")
    if isinstance(given, PackedCache):
        _widen(given, generation_config, args[1] if len(args) > 1 else kwargs.get("batch_size"))
    if given is not None or made is None or not state.recipe.packs:
        return result
    stock = _decoder_cache(made)
    if type(stock) is not DynamicCache or stock.offloading:
        asked = generation_config.cache_implementation
        cause = f"cache_implementation='{asked}' asks for another" if asked else "the model makes its own"
        state.say_once(type(stock).__name__, GOES_ROUND.format(cause))
        return result

    cache = PackedCache(model.config, state.recipe)
    if generation_config.is_assistant:
        # The oldest transformers that we support lack this setting.
        kept = getattr(stock, "get_recurrent_states_to_keep", None)
        cache.activate_past_recording(**{"recurrent_states_to_keep": kept()} if kept else {})
    if made is stock:
        model_kwargs["cache"] = cache
    else:
        made.self_attention_cache = cache
    return result


class _Compileable:
    is_compileable = True


def _should_compile(model: Any, model_kwargs: dict[str, Any], generation_config: Any) -> bool:
    """By transformers' own rule for a static cache. A cache that called itself compileable would get 4-D masks."""
    cache, own_rule = model_kwargs.get("cache"), type(model)._valid_auto_compile_criteria
    if not isinstance(cache, PackedCache):
        return own_rule(model, model_kwargs, generation_config)
    if not is_traceable(model.config) or getattr(model, STATE).cannot_compile or generation_config.is_assistant:
        return False
    if cache.has_recurrent_state or len(set(getattr(model, "hf_device_map", {}).values())) > 1:
        return False
    cache.graphs.expected = generation_config.max_length
    return own_rule(model, {"cache": _Compileable()}, generation_config)


def _prepare_positions(model: Any, inputs: Any, model_kwargs: dict[str, Any]) -> Any:
    _restore_rope_deltas(model, model_kwargs.get("cache"))
    return type(model)._prepare_position_ids_for_generation(model, inputs, model_kwargs)


def _restore_rope_deltas(model: Any, cache: Any) -> None:
    """transformers keeps them on the model, though they belong to the tokens in a cache."""
    if isinstance(cache, PackedCache) and cache.rope_deltas is not None and cache.batch.columns:
        model.get_submodule(getattr(model, STATE).keeps_rope_deltas).rope_deltas = cache.rope_deltas.to(model.device)


def _before_forward(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
    if not is_dynamo_compiling():
        return _provide_cache(model, args, kwargs)
    return None if _needs_no_hooks(model, kwargs) else _provide_cache_untraced(model, args, kwargs)


def _needs_no_hooks(model: Any, kwargs: dict[str, Any]) -> bool:
    """The operators of a traced pass do their work."""
    cache = kwargs.get("cache")
    return isinstance(cache, PackedCache) and not cache.has_recurrent_state and is_traceable(model.config)


def _provide_cache(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
    state: Enabled = getattr(model, STATE)
    given, result = dict(zip(state.parameters, args, strict=False)) | kwargs, None
    if not state.recipe.packs and given.get("cache") is None:
        return None
    if any(config._attn_implementation not in STOCK_OF for config, _ in state.configs):
        _switch_again(model, state)
    cache = _decoder_cache(given.get("cache", given.get("past_key_values")))
    if cache is None:
        if cause := _why_no_cache(model, state, given, args):
            state.say_once(cause, GOES_ROUND.format(cause))
            return None
        _watch_for_scoring(state, given)
        cache = PackedCache(model.config, state.recipe)
        kwargs = {name: value for name, value in kwargs.items() if name != "past_key_values"}
        result = args, kwargs | {"cache": cache} | ({"use_cache": True} if kwargs.get("use_cache") is False else {})
    elif not isinstance(cache, PackedCache):
        if state.recipe.packs:
            state.say_once(type(cache).__name__, GOES_ROUND.format(f"it was given a {type(cache).__name__}"))
        return None
    else:
        state.scoring_passes = 0
        state.equip(cache, model)
    if state.keeps_rope_deltas is not None and given.get("position_ids") is None:
        _restore_rope_deltas(model, cache)
    if cache.has_recurrent_state:
        cache.batch.settle()
        cache.batch.watched = True
    return result


_provide_cache_untraced = torch.compiler.disable(_provide_cache)


def _after_forward(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
    if not is_dynamo_compiling():
        _end_pass(model, args, kwargs)
    elif not _needs_no_hooks(model, kwargs):
        _end_pass_untraced(model, args, kwargs)


def _end_pass(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    state: Enabled = getattr(model, STATE)
    given = dict(zip(state.parameters, args, strict=False)) | kwargs
    if isinstance(cache := _decoder_cache(given.get("cache", given.get("past_key_values"))), PackedCache):
        if cache.batch.watched:
            cache.batch.end_pass()
        if state.keeps_rope_deltas is not None:
            cache.rope_deltas = model.get_submodule(state.keeps_rope_deltas).rope_deltas


_end_pass_untraced = torch.compiler.disable(_end_pass)


def _switch_again(model: Any, state: Enabled) -> None:
    """Somebody has chosen another attention since, as Whisper's `generate` does for word timestamps."""
    chosen = next(name for config, _ in state.configs if (name := config._attn_implementation) not in STOCK_OF)
    if chosen not in NAME_FOR:
        state.say_once(f"{chosen}", f"The model's attention is now {chosen}, which dequantizes the cache at each step.")
        return
    state.switch_attention(model)
    state.verify(model)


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


def _start_batching(model: Any, *args: Any, **kwargs: Any) -> Any:
    require_batching()
    from kvpack.integrations.transformers.batching.continuous import init_continuous_batching

    return init_continuous_batching(model, *args, **kwargs)


def _decoder_cache(cache: Any) -> Any:
    return cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache


def _widen(cache: PackedCache, generation_config: Any, batch_size: int | None) -> None:
    """`generate` repeats its inputs for beams and return sequences, but not a cache that it is given."""
    repeats = max(generation_config.num_beams or 1, generation_config.num_return_sequences or 1)
    if repeats > 1 and cache.get_seq_length() and cache.batch_size == batch_size:
        cache.batch_repeat_interleave(repeats)
