"""What the pools hold under default flags. `make test-sglang` prints the figures."""

import re

import pytest
from support.sglang_server import serve
from support.sglang_twins import saved

from kvpack.methods import LayerFormat
from kvpack.planning.capacity import Share
from kvpack.planning.engines.sglang_pack import divide
from kvpack.planning.model.layers import LayerGeometry

#: One layer with Qwen3-8B's heads gets its share of the budget, which keeps the test small.
LAYERS, HEADS = 36, {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
DEFAULTS = dict.fromkeys(("max_total_tokens", "context_length", "max_running_requests")) | {"dtype": "bfloat16"}


def sizes(folder, name, budget, **options):
    def with_that_budget():
        from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator

        KVCacheConfigurator._profile_available_bytes = lambda *_: budget

    with serve(folder, name, prepare=with_that_budget, **DEFAULTS, **options) as server:
        return tuple(
            map(int, re.search(r"max_total_num_tokens=(\d+).*max_running_requests=(\d+)", server.log).groups())
        )


@pytest.mark.parametrize("gibibytes", [4, pytest.param(57, marks=pytest.mark.slow)], ids=["24GB", "80GB"])
def test_pack4_runs_no_fewer_requests_than_bfloat16_in_the_pool_that_the_plan_counts(gibibytes, tmp_path):
    folder = saved("llama", tmp_path, num_hidden_layers=1, **HEADS)
    budget = gibibytes * 2**30 // LAYERS
    plain, _ = sizes(folder, "auto", budget, attention_backend="torch_native")
    tokens, requests = sizes(folder, "pack4", budget)
    print(f"\n{gibibytes} GiB: {tokens:,} tokens against {plain:,}, {tokens / plain:.3f}x;", end=" ")
    print(f"{requests} requests of 1,024 tokens against {plain // 1024}")
    assert requests >= plain // 1024 and tokens > 3.25 * plain
    share = Share({(LayerGeometry("full", *HEADS.values(), 128), LayerFormat.parse("pack4")): 1})
    assert divide(share, "bfloat16", budget) == (tokens, 0, requests)
