"""Switches a model over to packed caches and fused attention, and back."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from kvpack import planning
from kvpack.integrations.transformers.base_cache import ENABLED
from kvpack.integrations.transformers.enabling import generating, hooks
from kvpack.integrations.transformers.enabling.enabled import STATE, Enabled
from kvpack.integrations.transformers.recipe import as_it_runs, check_plan_fits, follows_model
from kvpack.planning import Plan
from kvpack.plumbing.extras import require_batching
from kvpack.plumbing.files import FilePath
from kvpack.plumbing.notices import logger
from kvpack.plumbing.private_transformers import BATCHING_MANAGER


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
        plan = _for_model(kv_cache_dtype, model)
    else:
        plan = planning.plan(model, kv_cache_dtype=kv_cache_dtype, context=context, batch=batch)

    earlier, state = vars(model).get(STATE), Enabled(quantization_param_path, calibration, score_through_cache)
    disable(model)
    try:
        state.start(model, plan, follows_model(kv_cache_dtype, plan))
    except BaseException:
        state.undo()
        if earlier is not None:
            earlier.switch_attention(model)
            earlier.apply_findings()
            _install(model, earlier)
        raise
    _install(model, state)
    return state.recipe.plan


def disable(model: nn.Module) -> None:
    """Undo `enable`. Caches that exist stay usable, through the model's own attention."""
    pretrained = _pretrained(model)
    if (state := vars(pretrained).get(STATE)) is not None:
        ENABLED.pop(id(pretrained.config), None)
        state.undo()


def _install(model: Any, state: Enabled) -> None:
    """Only plain functions go onto the model, so that it still pickles."""
    state.override(model, STATE, state)
    ENABLED[id(model.config)] = model
    hooks.install(model, state)
    if hasattr(model, "generate"):
        generating.install(model, state)
        state.override(model, "init_continuous_batching", partial(_start_batching, model))
        state.override(model, BATCHING_MANAGER, None)  # so that `disable` drops ours


def _start_batching(model: Any, *args: Any, **kwargs: Any) -> Any:
    require_batching()
    from kvpack.integrations.transformers.batching.continuous import init_continuous_batching

    return init_continuous_batching(model, *args, **kwargs)


def _pretrained(model: Any) -> Any:
    """The model itself, or the one inside a wrapper such as PEFT's or torch.compile's."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    found = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
    if found is None:
        raise TypeError(f"Expected a transformers model (of a pipeline, its .model), not {type(model).__name__}.")
    return found


def _for_model(plan: Plan, model: Any) -> Plan:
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
    return as_it_runs(own, warnings=[notice], checkpoint=plan.checkpoint)
