"""vLLM's scheduler and block pool on a tiny model, against transformers. pack8 is so close that any wrong row shows."""

import pytest
import torch
from engines import (
    CLOSE,
    distributions,
    divergences,
    engine,
    exact_distributions,
    metric,
    random_tokens,
    tiny_model,
    worker_of,
)

BLOCKS = 24


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    model = tiny_model(folder)
    with engine(folder, "pack8", max_num_batched_tokens=400, num_gpu_blocks_override=BLOCKS) as llm:
        yield llm, model


@pytest.fixture
def served(running):
    """Whatever a former request left in a block or a slot is NaN."""
    llm, model = running
    assert llm.reset_prefix_cache()
    for cache in worker_of(llm).model_runner.kv_caches:
        cache.fill_(0xFF)
    spoil_exact_rows(llm)
    yield llm, model
    assert block_pool(llm).get_num_free_blocks() == BLOCKS - 1


def block_pool(llm):
    return llm.llm_engine.engine_core.engine_core.scheduler.kv_cache_manager.block_pool


def spoil_exact_rows(llm):
    for layer in worker_of(llm)._requests.layers:
        for side in ("keys", "values"):
            layer.slots.tensors[side].fill_(torch.nan)


def hits_of_right_answers(llm, model, cases):
    rows, hits = distributions(llm, cases)
    assert divergences(exact_distributions(model, cases), rows).max() < CLOSE
    return hits


def test_a_ragged_batch_with_chunked_prompts(served):
    cases = [(random_tokens(length), random_tokens(70)) for length in (1, 3, 63, 64, 500)]
    assert hits_of_right_answers(*served, cases) == [0] * 5


def test_a_prefix_hit_finds_its_first_rows_and_its_last_page(served):
    text = random_tokens(260)
    hits_of_right_answers(*served, [(text[:256], text[256:257])])
    spoil_exact_rows(served[0])
    cases = [(text[:length], random_tokens(70)) for length in (65, 200, 257)]
    assert hits_of_right_answers(*served, cases) == [64, 192, 256]


def test_pages_that_were_generated_can_be_hit(served):
    text = random_tokens(140)
    hits_of_right_answers(*served, [(text[:2], text[2:130])])
    spoil_exact_rows(served[0])
    assert hits_of_right_answers(*served, [(text[:135], text[135:])]) == [128]


def test_a_hit_ends_before_the_pages_of_the_same_step(served):
    text = random_tokens(200)
    assert hits_of_right_answers(*served, [(text[:70], text[70:75])] * 2) == [0, 0]
    assert hits_of_right_answers(*served, [(text[:195], text[195:])] * 2) == [64, 64]
    assert hits_of_right_answers(*served, [(text[:195], text[195:])]) == [192]


def test_a_prefix_whose_sinks_were_evicted_is_a_miss(served):
    llm, case = served[0], (random_tokens(150), random_tokens(3))
    hits_of_right_answers(*served, [case])
    pool = block_pool(llm)
    sink_block = max((block for block in pool.blocks if block.block_hash), key=lambda block: block.block_hash[-4:])
    pool.evict_blocks({sink_block.block_id})
    assert hits_of_right_answers(*served, [case]) == [0]
    assert hits_of_right_answers(*served, [case]) == [128]


def test_preempted_requests_resume(served):
    llm, prefix = served[0], random_tokens(70)
    before = metric(llm, "num_preemptions")
    hits_of_right_answers(*served, [(prefix + random_tokens(7 * n), random_tokens(200)) for n in range(8)])
    assert metric(llm, "num_preemptions") > before


def test_a_shared_page_keeps_its_bytes(served):
    llm, text = served[0], random_tokens(128)
    hits_of_right_answers(*served, [(text, random_tokens(1))])
    caches = worker_of(llm).model_runner.kv_caches
    cached = [block.block_id for block in block_pool(llm).blocks if block.block_hash]
    before = [cache[cached] for cache in caches]
    assert hits_of_right_answers(*served, [(text + random_tokens(n), random_tokens(130)) for n in (1, 9)]) == [128] * 2
    assert all(torch.equal(cache[cached], old) for cache, old in zip(caches, before, strict=True))
