"""How much a cache of Qwen3-8B's shape holds under default flags, by vLLM's own accounting. Run with -s to see."""

import pytest
from engines import engine, worker_of
from twins import text_config
from vllm import SamplingParams
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups, plan_kv_cache
from vllm.v1.core.kv_cache_utils import get_kv_cache_capacity
from vllm.v1.request import Request

#: What vLLM leaves for the cache beside 15.3 GiB of weights, on cards of 24 and 80 GB.
BUDGETS = [int(gibibytes * 2**30) for gibibytes in (6.5, 57)]
CONTEXT = 40960


def short_requests(cache):
    """How many requests of 512 tokens vLLM's block manager admits at once."""
    block = cache.kv_cache_groups[0].block_size
    manager, count = KVCacheManager(cache, CONTEXT, block, block, enable_caching=False), 0
    while manager.allocate_slots(Request(str(count), [1] * 512, SamplingParams(), None), 512) is not None:
        count += 1
    return count


def capacities(folder, name):
    """A small engine describes the layers, and vLLM then plans them for budgets that this machine may lack."""
    with engine(folder, name, dtype="bfloat16", load_format="dummy", max_model_len=128) as llm:
        config, layers = llm.llm_engine.vllm_config, [worker_of(llm).get_kv_cache_layer_configs()]
    config.model_config.max_model_len = CONTEXT
    groups = get_global_kv_cache_groups(config, layers)
    caches = [plan_kv_cache(config, layers, [budget], groups)[1][0] for budget in BUDGETS]
    assert all(cache.kv_cache_tensors[0].size <= budget for cache, budget in zip(caches, BUDGETS, strict=True))
    return [(get_kv_cache_capacity(config, cache)[0], short_requests(cache)) for cache in caches]


@pytest.mark.slow
def test_pack4_holds_over_three_times_the_tokens_and_more_short_requests(tmp_path):
    shape = {"num_hidden_layers": 36, "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}
    text_config("qwen3", **shape, hidden_size=16, architectures=["Qwen3ForCausalLM"]).save_pretrained(tmp_path)
    for plain, packed in zip(capacities(tmp_path, "bfloat16"), capacities(tmp_path, "pack4"), strict=True):
        print(f"tokens and 512-token requests: {plain} in bfloat16, {packed} in pack4")
        assert packed[0] >= 3.6 * plain[0] and packed[1] >= 1.6 * plain[1]
