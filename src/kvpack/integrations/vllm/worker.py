"""The platform's own worker, extended with the side pool. Only an engine that stores a pack format uses it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.models.utils import extract_layer_index
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.attention import selector

from kvpack import notices
from kvpack.cache.config import LayerCalibration, LayerConfig
from kvpack.integrations.vllm import startup
from kvpack.integrations.vllm.attention import PackAttention, backend_of
from kvpack.integrations.vllm.layer import ServedLayer
from kvpack.integrations.vllm.limits import backend_for, calibration_file, refusal
from kvpack.integrations.vllm.plugin import logger
from kvpack.integrations.vllm.requests import Requests, SinkHome
from kvpack.integrations.vllm.sinks import SinkLayer

SINK_SUFFIX = ".kvpack_sinks"
MIB = 2**20

Base: Any = Any if TYPE_CHECKING else object


class PackWorker(Base):
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        name, slots = self.cache_config.cache_dtype, self.scheduler_config.max_num_seqs
        with _our_backend(name):
            super().load_model(*args, **kwargs)
        context = self.vllm_config.compilation_config.static_forward_context
        layers = {key: layer for key, layer in context.items() if isinstance(layer, AttentionLayerBase)}
        for key, layer in layers.items():
            if getattr(type(layer), "forward", None) is not Attention.forward or layer.attn_backend is not backend_of(
                name
            ):
                raise refusal(name, f"this model's layer {key}, a {type(layer).__name__}")

        self._packed: dict[str, PackAttention] = {key: layer.impl for key, layer in layers.items()}
        for key, layer in layers.items():
            sizes = (layer.num_kv_heads, layer.head_size, layer.head_size_v)
            config = LayerConfig(
                layer.attn_backend.format, *sizes, layer.dtype, extract_layer_index(key), None, LayerCalibration()
            )
            layer.impl.served = ServedLayer(config, backend_for(self.device.type), slots, self.device)
            if self.cache_config.enable_prefix_caching:
                context[key + SINK_SUFFIX] = SinkLayer(layer)
        self._requests = Requests([layer.served for layer in self._packed.values()], slots, self.device)
        for attention in self._packed.values():
            attention.requests = self._requests
        self._follow_admissions()

    def determine_available_memory(self) -> int:
        side_pool = sum(layer.slots.nbytes for layer in self._requests.layers)
        blocks = super().determine_available_memory()
        if self.cache_config.kv_cache_memory_bytes:  # a measured budget has already lost what is allocated
            blocks -= side_pool
        size = f"{side_pool / MIB:,.1f} MiB at --max-num-seqs {self.scheduler_config.max_num_seqs}"
        if blocks <= 0:
            raise ValueError(f"kvpack's side pool takes {size}, and leaves no memory for blocks. Lower --max-num-seqs.")
        level, advice = (logging.WARNING, " Lower --max-num-seqs.") if 3 * side_pool > blocks else (logging.INFO, "")
        logger.log(
            level, "kvpack's side pool takes %s, and leaves %s MiB for blocks.%s", size, f"{blocks / MIB:,.1f}", advice
        )
        return blocks

    def compile_or_warm_up_model(self) -> Any:
        context = self.vllm_config.compilation_config.static_forward_context
        self._requests.homes = [
            SinkHome(context[key].impl.served, context[key].kv_cache, index)
            for index, group in enumerate(self.model_runner.kv_cache_config.kv_cache_groups)
            for key in group.layer_names
            if key.endswith(SINK_SUFFIX)
        ]
        with torch.inference_mode():
            if path := calibration_file(self.vllm_config):
                notices.logger.parent = logger  # vLLM shows only what is logged under its own name
                startup.read_statistics(self.vllm_config, self._packed, path)
            else:
                startup.measure_statistics(self, self._packed)
        return super().compile_or_warm_up_model()

    @torch.inference_mode()
    def execute_model(self, scheduler_output: Any) -> Any:
        step, requests = scheduler_output, self._requests
        requests.release([*step.finished_req_ids, *(step.preempted_req_ids or ())])
        requests.live = True
        try:
            output = super().execute_model(step)
        finally:
            requests.live = False
        known = step.scheduled_cached_reqs
        computed = dict(zip(known.req_ids, known.num_computed_tokens, strict=True))
        computed |= {new.req_id: new.num_computed_tokens for new in step.scheduled_new_reqs}
        requests.advance({key: computed[key] + tokens for key, tokens in step.num_scheduled_tokens.items()})
        return output

    def _follow_admissions(self) -> None:
        """A request's slot is known only after the runner has added it, and is needed before the forward pass."""
        runner, add_to_runner = self.model_runner, self.model_runner.add_requests

        def add_requests(step: Any) -> None:
            add_to_runner(step)
            for new in step.scheduled_new_reqs:
                slot = runner.req_states.req_id_to_index[new.req_id]
                self._requests.admit(new.req_id, slot, new.num_computed_tokens, new.block_ids)

        runner.add_requests = add_requests


@contextmanager
def _our_backend(name: str) -> Iterator[None]:
    """`--attention-backend CUSTOM` would not do: the CPU platform ignores it, and other plugins may hold that name."""
    select = selector._cached_get_attn_backend

    def choose(backend: Any, attn_selector_config: Any, *args: Any, **kwargs: Any) -> type:
        if attn_selector_config.kv_cache_dtype != name:
            return select(backend, attn_selector_config, *args, **kwargs)
        if reasons := backend_of(name).validate_configuration(device_capability=None, **attn_selector_config._asdict()):
            raise refusal(name, f"this model's attention ({'; '.join(reasons)})")
        return backend_of(name)

    selector._cached_get_attn_backend = choose
    try:
        yield
    finally:
        selector._cached_get_attn_backend = select


@cache
def __getattr__(name: str) -> type:
    """vLLM takes a worker as a dotted name. Ours ends in the name of the one that it extends, with slashes for dots."""
    if "/" not in name:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return type(PackWorker.__name__, (PackWorker, resolve_obj_by_qualname(name.replace("/", "."))), {})
