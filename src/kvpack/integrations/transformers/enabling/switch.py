"""Switches a model over to packed caches and fused attention, and back."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from kvpack import planning
from kvpack.integrations.transformers.compiled import ENABLED
from kvpack.integrations.transformers.enabling import hooks
from kvpack.integrations.transformers.enabling.enabled import STATE, Enabled
from kvpack.integrations.transformers.enabling.mixes import unquantized_recipe
from kvpack.integrations.transformers.recipe import check_plan_fits, follows_model
from kvpack.planning import Plan
from kvpack.plumbing.files import FilePath
from kvpack.plumbing.notices import logger


def enable(
    model: nn.Module,
    kv_cache_dtype: FilePath | Plan = "auto",
    *,
    quantization_param_path: FilePath | None = None,
    calibration: FilePath | None = None,
    context: int | None = None,
    batch: int | None = None,
    score_through_cache: bool = False,
) -> Plan:
    """Make `generate`, `pipeline` and cached forward passes of this model use a packed cache. Returns the plan.

    `context` and `batch` are what has to fit, for "fit". With `score_through_cache`, each token of a forward pass
    attends to the earlier ones as they are stored, as it would in decoding.

    A model that cannot be run is refused with a ValueError, and is left as it was. Enabling again changes the format.
    """
    model = _pretrained(model)
    if isinstance(kv_cache_dtype, Plan):
        plan = _as_it_runs(kv_cache_dtype, model)
    else:
        plan = planning.plan(model, kv_cache_dtype=kv_cache_dtype, context=context, batch=batch)

    earlier, state = vars(model).get(STATE), Enabled(quantization_param_path, calibration, score_through_cache)
    disable(model)
    try:
        state.switch_attention(model)
        if plan.spec.needs_measuring:  # only what the probe has seen to be right is measured
            state.recipe = unquantized_recipe(plan)
            state.verify(model)
            state.recipe = state.recipe_for(model, state.recipe.plan, log=True)
        else:
            recipe = state.recipe_for(model, plan, log=True)
            state.recipe = replace(recipe, follows_model=follows_model(kv_cache_dtype, plan))
            state.verify(model)
    except BaseException:
        state.undo()
        if earlier is not None:
            earlier.switch_attention(model)
            earlier.apply_findings()
            hooks.install(model, earlier)
        raise
    hooks.install(model, state)
    return state.recipe.plan


def disable(model: nn.Module) -> None:
    """Undo `enable`. Caches that exist stay usable, through the model's own attention."""
    pretrained = _pretrained(model)
    if (state := vars(pretrained).get(STATE)) is not None:
        ENABLED.pop(id(pretrained.config), None)
        state.undo()


def _pretrained(model: Any) -> Any:
    """The model itself, or the one inside a wrapper such as PEFT's or torch.compile's."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    found = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
    if found is None:
        raise TypeError(f"Expected a transformers model (of a pipeline, its .model), not {type(model).__name__}.")
    return found


def _as_it_runs(plan: Plan, model: Any) -> Plan:
    """A plan for another kind of device or another dtype gives only its formats."""
    check_plan_fits(plan, model.config)
    own = planning.plan(model, kv_cache_dtype=plan.spec, log=False)
    kinds, own_kinds = ({name == "cpu" for name in each.devices} for each in (plan, own))
    if (kinds, plan.model_dtype) == (own_kinds, own.model_dtype):
        return plan
    notice = (
        f"This plan was made for {plan.model_dtype} on {', '.join(plan.devices)}, but the model is {own.model_dtype} "
        f"on {', '.join(own.devices)}. Its formats are kept, and run on the {own.backend} backend."
    )
    logger.warning("%s", notice)
    return replace(own, checkpoint=plan.checkpoint, warnings=[*own.warnings, notice])
