"""The tokens that a plan promises, beside SGLang's own count for the same budget. Run with -s to see both."""

import re
from functools import partial

import pytest
from support.sglang_server import serve
from support.sglang_twins import saved

import kvpack


def with_budget(size):
    from sglang.srt.mem_cache import kv_cache_configurator

    kv_cache_configurator.get_available_gpu_memory = lambda *_, **__: size / 2**30


@pytest.mark.slow
@pytest.mark.parametrize("name", ["float32", "pack4"])
@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_5_text", "deepseek_v3"])
def test_the_plan_is_within_a_twentieth_and_never_above(tmp_path, family, name):
    folder = saved(family, tmp_path)
    planned = kvpack.plan(folder, "cpu", name, "sglang", dtype="float32", memory=2**28, weights=1, log=False).comparison
    flags = {"max_total_tokens": None, "max_running_requests": None, "mem_fraction_static": 1}
    own = {"kv_cache_dtype": "auto", "attention_backend": "torch_native"} if name == "float32" else {}
    with serve(folder, name, prepare=partial(with_budget, planned.free_bytes), **flags | own) as server:
        promised, counted = (
            planned.row(name).tokens_that_fit,
            int(re.search(r"max_total_num_tokens=(\d+)", server.log)[1]),
        )
    print(f"\n{family} in {name}: the plan has {promised:,} tokens, and SGLang {counted:,}")
    assert 0.95 * counted <= promised <= counted
