"""Measures the ranges of a model's keys and values, and the statistics of its heads, on real text."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from kvpack.cache.config import LayerCalibration
from kvpack.codecs.statistics import HeadStatistics
from kvpack.measuring.reader import Attention, Reader
from kvpack.measuring.rows import Rows
from kvpack.methods.pages import RING_TOKENS
from kvpack.planning import Plan

#: The stored moment weighs as much as the queries of this many tokens, so that a sequence's own soon take over.
PRIOR_TOKENS = 256


class RowReader(Reader, Protocol):
    def rows(self, prompt: Sequence[int]) -> dict[int, Rows]:
        """Of a prompt that was just read, also in the layers that an observer does not see."""


def calibrate(
    reader: RowReader,
    plan: Plan,
    passages: Sequence[Sequence[int]],
    largest_code: float,
    advance: Callable[[int], None] = lambda _: None,
) -> list[LayerCalibration | None]:
    """An entry for each layer, or None where it stores nothing. A scale is the peak magnitude over `largest_code`."""
    peaks: dict[int, Tensor] = defaultdict(lambda: torch.zeros(2))
    heads: dict[int, HeadStatistics] = defaultdict(HeadStatistics)

    def watch(call: Attention) -> None:
        if not call.latent:
            heads[call.layer].add(call.q[0], call.k[0])

    for passage in passages:
        reader.read(passage, None, watch)
        for index, (keys, values) in reader.rows(passage).items():
            peak = torch.stack([keys.abs().max(), values.abs().max()]).float().cpu()
            if not peak.isfinite().all():
                raise ValueError(f"The keys or values of layer {index} are not finite. Try --dtype float32.")
            peaks[index] = peaks[index].maximum(peak)
            if plan.layers[index].geometry.latent:  # it serves as the values too, so no queries shape its rounding
                heads[index].add(torch.zeros_like(keys[0]), keys[0])
        advance(1)

    layers: list[LayerCalibration | None] = []
    for layer in plan.layers:
        index = layer.index
        key_scale, value_scale = torch.where(peaks[index] > 0, peaks[index] / largest_code, 1).tolist()
        known = LayerCalibration(key_scale, value_scale)
        if (seen := heads.get(index)) and len(passages[0]) >= RING_TOKENS:
            known = LayerCalibration(key_scale, value_scale, seen.balance(), seen.query_moment() * PRIOR_TOKENS)
        layers.append(known if layer.geometry.cached else None)
    return layers


def checkpoint_tensors(model: torch.nn.Module, layers: Sequence[LayerCalibration | None]) -> dict[str, Tensor]:
    """The scales as a checkpoint names them: `k_scale` and `v_scale` on each attention module."""
    names: dict[int, str] = {}
    for name, module in model.named_modules():
        kind = type(module).__name__
        if "Attention" in kind and "Cross" not in kind and isinstance(index := getattr(module, "layer_idx", None), int):
            names.setdefault(index, name)
    return {
        f"{names.get(index, f'model.layers.{index}.self_attn')}.{side}_scale": torch.tensor([float(scale)])
        for index, layer in enumerate(layers)
        if layer is not None
        for side, scale in (("k", layer.key_scale), ("v", layer.value_scale))
    }
