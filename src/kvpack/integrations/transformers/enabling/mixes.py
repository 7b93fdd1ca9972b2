"""Measures a transformers model for `mixB`, once for each set of weights."""

from typing import Any

from kvpack.integrations.transformers.reader import ModelReader
from kvpack.measuring.mixes.survey import widths_for
from kvpack.methods import CacheSpec
from kvpack.planning import Plan


def mix_widths(model: Any, plan: Plan) -> CacheSpec:
    """The plan's formats with widths and statistics in the place of each `mixB`. Attention must be switched over."""
    if not any(layer.format and layer.format.needs_measuring for layer in plan.layers):
        return plan.spec
    return widths_for(ModelReader(model, plan, keeps_queries=False), plan)
