"""The frozen outcome of planning. Everything downstream obeys it, and looks at neither checkpoint nor devices."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from kvpack.methods import CacheSpec, LayerFormat
from kvpack.methods.plan_file import CacheShape, plan_file_fields
from kvpack.planning.comparison import Comparison
from kvpack.planning.model.layers import LayerGeometry

#: Programs and plan files rely on these, so a new field of `Plan` is not one of them until it is named here.
_JSON_KEYS = (
    *("kv_cache_dtype", "checkpoint_directive", "cache_dtype_from_checkpoint", "backend"),
    *("bytes_per_token", "bytes_per_token_16bit", "reasons", "rejected", "engine_args", "warnings"),
    *("engine", "engine_version", "model_dtype", "devices"),
    *("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"),
)


@dataclass(frozen=True)
class LayerPlan:
    index: int
    geometry: LayerGeometry
    #: None if the layer stores no keys and values, or if it stays on the framework's own cache.
    format: LayerFormat | None
    #: The backend that attends: "torch" also where the model's own attention reads the layer dequantized.
    backend: str | None
    #: The backend that encodes and holds the layer's pages.
    storage_backend: str | None = None


@dataclass(frozen=True)
class CheckpointFacts:
    name: str
    #: The local folder of config.json. For a hub model, the weights need not have been downloaded into it.
    folder: str | None
    hub_name: str | None
    revision: str | None
    model_type: str
    #: "modelopt", "compressed-tensors", "quark" or "autofp8", whether or not it asks for a cache format.
    producer: str | None
    #: The checkpoint says that it was calibrated for static cache scales. It may still lack the tensors.
    declares_scales: bool
    #: The longest context that the model allows.
    max_context: int | None = None
    #: Of a GGUF or its first part: the absolute path, or with `hub_name` the path within that repository.
    gguf_file: str | None = None


@dataclass(frozen=True)
class Plan:
    """Which format and backend a model's cache uses on some devices, and why."""

    kv_cache_dtype: str
    checkpoint_directive: str | None
    cache_dtype_from_checkpoint: bool
    backend: str
    bytes_per_token: int | float
    bytes_per_token_16bit: int
    reasons: list[str]
    rejected: dict[str, str]
    engine_args: list[str]
    warnings: list[str]
    engine: str
    engine_version: str
    #: The dtype that the model runs in on these devices.
    model_dtype: str
    #: The devices that take part.
    devices: list[str]
    tensor_parallel_size: int
    pipeline_parallel_size: int
    data_parallel_size: int
    spec: CacheSpec = field(repr=False)
    layers: tuple[LayerPlan, ...] = field(repr=False)
    checkpoint: CheckpointFacts = field(repr=False)
    #: What a user would type to run this plan, and the variables to set for it. It may trust the checkpoint's own code.
    command: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)
    #: Why that command is known not to start.
    obstacle: str | None = None
    #: What of kvpack's that command needs, and how far it has been run.
    needs: str | None = None
    #: Whether the job fits, and in what. It begins with Yes, No or Unknown.
    verdict: str | None = None
    #: The tokens of a sequence and the sequences at a time, if they were asked for or `fit` made room for them.
    context: int | None = None
    batch: int | None = None
    comparison: Comparison | None = field(default=None, repr=False)
    #: The plan for the most faithful format that fits the context and the batch, if that is another format.
    recommended: Plan | None = field(default=None, repr=False)

    @property
    def cache_shapes(self) -> tuple[CacheShape, ...]:
        return tuple(layer.geometry.shape for layer in self.layers)

    def to_dict(self) -> dict[str, Any]:
        """What `kvpack plan --json` prints. Saved as JSON, it is a plan file."""
        report = {key: getattr(self, key) for key in _JSON_KEYS} | {"model": self.checkpoint.name}
        return report | plan_file_fields(self.kv_cache_dtype, self.cache_shapes)
