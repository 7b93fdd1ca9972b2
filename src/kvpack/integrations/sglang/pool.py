"""The served cache behind SGLang's page numbers and request rows. A request's row is also its slot."""

from collections import Counter
from dataclasses import replace
from fractions import Fraction
from typing import Any, NoReturn

import torch
from sglang.srt.mem_cache.allocation_sizing import get_req_to_token_row_width
from sglang.srt.mem_cache.device_pool_info import DevicePoolInfo
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.memory_pool import KVCache
from sglang.srt.model_executor.pool_configurator import MemoryPoolConfig, MemoryPoolConfigurator
from sglang.srt.runtime_context import get_exec, get_parallel, get_schedule

from kvpack.integrations.sglang.arguments import device_of, layers_of, plan_for, refusal
from kvpack.integrations.sglang.plugin import logger
from kvpack.integrations.sglang.policy import from_all_ranks
from kvpack.methods.pages import PAGE_TOKENS
from kvpack.planning.capacity import Share
from kvpack.planning.engines.sglang_pack import divide
from kvpack.served import ServedCache


def build(configurator: Any, budget: int) -> tuple[ServedCache, MemoryPoolConfig]:
    """`configurator` is SGLang's `KVCacheConfigurator`, and `budget` is what its recurrent state has left."""
    model, options, parallel = configurator.model_config, get_schedule(), get_parallel()
    device = device_of(configurator.device, configurator.gpu_id)
    decided = plan_for(configurator.server_args, model.dtype, device)
    shared = any(layer.geometry.kind == "shared" for layer in decided.layers)
    ranks = parallel.attn_tp_rank, parallel.attn_tp_size
    cache = ServedCache(layers_of(decided), device, configurator.model_dtype, *ranks, shared=shared)

    own = Counter(
        (replace(cache.layers[index].geometry, kv_heads=store.config.kv_heads), store.config.format)
        for index, store in cache.stores.items()
    )
    sliding = configurator.layer_info.swa_attention_layer_ids if configurator.is_hybrid_swa else []
    most = configurator.resolve_max_num_reqs(options.max_total_tokens or budget)
    limits = {"tokens": options.max_total_tokens, "requests": options.max_running_requests and most}
    limits |= {"most_requests": most, "window_share": Fraction(str(options.swa_full_tokens_ratio) if sliding else 0)}
    # Every rank runs a scheduler of its own, so all take the sizes of the one that has the widest heads.
    capacities = from_all_ranks(divide(Share(own), decided.model_dtype, budget, **limits))
    tokens, window_tokens, requests = map(min, zip(*capacities, strict=True))
    if sliding:
        MemoryPoolConfigurator.validate_swa_pool_size(window_tokens, configurator.sliding_window_size, PAGE_TOKENS)

    pages = [count // PAGE_TOKENS + 1 for count in (tokens, window_tokens) if count]
    longest, padded = get_req_to_token_row_width(model.context_len), get_exec().graph.cuda_graph_config.decode.max_bs
    cache.allocate(pages, requests + 1, longest, padded or 0, dict.fromkeys(sliding, 1))
    logger.info("kvpack: %s holds %d tokens, and exact rows for %d requests.", decided.kv_cache_dtype, tokens, requests)
    pools = (tokens, window_tokens) if sliding else ()
    return cache, MemoryPoolConfig(tokens, requests, *pools, mem_fraction_static=options.mem_fraction_static)


class PackPool(KVCache):
    """The pages of one block table. SGLang wraps it for a hybrid, and wraps two for a model with sliding layers."""

    post_capture_backed_bytes = 0

    def __init__(self, cache: ServedCache, size: int, *, layer_num: int, allocation_label: str = "", **_: Any) -> None:
        super().__init__(size, PAGE_TOKENS, torch.uint8, layer_num, cache.device.type, False)
        self.cache, self.pages = cache, cache.pages[allocation_label == "SWA"]
        self.allocation_label = allocation_label or None
        self._finalize_allocation_log(size)

    def get_kv_size_bytes(self) -> tuple[int, int]:
        """Keys and values share their pages, so each is given half."""
        return self.pages.nbytes // 2, self.pages.nbytes // 2

    def get_device_pool_infos(self) -> tuple[DevicePoolInfo]:
        """All that the hierarchical cache must know: nothing lies beside the pages."""
        return (DevicePoolInfo(pool_name=PoolName.KV, indices_from_pool=PoolName.KV, layer_ids=(), buffer_info=None),)

    def get_kv_buffer(self, *_: Any, **__: Any) -> NoReturn:
        raise refusal("a feature that reads or writes the cache outside attention")

    get_key_buffer = get_value_buffer = set_kv_buffer = get_kv_buffer
