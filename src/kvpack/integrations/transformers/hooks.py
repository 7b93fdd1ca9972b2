"""How an enabled model comes by a packed cache. These are plain functions, so that the model still pickles."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import torch
from transformers import DynamicCache, EncoderDecoderCache

from kvpack.calibration import RuinCheck, load_calibration
from kvpack.files import FilePath
from kvpack.integrations.transformers.cache import PackedCache
from kvpack.integrations.transformers.layer import INTERRUPTED
from kvpack.integrations.transformers.recipe import Recipe
from kvpack.notices import warn_once

#: The attribute of an enabled model that holds its `Enabled`.
STATE = "_kvpack"


@dataclass
class Enabled:
    recipe: Recipe
    quantization_param_path: FilePath | None
    calibration: FilePath | None
    #: The names of the positional parameters of the model's forward.
    parameters: list[str]
    fused_layers: list[int] = field(default_factory=list)
    unfused: list[Any] = field(default_factory=list)  # attention modules
    other_recipes: dict[str, Recipe] = field(default_factory=dict)
    # What `disable` puts back.
    attention_names: list[tuple[Any, str | None]] = field(default_factory=list)
    attributes: list[tuple[Any, str, list[Any]]] = field(default_factory=list)
    handles: list[Any] = field(default_factory=list)

    def adopt(self, cache: PackedCache, model: Any) -> None:
        """Give a new cache, in whatever format, this model's scales and its check for ruin."""
        name = cache.plan.kv_cache_dtype
        if name == self.recipe.plan.kv_cache_dtype:
            recipe = self.recipe
        elif (recipe := self.other_recipes.get(name)) is None:  # type: ignore[assignment]
            layers = load_calibration(
                replace(cache.plan, checkpoint=self.recipe.plan.checkpoint),
                quantization_param_path=self.quantization_param_path,
                calibration=self.calibration,
                tensors=model.named_parameters(),
                log=False,
            )
            recipe = self.other_recipes[name] = Recipe(cache.plan, layers, ruin_check=RuinCheck(self.fused_layers))
        for layer in cache.packed_layers:
            layer.ruin_check = recipe.ruin_check
            if not cache.recipe.own_scales:
                layer.calibration = recipe.calibration[layer.index]


def enabled_recipe(model: Any) -> Recipe:
    return getattr(model, STATE).recipe


def prepare_cache(model: Any, generation_config: Any, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    """Stands in for the method with which `generate` makes its cache, since transformers has no public hook."""
    given = _decoder_cache(model_kwargs.get("cache"))
    default = getattr(model.generation_config, "cache_implementation", None)
    if default and generation_config.cache_implementation == default:
        generation_config.cache_implementation = None  # this call's own copy: `enable` wins over a checkpoint's default
    result = type(model)._prepare_cache_for_generation(model, generation_config, model_kwargs, *args, **kwargs)
    made = model_kwargs.get("cache")
    if isinstance(given, PackedCache):
        _widen(given, generation_config, args[1] if len(args) > 1 else kwargs.get("batch_size"))
    if given is not None or made is None or not enabled_recipe(model).packs:
        return result
    stock = _decoder_cache(made)
    if type(stock) is not DynamicCache or stock.offloading:
        asked = generation_config.cache_implementation
        cause = f"cache_implementation='{asked}' asks for another" if asked else "the model makes its own"
        warn_once(f"This call does not use kvpack's cache, because {cause}.")
        return result

    cache = PackedCache(model.config, enabled_recipe(model))
    if generation_config.is_assistant:
        # The oldest transformers that we support lack this setting.
        kept = getattr(stock, "get_recurrent_states_to_keep", None)
        cache.activate_past_recording(**{"recurrent_states_to_keep": kept()} if kept else {})
    if made is stock:
        model_kwargs["cache"] = cache
    else:
        made.self_attention_cache = cache
    return result


@torch.compiler.disable
def before_forward(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
    state: Enabled = getattr(model, STATE)
    given = dict(zip(state.parameters, args, strict=False)) | kwargs
    cache = given.get("cache", given.get("past_key_values"))
    if cache is None:
        if not _would_make_cache(model, state, given) or "cache" not in state.parameters[len(args) :]:
            return None
        kwargs = {name: value for name, value in kwargs.items() if name != "past_key_values"}
        return args, kwargs | {"cache": PackedCache(model.config, state.recipe)}
    if isinstance(cache := _decoder_cache(cache), PackedCache):
        if cache.recipe is not state.recipe and not cache.get_seq_length():
            state.adopt(cache, model)
        if cache.running:
            raise RuntimeError(INTERRUPTED)
        cache.watched = cache.has_recurrent_state
    return None


def after_forward(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
    given = dict(zip(getattr(model, STATE).parameters, args, strict=False)) | kwargs
    if isinstance(cache := _decoder_cache(given.get("cache", given.get("past_key_values"))), PackedCache):
        cache.watched = cache.running = False


def refuse_continuous_batching(*args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError(
        "Continuous batching in transformers builds its own unquantized cache. "
        "Use generate() on a padded batch, or call kvpack.disable(model) first."
    )


def _decoder_cache(cache: Any) -> Any:
    return cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache


def _would_make_cache(model: Any, state: Enabled, given: dict[str, Any]) -> bool:
    """A pass that does not ask for a cache and may be differentiated keeps the stock one, which has gradients."""
    config = model.config
    if not state.recipe.packs or config.is_encoder_decoder or given.get("encoder_hidden_states") is not None:
        return False
    if (use_cache := given.get("use_cache")) is not None:
        return bool(use_cache) and not (model.training and torch.is_grad_enabled())
    return not torch.is_grad_enabled() and bool(getattr(config.get_text_config(decoder=True), "use_cache", False))


def _widen(cache: PackedCache, generation_config: Any, batch_size: int | None) -> None:
    """`generate` repeats its inputs for beams and return sequences, but not a cache that it is given."""
    repeats = max(generation_config.num_beams or 1, generation_config.num_return_sequences or 1)
    if repeats > 1 and cache.get_seq_length() and cache.batch_size == batch_size:
        cache.batch_repeat_interleave(repeats)
