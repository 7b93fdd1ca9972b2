"""SGLang's scales file: one number for the keys and the values of each layer, on each tensor-parallel rank.

{"model_type": "llama", "kv_cache": {"dtype": "float8_e4m3fn", "scaling_factor": {"<rank>": {"<layer>": 0.02}}}}
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from kvpack.calibration.scales import SIDES, Scales, checked_scale
from kvpack.methods.spec import name_layers
from kvpack.planning.result import Plan
from kvpack.plumbing.text import quoted

DTYPE = "float8_e4m3fn"


def sglang_fields(model_type: str, scales: list[float], ranks: int) -> dict[str, Any]:
    by_layer = {str(layer): scale for layer, scale in enumerate(scales)}
    by_rank = {str(rank): by_layer for rank in range(ranks)}
    return {"model_type": model_type, "kv_cache": {"dtype": DTYPE, "scaling_factor": by_rank}}


def sglang_scales(document: Mapping[str, Any], source: str, plan: Plan) -> Scales:
    section = lowered(document.get("kv_cache"))
    if section.get("scaling_factor") is None:
        raise ValueError(
            f"There is no kv_cache.scaling_factor in {source}. `kvpack calibrate` writes a file that has one."
        )
    if str(section.get("dtype")).strip().lower() != DTYPE:
        raise ValueError(f"In {source}, kv_cache.dtype is {quoted(section.get('dtype'))}; expected '{DTYPE}'.")
    check_model_type(document, source, plan)

    by_rank = _numbered(section["scaling_factor"], "rank", source)
    if sorted(by_rank) != list(range(len(by_rank))):
        raise ValueError(f"In {source}, the ranks are {quoted(sorted(by_rank))}; expected 0 to {len(by_rank) - 1}.")
    ranks = [_numbered(by_rank[rank], "layer", source) for rank in sorted(by_rank)]
    cached = {layer.index: layer.geometry.kv_heads for layer in plan.layers if layer.geometry.cached}
    for rank, by_layer in enumerate(ranks):
        if max(by_layer) >= len(plan.layers):
            raise other_model(source, f"it names layer {max(by_layer)}, and this model has {len(plan.layers)} layers")
        if missing := cached.keys() - by_layer.keys():
            raise other_model(source, f"its rank {rank} has no scale for {name_layers(missing)}")

    scales = Scales(source)
    for layer, heads in cached.items():
        numbers = [checked_scale(by_layer[layer], 1, f"The scale of layer {layer} in {source}") for by_layer in ranks]
        for side in SIDES:
            scales.found[layer, side] = _by_head(torch.cat(numbers), heads, source)
    return scales


def check_model_type(document: Mapping[str, Any], source: str, plan: Plan) -> None:
    made_for, actual = document.get("model_type"), plan.checkpoint.model_type
    if made_for is not None and str(made_for).strip().lower() != actual.lower():
        raise other_model(source, f"its model_type is {quoted(made_for)}, not {quoted(actual)}")


def other_model(source: str, difference: str) -> ValueError:
    return ValueError(
        f"{source[0].upper()}{source[1:]} was made for another model: {difference}. "
        "Run `kvpack calibrate` on this model."
    )


def lowered(section: Any) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in section.items()} if isinstance(section, Mapping) else {}


def _numbered(section: Any, what: str, source: str) -> dict[int, Any]:
    entries = lowered(section)
    if not entries or not all(key.isascii() and key.isdigit() and len(key) < 10 for key in entries):
        raise ValueError(
            f'In {source}, expected an object by {what} number, as in {{"0": ...}}, not {quoted(section)}.'
        )
    return {int(key): value for key, value in entries.items()}


def _by_head(by_rank: Tensor, heads: int, source: str) -> Tensor:
    """Ranks hold consecutive heads, or copies of one head where there are more ranks than heads."""
    ranks = len(by_rank)
    if (by_rank == by_rank[0]).all():
        return by_rank[:1]
    if heads % ranks == 0:
        return by_rank.repeat_interleave(heads // ranks)
    if ranks % heads == 0:
        return by_rank.view(heads, -1).amax(1)
    raise other_model(source, f"its {ranks} ranks cannot share this model's {heads} KV heads")
