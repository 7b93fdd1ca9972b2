"""Switches a model over to packed caches and fused attention, and back."""

from __future__ import annotations

import inspect
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from kvpack import planning
from kvpack.calibration import RuinCheck, load_calibration
from kvpack.files import FilePath
from kvpack.integrations.transformers import hooks
from kvpack.integrations.transformers.attention import UNFUSED
from kvpack.integrations.transformers.names import NAME_FOR
from kvpack.integrations.transformers.probe import Findings, amended, probe
from kvpack.integrations.transformers.recipe import Recipe, check_plan_fits, follows_model
from kvpack.notices import logger
from kvpack.planning import Plan

_STOCK_OF = {name: stock for stock, name in NAME_FOR.items()}


def enable(
    model: nn.Module,
    kv_cache_dtype: FilePath | Plan = "auto",
    *,
    quantization_param_path: FilePath | None = None,
    calibration: FilePath | None = None,
) -> Plan:
    """Make `generate`, `pipeline` and cached forward passes of this model use a packed cache. Returns the plan.

    A model that cannot be run is refused with a ValueError, and is left as it was. Enabling again changes the format.
    """
    model = _pretrained(model)
    if isinstance(kv_cache_dtype, Plan):
        check_plan_fits(plan := kv_cache_dtype, model.config)
    else:
        plan = planning.plan(model, kv_cache_dtype=kv_cache_dtype)
    layers = load_calibration(
        plan,
        quantization_param_path=quantization_param_path,
        calibration=calibration,
        tensors=model.named_parameters(),
    )
    recipe = Recipe(plan, layers, follows_model(kv_cache_dtype, plan))
    parameters = list(inspect.signature(model.forward).parameters)
    state = hooks.Enabled(recipe, quantization_param_path, calibration, parameters)

    earlier = getattr(model, hooks.STATE, None)
    disable(model)
    try:
        _switch_attention(model, state)
        _verify(model, state)
    except BaseException:
        _undo(state)
        if earlier is not None:
            _switch_attention(model, earlier)
            _install_hooks(model, earlier)
        raise
    _install_hooks(model, state)
    return state.recipe.plan


def disable(model: nn.Module) -> None:
    """Undo `enable`. Caches that exist stay usable, through the model's own attention."""
    if (state := vars(_pretrained(model)).get(hooks.STATE)) is not None:
        _undo(state)


def _pretrained(model: Any) -> Any:
    """The model itself, or the one inside a wrapper such as PEFT's or torch.compile's."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    found = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
    if found is None:
        raise TypeError(f"Expected a transformers model (of a pipeline, its .model), not {type(model).__name__}.")
    return found


def _rounding_modules(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if hasattr(module, "kv_cache") and hasattr(module, "k_scale")]


def _decoder_configs(model: Any) -> list[PreTrainedConfig]:
    """Those that the decoder's layers and masks read. A vision tower or an encoder with its own is left alone."""
    decoder = model.get_decoder()
    found = [model.config, model.config.get_text_config(decoder=True)]
    found += [getattr(module, "config", None) for module in (decoder if decoder is not None else model).modules()]
    text = found[1]
    others = [getattr(model.config, name, None) for name in model.config.sub_configs]
    skipped = {id(config) for config in others if config is not text} if decoder is model else set()
    return list({id(c): c for c in found if isinstance(c, PreTrainedConfig) and id(c) not in skipped}.values())


def _switch_attention(model: Any, state: hooks.Enabled) -> None:
    for config in _decoder_configs(model):
        name = _STOCK_OF.get(config._attn_implementation, config._attn_implementation)
        state.attention_names.append((config, name))
        if name not in NAME_FOR:
            stock = "sdpa" if model._supports_sdpa and name is not None else "eager"
            if name is not None:
                logger.info("kvpack's kernels and %s attention replace %s in the decoder.", stock, name)
            name = stock
        # The public setter would also switch vision towers and encoders.
        config._attn_implementation_internal = NAME_FOR[name]
    for module in _rounding_modules(model):
        _override(state, module, "quantization_enabled", False)


def _verify(model: Any, state: hooks.Enabled) -> None:
    name, plan = type(model).__name__, state.recipe.plan
    if model.can_generate() and not model._supports_default_dynamic_cache():
        findings: Findings | None = Findings()
    else:
        findings = probe(model, [config for config, _ in state.attention_names], state.recipe)
    if findings is None:
        warnings = [f"{name} does not run on token ids alone, so kvpack could not check its layers beforehand."]
        plan = replace(plan, warnings=plan.warnings + warnings)
        state.fused_layers = [layer.index for layer in plan.layers if layer.format is not None]
    elif not findings.stored and plan.kv_cache_dtype != plan.model_dtype:
        raise ValueError(
            f"kvpack cannot store {plan.kv_cache_dtype} for {name}: it keeps a cache of its own kind in every layer. "
            f"Only {plan.model_dtype} runs, on that cache."
        )
    else:
        plan, warnings = amended(plan, findings)
        state.fused_layers = sorted(findings.fused)
    for warning in warnings:
        logger.warning("%s", warning)
    state.recipe = replace(state.recipe, plan=plan, ruin_check=RuinCheck(state.fused_layers))
    state.unfused = [module for module in model.modules() if vars(module).pop(UNFUSED, False)]


def _install_hooks(model: Any, state: hooks.Enabled) -> None:
    _override(state, model, hooks.STATE, state)
    for module in state.unfused:
        _override(state, module, UNFUSED, True)
    if hasattr(model, "_prepare_cache_for_generation"):
        _override(state, model, "_prepare_cache_for_generation", partial(hooks.prepare_cache, model))
        for name in ("generate_batch", "init_continuous_batching"):
            _override(state, model, name, hooks.refuse_continuous_batching)
    state.handles += [
        model.register_forward_pre_hook(hooks.before_forward, with_kwargs=True),
        model.register_forward_hook(hooks.after_forward, with_kwargs=True),
    ]


def _override(state: hooks.Enabled, owner: Any, name: str, value: Any) -> None:
    state.attributes.append((owner, name, [vars(owner)[name]] if name in vars(owner) else []))
    vars(owner)[name] = value


def _undo(state: hooks.Enabled) -> None:
    while state.handles:
        state.handles.pop().remove()
    while state.attributes:
        owner, name, earlier = state.attributes.pop()
        vars(owner).pop(name, None)
        if earlier:
            vars(owner)[name] = earlier[0]
    while state.attention_names:
        config, stock = state.attention_names.pop()
        if config._attn_implementation in _STOCK_OF:  # unless the user has chosen another since
            config._attn_implementation_internal = stock
