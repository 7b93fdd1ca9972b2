"""Measures the ranges of a model's keys and values, and the statistics of its heads, on real text."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kvpack.cache.config import LayerCalibration
from kvpack.codecs.statistics import HeadStatistics
from kvpack.evaluation.replay import Replay, unquantized
from kvpack.methods.pages import RING_TOKENS

#: The stored moment weighs as much as the queries of this many tokens, so that a sequence's own soon take over.
PRIOR_TOKENS = 256


@torch.no_grad()
def calibrate(
    model: Any,
    passages: Sequence[Sequence[int]],
    largest_code: float,
    advance: Callable[[int], None] = lambda _: None,
) -> list[LayerCalibration | None]:
    """An entry for each layer, or None where it stores nothing. A scale is the peak magnitude over `largest_code`."""
    peaks: dict[int, Tensor] = defaultdict(lambda: torch.zeros(2))
    heads: dict[int, HeadStatistics] = defaultdict(HeadStatistics)
    with unquantized(model) as plan:
        for passage in passages:
            replay = Replay(model, passage)
            for index, rows in replay.rows.items():
                peak = torch.stack([rows.keys.abs().max(), rows.values.abs().max()]).float().cpu()
                if not peak.isfinite().all():
                    raise ValueError(f"The keys or values of layer {index} are not finite. Try --dtype float32.")
                peaks[index] = peaks[index].maximum(peak)
                if index in replay.queries and len(passage) >= RING_TOKENS:
                    heads[index].add(replay.queries[index][0], rows.keys[0])
            advance(1)

    layers: list[LayerCalibration | None] = []
    for layer in plan.layers:
        index = layer.index
        key_scale, value_scale = torch.where(peaks[index] > 0, peaks[index] / largest_code, 1).tolist()
        known = LayerCalibration(key_scale, value_scale)
        if seen := heads.get(index):
            known = LayerCalibration(key_scale, value_scale, seen.balance(), seen.query_moment() * PRIOR_TOKENS)
        layers.append(known if layer.geometry.cached else None)
    return layers


def checkpoint_tensors(model: Any, layers: Sequence[LayerCalibration | None]) -> dict[str, Tensor]:
    """The scales as a checkpoint names them: `k_scale` and `v_scale` on each attention module."""
    names: dict[int, str] = {}
    for name, module in model.named_modules():
        kind = type(module).__name__
        if "Attention" in kind and "Cross" not in kind and isinstance(getattr(module, "layer_idx", None), int):
            names.setdefault(module.layer_idx, name)
    return {
        f"{names.get(index, f'model.layers.{index}.self_attn')}.{side}_scale": torch.tensor([float(scale)])
        for index, layer in enumerate(layers)
        if layer is not None
        for side, scale in (("k", layer.key_scale), ("v", layer.value_scale))
    }
