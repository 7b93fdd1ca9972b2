"""Capacity with a real model. `make test-sglang` prints the figures."""

import re

import pytest
from support.measuring import SMOL
from support.sglang_server import serve

pytestmark = [pytest.mark.real_model, pytest.mark.slow]

BUDGET = 2**30


def with_a_fixed_budget():
    from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator

    KVCacheConfigurator._profile_available_bytes = lambda *_: BUDGET


def test_pack4_holds_more_than_3_2_times_the_tokens_under_default_flags():
    defaults = dict.fromkeys(("dtype", "max_total_tokens", "context_length", "max_running_requests"))
    tokens = {}
    for name, backend in (("auto", "torch_native"), ("pack4", None)):
        with serve(SMOL, name, prepare=with_a_fixed_budget, attention_backend=backend, **defaults) as server:
            tokens[name] = int(re.search(r"max_total_num_tokens=(\d+)", server.log)[1])
            if name == "pack4":
                assert float(re.search(r"KV size: ([\d.]+) GB", server.log)[1]) == BUDGET / 2**30
                question = {"role": "user", "content": "What is the capital of France?"}
                body = {"model": SMOL, "messages": [question], "max_tokens": 10, "temperature": 0}
                assert "Paris" in server.call("/v1/chat/completions", body).text
                print(re.search(r"kvpack: pack4 holds.*", server.log)[0])
    print(f"\nTokens in 1 GiB: {tokens}, {tokens['pack4'] / tokens['auto']:.2f}x")
    assert tokens["pack4"] > 3.2 * tokens["auto"]
