"""Turns a plan into cache layers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from transformers import DynamicLayer, PreTrainedConfig
from transformers.cache_utils import (
    DynamicSlidingWindowLayer,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionAndSlidingWindowAttentionLayer,
)

from kvpack import planning
from kvpack.cache.config import LayerCalibration
from kvpack.calibration import RuinCheck, load_calibration
from kvpack.files import FilePath
from kvpack.integrations.transformers.hybrid import IndexedLayer, PackedHybridLayer, PackedIndexedLayer
from kvpack.integrations.transformers.layer import PackedLayer
from kvpack.methods import is_auto
from kvpack.planning import Plan
from kvpack.text import quoted

# Exactly these classes: a subclass keeps some state of its own, which a packed layer would lose.
_PLAIN = (DynamicLayer, DynamicSlidingWindowLayer)
_HYBRID = (LinearAttentionAndFullAttentionLayer, LinearAttentionAndSlidingWindowAttentionLayer)


@dataclass(frozen=True, eq=False)
class Recipe:
    plan: Plan
    calibration: tuple[LayerCalibration, ...]
    #: `auto` chose no quantization, so the cache follows the model's dtype, even if that changes after planning.
    follows_model: bool = False
    #: The scales came with this very cache, so they win over those of an enabled model.
    own_scales: bool = False
    ruin_check: RuinCheck | None = None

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
            # A config is on no device. A named format runs on any, and `auto` asks those of this machine.
            devices = None if is_auto(kv_cache_dtype) else "cpu"
            plan = planning.plan(config, devices=devices, kv_cache_dtype=kv_cache_dtype, log=False)
        own_scales = quantization_param_path is not None or calibration is not None
        layers = load_calibration(
            plan, quantization_param_path=quantization_param_path, calibration=calibration, log=own_scales
        )
        return cls(plan, layers, follows_model(kv_cache_dtype, plan), own_scales)

    @property
    def packs(self) -> bool:
        return any(layer.format is not None for layer in self.plan.layers)

    def pack(self, stock_layers: Sequence[Any]) -> list[Any]:
        """The layers of a new `DynamicCache`, with packed ones wherever the plan names a format."""
        planned = self.plan.layers
        shared = any(layer.geometry.kind == "shared" for layer in planned)
        layers = list(stock_layers)
        for index, (stock, layer_plan) in enumerate(zip(stock_layers, planned, strict=False)):
            if layer_plan.format is None or type(stock) not in (*_PLAIN, *_HYBRID, IndexedLayer):
                continue
            layer_format = None if self.follows_model else layer_plan.format
            window = getattr(stock, "sliding_window", None)
            if type(stock) in _HYBRID:
                layer: PackedLayer = PackedHybridLayer(index, layer_format, window, shared, stock.number_of_states)
            else:
                kind = PackedLayer if type(stock) in _PLAIN else PackedIndexedLayer
                layer = kind(index, layer_format, window, shared)
            layer.calibration, layer.ruin_check = self.calibration[index], self.ruin_check
            layers[index] = layer
        return layers


def check_plan_fits(plan: Plan, config: PreTrainedConfig) -> None:
    own = planning.plan(config, devices="cpu", kv_cache_dtype="float32", dtype="float32", log=False)
    if plan.engine != own.engine:
        raise ValueError(f"This plan is for {plan.engine}. Make one with engine='{own.engine}'.")
    if [layer.geometry for layer in plan.layers] != [layer.geometry for layer in own.layers]:
        raise ValueError(f"This plan was made for another model, {quoted(plan.checkpoint.name)}, with other layers.")


def follows_model(kv_cache_dtype: object, plan: Plan) -> bool:
    return is_auto(kv_cache_dtype) and not plan.cache_dtype_from_checkpoint
