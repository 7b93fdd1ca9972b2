"""`generate` has no hook for its cache or its compilation, so these stand in for its methods on an enabled model."""

from __future__ import annotations

from functools import partial
from types import SimpleNamespace
from typing import Any

from transformers import DynamicCache

from kvpack.backends.faults import is_cuda_fault
from kvpack.integrations.transformers.attention.names import is_traceable
from kvpack.integrations.transformers.cache import PackedCache
from kvpack.integrations.transformers.enabling.enabled import STATE, Enabled, decoder_cache
from kvpack.plumbing.notices import warn_once
from kvpack.plumbing.private_transformers import PREPARE_CACHE, PREPARE_POSITIONS, SHOULD_COMPILE
from kvpack.plumbing.text import first_line

RESERVED_AT_ONCE = 4096  # tokens; each move of the cache has the graph recorded again


def install(model: Any, state: Enabled) -> None:
    stand_ins: dict[str | None, Any] = {
        PREPARE_CACHE or "generate": _prepare_cache if PREPARE_CACHE else _generate,
        None if state.keeps_rope_deltas is None else PREPARE_POSITIONS: _prepare_positions,
        SHOULD_COMPILE: _should_compile,
        "get_compiled_call": _compiled_call,
    }
    for name, function in stand_ins.items():
        if name and hasattr(type(model), name):
            state.override(model, name, partial(function, getattr(type(model), name), model))


def _prepare_cache(stock: Any, model: Any, generation_config: Any, model_kwargs: Any, *args: Any, **kwargs: Any) -> Any:
    state, given = getattr(model, STATE), decoder_cache(model_kwargs.get("cache"))
    default = getattr(model.generation_config, "cache_implementation", None)
    if default and generation_config.cache_implementation == default:
        generation_config.cache_implementation = None  # this call's own copy: `enable` wins over a checkpoint's default
    result = stock(model, generation_config, model_kwargs, *args, **kwargs)
    made = model_kwargs.get("cache")
    if isinstance(given, PackedCache):
        # `generate` repeats its inputs for beams and return sequences, but not a cache that it is given.
        repeats = max(generation_config.num_beams or 1, generation_config.num_return_sequences or 1)
        rows = args[1] if len(args) > 1 else kwargs.get("batch_size")
        if repeats > 1 and given.get_seq_length() and given.batch_size == rows:
            given.batch_repeat_interleave(repeats)
    if given is not None or made is None or not state.recipe.packs:
        return result
    own = decoder_cache(made)
    if type(own) is not DynamicCache or own.offloading:
        asked = generation_config.cache_implementation
        cause = f"cache_implementation='{asked}' asks for another" if asked else "the model makes its own"
        state.goes_round(cause, type(own).__name__)
        return result

    cache = PackedCache(model.config, state.recipe)
    if generation_config.is_assistant:
        # The oldest transformers that we support lack this setting.
        kept = getattr(own, "get_recurrent_states_to_keep", None)
        cache.activate_past_recording(**{"recurrent_states_to_keep": kept()} if kept else {})
    if made is own:
        model_kwargs["cache"] = cache
    else:
        made.self_attention_cache = cache
    return result


def _generate(stock: Any, model: Any, *args: Any, **options: Any) -> Any:
    """For a transformers that makes its cache in another way. The plain calls get ours, and the others say so."""
    recipe, settings = getattr(model, STATE).recipe, vars(options.get("generation_config") or model.generation_config)
    asked = settings | options
    wants_none = asked.get("use_cache") is False or asked.get("is_assistant") or model.config.is_encoder_decoder
    has_own = any(asked.get(name) is not None for name in ("cache", "past_key_values", "cache_implementation"))
    if recipe.packs and not wants_none and not has_own:
        options["cache"] = PackedCache(model.config, recipe)
    return stock(model, *args, **options)


def _prepare_positions(stock: Any, model: Any, inputs: Any, model_kwargs: dict[str, Any]) -> Any:
    getattr(model, STATE).restore_rope_deltas(model, model_kwargs.get("cache"))
    return stock(model, inputs, model_kwargs)


def _should_compile(stock: Any, model: Any, model_kwargs: dict[str, Any], generation_config: Any) -> bool:
    """By transformers' own rule for a static cache. A cache that called itself compileable would get 4-D masks."""
    if not isinstance(cache := model_kwargs.get("cache"), PackedCache):
        return stock(model, model_kwargs, generation_config)
    if not is_traceable(model.config) or getattr(model, STATE).cannot_compile or generation_config.is_assistant:
        return False
    if cache.has_recurrent_state or len(set(getattr(model, "hf_device_map", {}).values())) > 1:
        return False
    cache.graphs.expected = generation_config.max_length
    return stock(model, {"cache": SimpleNamespace(is_compileable=True)}, generation_config)


def _compiled_call(stock: Any, model: Any, compile_config: Any) -> Any:
    return partial(_decode, model, stock(model, compile_config))


def _decode(model: Any, compiled: Any, **inputs: Any) -> Any:
    state, ids = getattr(model, STATE), inputs.get("input_ids")
    if not isinstance(cache := inputs.get("cache"), PackedCache):
        return compiled(**inputs)
    is_step = ids is not None and ids.shape[1] == 1 and "position_ids" in inputs
    if state.cannot_compile or not is_step or not cache.batch.continues_plainly:
        return model(**inputs)
    if (length := cache.batch.columns.count) >= cache.graphs.reserved:
        cache.reserve(length + min(RESERVED_AT_ONCE, max(cache.graphs.expected - length, 1)))
    inputs["attention_mask"] = None  # it grows with each step, and says nothing new
    with cache.graph_step():
        try:
            return compiled(**inputs)
        except Exception as error:
            if is_cuda_fault(error):
                raise
            # A single token can be stored twice: it overwrites no row that its own attention reads.
            output = model(**inputs)
            state.cannot_compile = True
            warn_once(f"Compiling the decode step failed, so generate goes on without: {first_line(error)}")
            return output
