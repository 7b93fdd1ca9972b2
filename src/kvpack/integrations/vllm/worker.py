"""The platform's own worker, extended to place the layers and to follow requests. Only kvpack's formats use it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import torch
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.models.utils import extract_layer_index
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.attention import selector
from vllm.v1.core.single_type_kv_cache_manager import CircularBufferManager

from kvpack.backends.selection import BACKENDS
from kvpack.cache.config import LayerCalibration, LayerConfig
from kvpack.cache.shared_pages import heads_of_rank, shared_store
from kvpack.cache.store import LayerStore, backend_on
from kvpack.integrations.vllm import blocks, rehearsal, statistics
from kvpack.integrations.vllm.attention import DraftBackend, LatentBackend, PackBackend, PartBackend
from kvpack.integrations.vllm.config import AFTER_HIT_KEY, BLOCK_KEY, DTYPE_NAMES, ServedLayer, refusal, served_layers
from kvpack.integrations.vllm.pool import RING, SINKS, BlockIds, Pool, ring_bytes
from kvpack.methods import LayerFormat
from kvpack.methods.pages import PAGE_TOKENS, SINK_TOKENS
from kvpack.planning.engines.vllm_pack import SINKS_INSIDE_FROM

Base: Any = Any if TYPE_CHECKING else object


class PackWorker(Base):
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        with _our_backend():
            super().load_model(*args, **kwargs)
        # For a latent, vLLM's CPU platform puts its own size back whenever a config is derived from this one.
        self.cache_config.block_size = self.vllm_config.additional_config[BLOCK_KEY]
        context = self.vllm_config.compilation_config.static_forward_context
        self.attention_layers = _attention_layers(context)
        self.stores: dict[str, LayerStore] = {}
        for name, layer in self.attention_layers.items():
            # This also takes off the wrapper that would cut a chunked layer's requests into chunks.
            layer.attn_backend = DraftBackend if layer.is_draft_layer else PackBackend
            layer.impl.options = layer.impl.options._replace(chunk=getattr(layer, "attention_chunk_size", None))
            layer.impl.pool = partial(self._pool, layer.impl)
            if isinstance(layer, MLAAttention):
                layer.impl.take_over(layer)
            if not layer.kv_sharing_target_layer_name:
                self._add_store(name, layer, context)
        self._running: set[str] = set()
        self._unsaved: dict[str, BlockIds] = {}
        self._weights_changed = False

    def _add_store(self, name: str, layer: Any, context: dict[str, Any]) -> None:
        index, latent, dtype = extract_layer_index(name), isinstance(layer, MLAAttention), layer.act_dtype
        dims = (layer.kv_lora_rank, layer.qk_rope_head_dim) if latent else (layer.head_size, layer.head_size_v)
        if layer.is_draft_layer:
            served = ServedLayer(str(dtype).removeprefix("torch."), "auto", layer.num_kv_heads, dims[0], [1.0], [1.0])
            rank, ranks = 0, 1
        elif index in (planned := served_layers(self.vllm_config)):
            served = planned[index]
            rank, ranks = get_tensor_model_parallel_rank(), self.parallel_config.tensor_parallel_size
        else:
            raise refusal(f"this model's layer {name}, which stores nothing by its config")
        shares = [heads_of_rank(served.kv_heads, other, ranks) for other in range(ranks)]
        formats = [LayerFormat.parse(served.format).for_heads(heads) for heads in shares]
        scales = [
            torch.tensor(one).expand(served.kv_heads)[shares[rank]] for one in (served.key_scale, served.value_scale)
        ]
        known = LayerCalibration(scales[0], scales[1])
        config = LayerConfig(formats[rank], layer.num_kv_heads, *dims, dtype, index, None, known, latent)
        backend = backend_on(config, self.device) if layer.is_draft_layer else BACKENDS[served.backend]
        self.stores[name] = store = shared_store(config, backend, self.device)

        # Every rank must describe a layer alike.
        page = max(entry.block_bytes(layer.num_kv_heads, *dims) for entry in formats)
        options = layer.impl.options
        if options.chunk:
            manager = partial(blocks.ChunkedPages.layer_config, attention_chunk_size=options.chunk)
        elif options.window:
            manager = partial(blocks.SlidingPages.layer_config, sliding_window=options.window)
        else:
            manager = partial(blocks.FullPages.layer_config)
        manager = partial(manager, tokens_after_hit=self.vllm_config.additional_config[AFTER_HIT_KEY])
        layer.get_kv_cache_config = _describer(lambda tokens: (manager, page * (tokens // PAGE_TOKENS)))
        if ring := ring_bytes(store):
            context[name + RING] = Part(layer, lambda tokens: (CircularBufferManager.layer_config, ring))
        if (sinks := ring_bytes(store, SINK_TOKENS)) and (
            self.cache_config.enable_prefix_caching or self.vllm_config.kv_transfer_config
        ):
            context[name + SINKS] = Part(
                layer, lambda tokens: (manager if tokens >= SINKS_INSIDE_FROM else blocks.Sinks.layer_config, sinks)
            )

    def _pool(self, attention: Any) -> Pool:
        if attention._kv_view_cache is None:
            with torch.inference_mode(False):
                pool = Pool(self.model_runner, self.stores, shares=len(self.stores) < len(self.attention_layers))
            for layer in self.attention_layers.values():
                layer.impl._kv_view_cache = pool
        return attention._kv_view_cache

    @property
    def pool(self) -> Pool | None:
        """None on a pipeline stage that has no attention."""
        return next((layer.impl.pool() for layer in self.attention_layers.values()), None)

    def compile_or_warm_up_model(self) -> Any:
        statistics.fix(self, super().execute_model)
        rehearsal.warm_up(self, super().execute_model)
        return super().compile_or_warm_up_model()

    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        super().reload_weights(*args, **kwargs)
        self._weights_changed = True

    def finish_weight_update(self) -> None:
        super().finish_weight_update()
        self._weights_changed = True

    @torch.inference_mode()
    def execute_model(self, scheduler_output: Any) -> Any:
        step = scheduler_output
        for request in (*step.finished_req_ids, *(step.preempted_req_ids or ())):
            self._running.discard(request)
            self._unsaved.pop(request, None)
        # A request whose input goes on comes as a new one again, with the blocks that it has.
        admitted = [new for new in step.scheduled_new_reqs if new.req_id not in self._running]
        hits = any(new.num_computed_tokens for new in admitted)
        if self._weights_changed and admitted:  # not before: the cache may sleep until now
            self._weights_changed = False
            statistics.renew(self, super().execute_model, step, pages_in_use=hits or bool(self._running))
        self._running.update(new.req_id for new in admitted)
        if (pool := self.pool) is None:
            return super().execute_model(step)

        if hits and has_kv_transfer_group() and step.kv_connector_metadata is not None:
            # A new ring's block may still be on its way to the host. vLLM would wait for that only later.
            get_kv_transfer_group().handle_preemptions(step.kv_connector_metadata)
        pool.admit([(new.block_ids, new.num_computed_tokens) for new in admitted])
        self._unsaved |= {new.req_id: new.block_ids for new in admitted if not new.num_computed_tokens}
        output = super().execute_model(step)
        if self._unsaved:  # a prefix can be hit once its first page is full
            known = step.scheduled_cached_reqs
            lengths = dict(zip(known.req_ids, known.num_computed_tokens, strict=True))
            lengths |= {new.req_id: new.num_computed_tokens for new in step.scheduled_new_reqs}
            full = [key for key in self._unsaved if key in lengths]
            full = [key for key in full if lengths[key] + step.num_scheduled_tokens[key] >= PAGE_TOKENS]
            pool.save_sinks([self._unsaved.pop(key) for key in full])
        return output


Description = Callable[[int], tuple[Callable[[Any], Any], int]]  # a block's tokens -> a manager's config, and bytes


def _describer(describe: Description) -> Callable[[Any], Any]:
    """A `get_kv_cache_config`. vLLM settles the size of a hybrid's blocks only after the model is loaded."""

    def get_kv_cache_config(vllm_config: Any) -> Any:
        manager, size = describe(tokens := vllm_config.cache_config.block_size)
        return manager(blocks.byte_spec(size, tokens))

    return get_kv_cache_config


class Part(AttentionLayerBase):
    """Stands in vLLM's list of layers for a ring or for sinks, so that vLLM counts and allocates them."""

    def __init__(self, attention: Any, describe: Description) -> None:
        self.impl, self.kv_cache, self._describe = attention.impl, torch.tensor([]), _describer(describe)

    def get_attn_backend(self) -> type:
        return PartBackend

    def get_kv_cache_config(self, vllm_config: Any) -> Any:
        return self._describe(vllm_config)


def _attention_layers(context: dict[str, Any]) -> dict[str, Any]:
    """Recurrent layers keep their states as they do without kvpack."""
    layers = {
        name: layer
        for name, layer in context.items()
        if isinstance(layer, AttentionLayerBase) and not isinstance(layer, MambaBase)
    }
    for name, layer in layers.items():
        plain = getattr(type(layer), "forward", None) in (Attention.forward, MLAAttention.forward)
        if not (plain and issubclass(layer.attn_backend, PackBackend)):
            raise refusal(f"this model's layer {name}, a {type(layer).__name__}")
        if layer.is_draft_layer and layer.kv_sharing_target_layer_name:
            raise refusal("a draft model that reads the target's cache")
    return layers


@contextmanager
def _our_backend() -> Iterator[None]:
    """`--attention-backend CUSTOM` would not do: the CPU platform ignores it, and other plugins may hold that name."""
    select = selector._cached_get_attn_backend

    def choose(backend: Any, attn_selector_config: Any, *args: Any, **kwargs: Any) -> type:
        if attn_selector_config.kv_cache_dtype not in DTYPE_NAMES:
            return select(backend, attn_selector_config, *args, **kwargs)
        ours = LatentBackend if attn_selector_config.use_mla else PackBackend
        needs = attn_selector_config._replace(block_size=None)  # `load_model` settles that afterwards
        if reasons := ours.validate_configuration(device_capability=None, **needs._asdict()):
            raise refusal(f"this model's attention ({'; '.join(reasons)})")
        return ours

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
