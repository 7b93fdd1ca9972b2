"""What a server stores in each layer, decided once for all ranks, and each rank's share of it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from typing import NamedTuple

import torch

from kvpack.backends.selection import BACKENDS
from kvpack.cache.config import LayerCalibration, LayerConfig
from kvpack.cache.store import LayerStore
from kvpack.calibration import load_calibration
from kvpack.calibration.file import read_statistics, statistics_fields
from kvpack.measuring.mixes.checkpoints import measure_mix
from kvpack.methods import LayerFormat
from kvpack.planning import Plan
from kvpack.planning.model.layers import LayerGeometry
from kvpack.plumbing.files import FilePath
from kvpack.plumbing.notices import warn_once


class ServedLayer(NamedTuple):
    """All but the geometry is in the types of JSON, so that an engine can send it to its workers."""

    geometry: LayerGeometry
    format: str
    backend: str
    key_scale: Sequence[float] = (1.0,)  # one number, or one for each KV head
    value_scale: Sequence[float] = (1.0,)
    #: From a calibration file, or else with a mix or a plan file. Without them, the server measures its own.
    statistics: Mapping[str, str] | None = None

    @property
    def unmeasured(self) -> bool:
        return self.statistics is None and LayerFormat.parse(self.format).keys.statistics

    def share(self, rank: int, ranks: int) -> tuple[LayerGeometry, LayerFormat]:
        """With one rank's heads."""
        heads, queries = heads_of_rank(self.geometry.kv_heads, rank, ranks), max(self.geometry.query_heads // ranks, 1)
        shape = replace(self.geometry, query_heads=queries, kv_heads=heads.stop - heads.start)
        return shape, LayerFormat.parse(self.format).for_heads(heads)

    def store(self, index: int, device: torch.device, dtype: torch.dtype, rank: int, ranks: int) -> LayerStore:
        """Without memory. Statistics that are yet to be measured change nothing until then."""
        shape, heads = self.geometry, heads_of_rank(self.geometry.kv_heads, rank, ranks)
        count, width = shape.kv_heads, shape.key_dim
        given = read_statistics(self.statistics, count, width) if self.statistics else None
        balance, moment = given or (torch.ones(count, width), torch.zeros(count, width, width))
        if shape.latent:  # it serves as the values too, so its rounding is not shaped
            moment = torch.zeros_like(moment)
        key_scale, value_scale = (torch.tensor(one).expand(count)[heads] for one in (self.key_scale, self.value_scale))
        known = LayerCalibration(key_scale, value_scale, balance[heads], moment[heads], frozen=True)
        own, stored = self.share(rank, ranks)
        config = LayerConfig(stored, own.kv_heads, width, shape.value_dim, dtype, index, None, known, shape.latent)
        store = LayerStore(config, BACKENDS[self.backend], device, 0, encodes_when_full=True)
        if store.slots.pop("balance", None) is not None:  # a latent would otherwise keep one for each sequence
            store.frozen = known.frozen_on(device)
        return store


def served_layers(
    plan: Plan, calibration: FilePath | Sequence[LayerCalibration] | None = None
) -> dict[int, ServedLayer]:
    """By the model's index, each layer that stores keys and values. Call it before the engine loads any weights.

    `calibration` is a file from `kvpack calibrate`, or what `load_calibration` gave. A mix is measured if need be.
    """
    mix = measure_mix(plan) if plan.spec.needs_measuring else None
    if calibration is None or isinstance(calibration, str | os.PathLike):
        calibration = load_calibration(plan, calibration=calibration)
    layers = {}
    for layer, known in zip(plan.layers, calibration, strict=True):
        if layer.format is None:
            continue
        _require_kernels(backend := str(layer.storage_backend or layer.backend), plan.kv_cache_dtype)
        keys, values = (torch.as_tensor(scale).flatten().tolist() for scale in (known.key_scale, known.value_scale))
        stored = mix.for_layer(layer.index) if mix else layer.format
        statistics = mix.statistics[layer.index] if mix and mix.statistics and stored.keys.statistics else None
        if stored.keys.statistics and known.balance is not None and known.query_moment is not None:
            statistics = statistics_fields(known.balance, known.query_moment)
        layers[layer.index] = ServedLayer(layer.geometry, stored.name, backend, keys, values, statistics)
    return layers


def heads_of_rank(kv_heads: int, rank: int, ranks: int) -> slice:
    """With more ranks than heads, neighbouring ranks hold copies of one head."""
    first = rank * kv_heads // ranks
    return slice(first, first + max(kv_heads // ranks, 1))


def _require_kernels(backend: str, needed_by: str) -> None:
    try:
        import_module(BACKENDS[backend].module)
    except ImportError as error:
        raise ValueError(f"{needed_by} needs kvpack's {backend} kernels: {error}") from error
    if BACKENDS[backend].device_type == "cuda":
        warn_once(f"kvpack's {backend} kernels have never run on a GPU. Check the output before you rely on it.")
