"""Measures a transformers model for `mixB`, once for each set of weights."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from kvpack.integrations.transformers.reader import ModelReader, positions_of, tokenizer_of, unquantized_recipe
from kvpack.measuring.mixes.survey import widths_for
from kvpack.measuring.passages import sample_passages
from kvpack.methods import CacheSpec
from kvpack.planning import Plan

__all__ = ["mix_widths", "resolved", "sample_for", "unquantized_recipe"]


def mix_widths(model: Any, plan: Plan) -> CacheSpec:
    """The plan's formats with widths and statistics in the place of each `mixB`. Attention must be switched over."""
    return widths_for(ModelReader(model, plan, keeps_queries=False), plan) if _needs_measuring(plan) else plan.spec


def _needs_measuring(plan: Plan) -> bool:
    return any(layer.format and layer.format.needs_measuring for layer in plan.layers)


def resolved(model: Any, plan: Plan) -> Plan:
    if (spec := mix_widths(model, plan)) is plan.spec:
        return plan
    layers = tuple(replace(layer, format=layer.format and spec.for_layer(layer.index)) for layer in plan.layers)
    return replace(plan, spec=spec, layers=layers)


def sample_for(model: Any) -> list[list[int]]:
    """Passages of built-in text, for statistics that all requests share."""
    return sample_passages(tokenizer_of(model), positions_of(model.config))
