"""Packed pages in SGLang's hierarchical cache: in the host's memory, and in files that outlive the server."""

import time

import pytest
from support.sglang_server import prompt_of, serve
from support.sglang_twins import saved

PROMPT = prompt_of(520, seed=0)
HIT = 448
TIERS = {"enable_hierarchical_cache": True, "max_total_tokens": 1024, "hicache_ratio": 4, "chunked_prefill_size": 256}


def ask(server):
    answer = server.generate(PROMPT)
    return answer["cached_tokens_details"], [entry[:2] for entry in answer["output_token_logprobs"]]


@pytest.mark.parametrize("family", ["llama", pytest.param("gpt_oss", marks=pytest.mark.slow)])
def test_a_prefix_from_the_host_or_a_file_is_a_hit_in_memory(family, tmp_path):
    folder, files = saved(family, tmp_path / "model"), tmp_path / "pages"
    environment = {"SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": str(files)}
    options = TIERS | {"hicache_storage_backend": "file", "hicache_storage_prefetch_policy": "wait_complete"}
    with serve(folder, "pack4", environment, **options) as server:
        ask(server)
        source, in_memory = ask(server)
        assert source["device"] == HIT
        for seed in (1, 2):
            server.generate(prompt_of(700, seed), 1)
        source, answer = ask(server)
        assert (source["device"], source["host"], answer) == (0, HIT, in_memory)
        while not server.call("/flush_cache", {}).ok:  # it refuses until the files are written
            time.sleep(0.2)
    with serve(folder, "pack4", environment, **options) as server:
        source, answer = ask(server)
        assert (source["storage"], answer) == (HIT, in_memory)

        assert server.call("/flush_cache?timeout=60", {}).ok
        for path in files.glob("*.bin"):
            path.write_bytes(bytes([(whole := path.read_bytes())[0] ^ 1]) + whole[1:])
        assert server.generate(PROMPT)["cached_tokens"] == 0
        assert "Traceback" not in server.log


@pytest.mark.slow
def test_pages_with_other_statistics_are_a_miss(tmp_path):
    """Without a tokenizer, the heads are measured on other tokens. The pages have the same size."""
    folder, environment = saved("llama", tmp_path / "model"), {"SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": str(tmp_path)}
    options = TIERS | {"hicache_storage_backend": "file", "hicache_storage_prefetch_policy": "wait_complete"}
    for without, hit in ((None, 0), (True, 0), (None, HIT)):
        with serve(folder, "pack4", environment, skip_tokenizer_init=without, **options) as server:
            assert server.generate(PROMPT)["cached_tokens"] == hit
            assert server.call("/flush_cache?timeout=60", {}).ok
