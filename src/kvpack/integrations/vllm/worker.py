"""The platform's own worker, extended to place the layers and to follow requests. Only kvpack's formats use it."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import torch
from vllm.distributed import get_tensor_model_parallel_rank, get_world_group
from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.models.utils import extract_layer_index
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.attention import selector
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.core.single_type_kv_cache_manager import CircularBufferManager

from kvpack.integrations.vllm import blocks, rehearsal
from kvpack.integrations.vllm.attention import DraftBackend, LatentBackend, PackBackend, PackBuilder, PartBackend
from kvpack.integrations.vllm.config import AFTER_HIT_KEY, BLOCK_KEY, DTYPE_NAMES, layers_of, refusal
from kvpack.integrations.vllm.plugin import logger
from kvpack.integrations.vllm.pool import RING, SINKS, BlockIds, Pool
from kvpack.methods.pages import PAGE_TOKENS, SINK_TOKENS
from kvpack.planning.engines.vllm_pack import SINKS_INSIDE_FROM
from kvpack.planning.model.layers import LayerGeometry
from kvpack.plumbing import notices
from kvpack.served import ServedCache, ServedLayer

Base: Any = Any if TYPE_CHECKING else object


class PackWorker(Base):
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        notices.logger.parent = logger  # vLLM shows only what is logged under its own name
        with _our_backend():
            super().load_model(*args, **kwargs)
        # For a latent, vLLM's CPU platform puts its own size back whenever a config is derived from this one.
        self.cache_config.block_size = self.vllm_config.additional_config[BLOCK_KEY]
        layers = _attention_layers(self.vllm_config.compilation_config.static_forward_context)
        self.pool, self.draft_pool = (
            self._serve({name: layer for name, layer in layers.items() if layer.is_draft_layer == draft}, draft)
            for draft in (False, True)
        )
        # Before vLLM decides on graphs, which all ranks must capture alike.
        capturable = torch.tensor(int(self.pool.cache.warm_up() & self.draft_pool.cache.warm_up()))
        if (world := get_world_group()).world_size > 1:
            torch.distributed.all_reduce(capturable, torch.distributed.ReduceOp.MIN, world.cpu_group)
        PackBuilder._cudagraph_support = AttentionCGSupport.UNIFORM_BATCH if capturable else AttentionCGSupport.NEVER
        self._running: dict[str, BlockIds] = {}
        self._serving = self._weights_changed = False
        self._on_dummies = self.load_config.load_format == "dummy"

    def _serve(self, layers: dict[str, Any], draft: bool) -> Pool:
        """A draft's cache is unquantized, and its layers' numbers say nothing about the plan's."""
        config, planned = self.vllm_config, layers_of(self.vllm_config)
        owners = [name for name, layer in layers.items() if not layer.kv_sharing_target_layer_name]
        numbers = {name: place if draft else extract_layer_index(name) for place, name in enumerate(owners)}
        dtype = next((layer.act_dtype for layer in layers.values()), config.model_config.dtype)
        rank, ranks = (0, 1) if draft else (get_tensor_model_parallel_rank(), self.parallel_config.tensor_parallel_size)
        served = {} if draft else planned  # with the layers of a pipeline's other stages, since all measure together
        for name, index in numbers.items():
            shape = _geometry(layers[name])
            if draft:
                served[index] = ServedLayer(shape, str(dtype).removeprefix("torch."), planned[min(planned)].backend)
            elif index in planned:
                whole = replace(shape, query_heads=shape.query_heads * ranks, kv_heads=planned[index].geometry.kv_heads)
                served[index] = planned[index]._replace(geometry=whole)
            else:
                raise refusal(f"this model's layer {name}, which stores nothing by its config")
        drafts, shared = config.num_speculative_tokens, len(owners) < len(layers)
        cache = ServedCache(served, self.device, dtype, rank, ranks, drafts=drafts, shared=shared)
        pool = Pool(self.model_runner, cache, {index: name for name, index in numbers.items()})
        for name, layer in layers.items():
            # This also takes off the wrapper that would cut a chunked layer's requests into chunks.
            layer.attn_backend = DraftBackend if draft else PackBackend
            layer.impl.options = layer.impl.options._replace(chunk=getattr(layer, "attention_chunk_size", None))
            layer.impl.pool, layer.impl.index = pool, numbers[layer.kv_sharing_target_layer_name or name]
            if isinstance(layer, MLAAttention):
                layer.impl.take_over(layer)
            if name in owners:
                self._describe(name, layer, cache)
        return pool

    def _describe(self, name: str, layer: Any, cache: ServedCache) -> None:
        """Tells vLLM the sizes of a layer's parts, and who hands out their blocks."""
        config, options, own = self.vllm_config, layer.impl.options, [layer.impl.index]
        if options.chunk:
            manager = partial(blocks.ChunkedPages.layer_config, attention_chunk_size=options.chunk)
        elif options.window:
            manager = partial(blocks.SlidingPages.layer_config, sliding_window=options.window)
        else:
            manager = partial(blocks.FullPages.layer_config)
        manager = partial(manager, tokens_after_hit=config.additional_config[AFTER_HIT_KEY])
        page, ring, sinks = cache.page_bytes(own), cache.slot_bytes(own), cache.slot_bytes(own, SINK_TOKENS)
        layer.get_kv_cache_config = _describer(lambda tokens: (manager, page * (tokens // PAGE_TOKENS)))
        context = config.compilation_config.static_forward_context
        if ring:
            context[name + RING] = Part(layer, lambda tokens: (CircularBufferManager.layer_config, ring))
        if sinks and (self.cache_config.enable_prefix_caching or config.kv_transfer_config):
            context[name + SINKS] = Part(
                layer, lambda tokens: (manager if tokens >= SINKS_INSIDE_FROM else blocks.Sinks.layer_config, sinks)
            )

    def compile_or_warm_up_model(self) -> Any:
        if self.pool.cache.unmeasured:
            rehearsal.measure(self, super().execute_model)
        for pool in (self.pool, self.draft_pool):
            pool.warm_up()
        times = super().compile_or_warm_up_model()
        self._serving = True  # until now, vLLM's own requests named blocks that may have no memory
        return times

    def get_kv_connector_handshake_metadata(self) -> Any:
        """vLLM asks once the statistics are fixed. Both ends must agree on them, and on the parts of each block."""
        if has_kv_transfer_group():
            config, ranks = self.model_runner.kv_cache_config, self.parallel_config.tensor_parallel_size
            places = [(group.block_size, *group.kv_cache_specs) for group in config.kv_cache_groups]
            facts = self.pool.cache.digest(), self.draft_pool.cache.digest(), ranks, places
            get_kv_transfer_group().prove(hashlib.sha256(repr(facts).encode()).hexdigest())
        return super().get_kv_connector_handshake_metadata()

    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        super().reload_weights(*args, **kwargs)
        self._weights_changed = True

    def finish_weight_update(self) -> None:
        super().finish_weight_update()
        self._weights_changed = True

    def _measure_again(self, finished: set[str]) -> None:
        """Only if no page of the former statistics can be read again. A worker is not told of a reset of prefixes."""
        obstacles = {
            "requests are running": self._running,
            "cached prefixes were encoded with them": self.cache_config.enable_prefix_caching and not self._on_dummies,
            "a KV connector holds pages that were encoded with them": self.vllm_config.kv_transfer_config,
            "replicas may have to take their steps together": self.parallel_config.data_parallel_size > 1,
        }
        if why := next((why for why, holds in obstacles.items() if holds), None):
            logger.warning("kvpack keeps the head statistics of the former weights, because %s.", why)
        else:
            rehearsal.measure(self, super().execute_model, finished)
        self._weights_changed = self._on_dummies = False

    @torch.inference_mode()
    def execute_model(self, scheduler_output: Any) -> Any:
        step = scheduler_output
        if not self._serving:
            return super().execute_model(step)
        for request in (finished := {*step.finished_req_ids, *(step.preempted_req_ids or ())}):
            self._running.pop(request, None)
        # A request whose input goes on comes as a new one again, with the blocks that it has.
        admitted = [new for new in step.scheduled_new_reqs if new.req_id not in self._running]
        if self._weights_changed and admitted and self.pool.cache.unmeasured:  # the cache may sleep until now
            self._measure_again(finished)
        self._running |= {new.req_id: new.block_ids for new in admitted}

        if any(new.num_computed_tokens for new in admitted):
            # A new ring's block may still be on its way to the host. vLLM would wait for that only later.
            self.model_runner.kv_connector.handle_preemptions(step)
        self.pool.admit([(new.block_ids, self._first_exact(new)) for new in admitted])
        output, known = super().execute_model(step), step.scheduled_cached_reqs
        lengths = dict(zip(known.req_ids, known.num_computed_tokens, strict=True))
        lengths |= {new.req_id: new.num_computed_tokens for new in step.scheduled_new_reqs}
        # A prefix can be hit once its first page is full.
        full = [key for key, past in lengths.items() if past < PAGE_TOKENS <= past + step.num_scheduled_tokens[key]]
        self.pool.save_sinks([self._running[key] for key in full])
        return output

    def _first_exact(self, new: Any) -> int:
        """The length of a hit. A prompt that another engine has read brings a ring, from the longest hit there on."""
        longest_hit = len(new.prefill_token_ids) - self.vllm_config.additional_config[AFTER_HIT_KEY]
        return max(min(new.num_computed_tokens, longest_hit), 0) & -PAGE_TOKENS


def _geometry(layer: Any) -> LayerGeometry:
    """With this rank's heads."""
    latent = isinstance(layer, MLAAttention)
    widths = (layer.kv_lora_rank, layer.qk_rope_head_dim) if latent else (layer.head_size, layer.head_size_v)
    return LayerGeometry("full", layer.num_heads, layer.num_kv_heads, widths[0], widths[1], latent=latent)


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
