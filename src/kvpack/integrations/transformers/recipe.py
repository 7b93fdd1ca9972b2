"""A plan together with what was loaded or measured for it: all that a cache needs to make its layers."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from transformers import PreTrainedConfig

from kvpack import planning
from kvpack.backends.selection import BACKENDS, MODEL_DTYPES, Backend
from kvpack.cache.config import LayerCalibration, LayerConfig
from kvpack.cache.store import backend_on
from kvpack.calibration import RuinCheck, load_calibration
from kvpack.methods import CacheSpec, LayerFormat, is_auto
from kvpack.planning import Plan
from kvpack.planning.engines.native import STOCK
from kvpack.planning.result import LayerPlan
from kvpack.plumbing.files import FilePath
from kvpack.plumbing.text import quoted


@dataclass(frozen=True, eq=False)
class Recipe:
    plan: Plan
    calibration: tuple[LayerCalibration, ...]
    #: `auto` chose no quantization, so the cache follows the model's dtype, even if that changes after planning.
    follows_model: bool = False
    #: The scales came with this very cache, so they win over those of an enabled model.
    own_scales: bool = False
    ruin_check: RuinCheck | None = None
    #: Each token of a chunk attends to the earlier ones as they are stored.
    by_token: bool = False

    @classmethod
    def for_config(
        cls,
        config: PreTrainedConfig,
        kv_cache_dtype: FilePath | Plan,
        quantization_param_path: FilePath | None = None,
        calibration: FilePath | None = None,
    ) -> Recipe:
        if isinstance(kv_cache_dtype, Plan):
            check_plan_fits(plan := kv_cache_dtype, config)
        else:
            plan = planning.plan(config, kv_cache_dtype=kv_cache_dtype, log=False)
        own_scales = quantization_param_path is not None or calibration is not None
        layers = load_calibration(
            plan, quantization_param_path=quantization_param_path, calibration=calibration, log=own_scales
        )
        return cls(plan, layers, follows_model(kv_cache_dtype, plan), own_scales)

    @cached_property
    def packs(self) -> bool:
        return any(layer.format is not None for layer in self.plan.layers)

    @cached_property
    def shares_layers(self) -> bool:
        return any(layer.geometry.kind == "shared" for layer in self.plan.layers)

    def is_fused(self, layer: int) -> bool:
        return self.plan.layers[layer].backend != "torch"

    def format_of(self, layer: int) -> LayerFormat | None:
        """None is the dtype of whatever arrives."""
        return None if self.follows_model else self.plan.layers[layer].format

    def layer_config(self, layer: int, shape: tuple[int, int, int], dtype: torch.dtype) -> LayerConfig:
        """`shape` is KV heads, key width and value width."""
        if (name := str(dtype).removeprefix("torch.")) not in MODEL_DTYPES:
            raise ValueError(f"dtype must be torch.float32, torch.float16 or torch.bfloat16, not {dtype!r}.")
        stored = self.format_of(layer) or LayerFormat.parse(name)
        geometry = self.plan.layers[layer].geometry
        latent = geometry.latent and shape == geometry.shape  # a model's own code may cache its heads instead
        return LayerConfig(stored, *shape, dtype, layer, None, self.calibration[layer], latent)

    def backend_for(self, config: LayerConfig, device: torch.device) -> Backend:
        """The plan's. A config is on no device, so a cache that was made from one may turn up on another kind."""
        planned = self.plan.layers[config.layer]
        stored = config.format, (config.kv_heads, config.key_dim, config.value_dim)
        if (
            planned.storage_backend
            and stored == (planned.format, planned.geometry.shape)
            and _is_for(self.plan, device)
        ):
            return BACKENDS[planned.storage_backend]
        return backend_on(config, device)


def _is_for(plan: Plan, device: torch.device) -> bool:
    on_cpu = {name == "cpu" for name in plan.devices}
    return on_cpu == {device.type == "cpu"} and device.type in ("cpu", "cuda")


def as_it_runs(
    plan: Plan,
    *,
    spec: CacheSpec | None = None,
    stored_by: Mapping[int, str | None] | None = None,
    slow: Container[int] = (),
    warnings: Sequence[str] = (),
    **facts: Any,
) -> Plan:
    """A fresh plan that reports what only the loaded model could tell. No other function derives one plan from another.

    `spec` has a mix's widths. `stored_by` names the backends that really hold layers, or None for those that stay with
    transformers. The model's own attention reads the `slow` layers.
    """
    spec, layers = spec or plan.spec, []
    for layer in plan.layers:
        storage = (stored_by or {}).get(layer.index, layer.storage_backend)
        is_slow = layer.index in slow or layer.backend != layer.storage_backend
        stored = spec.for_layer(layer.index) if storage else None
        layers.append(
            LayerPlan(layer.index, layer.geometry, stored, storage and ("torch" if is_slow else storage), storage)
        )
    packed = [layer for layer in layers if layer.backend]
    fused = [layer.backend for layer in packed if layer.backend == layer.storage_backend]
    backend = max(fused, key=fused.count) if fused else "torch" if packed else STOCK
    facts |= {"spec": spec, "layers": tuple(layers), "backend": backend, "warnings": [*plan.warnings, *warnings]}
    return replace(plan, **facts)


def check_plan_fits(plan: Plan, config: PreTrainedConfig) -> None:
    if plan.engine != "kvpack":
        raise ValueError(f"This plan is for {plan.engine}. Make one with engine='kvpack'.")
    if tuple(layer.geometry for layer in plan.layers) != tuple(planning.geometry_of(config).layers):
        raise ValueError(f"This plan was made for another model, {quoted(plan.checkpoint.name)}, with other layers.")


def follows_model(kv_cache_dtype: object, plan: Plan) -> bool:
    return is_auto(kv_cache_dtype) and not plan.cache_dtype_from_checkpoint
