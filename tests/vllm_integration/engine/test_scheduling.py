"""vLLM's scheduler and block pool on one tiny model, against transformers."""

import pytest
import torch
from engines import block_pool, engine, hits_of_right_answers, stores_of, worker_of
from twins import random_tokens, twin
from vllm.v1.worker.utils import clear_layer_kv_caches

BLOCKS = 40


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    model = twin(folder)
    with engine(folder, "pack8", block_size=64, max_num_batched_tokens=700, num_gpu_blocks_override=BLOCKS) as llm:
        yield llm, model


@pytest.fixture
def served(running):
    assert running[0].reset_prefix_cache()
    yield running
    assert block_pool(running[0]).get_num_free_blocks() == BLOCKS - 1


def test_a_ragged_batch_with_long_and_chunked_prompts(served):
    cases = [(random_tokens(length), random_tokens(3)) for length in (1, 63, 600, 700)]
    assert hits_of_right_answers(*served, cases) == [0] * 4


def test_a_prefix_hit_finds_its_first_rows_and_its_last_page(served):
    text = random_tokens(260)
    hits_of_right_answers(*served, [(text[:256], text[256:257])])
    cases = [
        (text[:length] + random_tokens(more), random_tokens(2)) for length, more in ((65, 63), (200, 520), (257, 63))
    ]
    assert hits_of_right_answers(*served, cases) == [64, 192, 256]


def test_a_hit_leaves_a_page_of_its_prompt_for_the_exact_rows(served):
    text = random_tokens(257)
    hits_of_right_answers(*served, [(text, random_tokens(1))])
    cases = [(text[:length], random_tokens(2)) for length in (65, 255, 256, 257)]
    assert hits_of_right_answers(*served, cases) == [0, 128, 192, 192]


def test_pages_that_were_generated_can_be_hit(served):
    text = random_tokens(130)
    hits_of_right_answers(*served, [(text[:62], text[62:66])])
    assert hits_of_right_answers(*served, [(text[:128], text[128:])]) == [64]


def test_a_hit_ends_before_the_pages_of_the_same_step(served):
    text = random_tokens(260)
    assert hits_of_right_answers(*served, [(text[:70], text[70:71])] * 2) == [0, 0]
    assert hits_of_right_answers(*served, [(text[:259], text[259:])] * 2) == [64, 64]
    assert hits_of_right_answers(*served, [(text[:259], text[259:])]) == [192]


def test_a_prefix_whose_sinks_were_evicted_is_a_miss(served):
    llm, case = served[0], (random_tokens(200), random_tokens(1))
    hits_of_right_answers(*served, [case])
    pool = block_pool(llm)
    sink_block = max((block for block in pool.blocks if block.block_hash), key=lambda block: block.block_hash[-4:])
    pool.evict_blocks({sink_block.block_id})
    assert hits_of_right_answers(*served, [case]) == [0]
    assert hits_of_right_answers(*served, [case]) == [128]


def test_a_shared_page_keeps_its_bytes(served):
    llm, text = served[0], random_tokens(128)
    hits_of_right_answers(*served, [(text, random_tokens(1))])
    memory = worker_of(llm).pool.blocks
    cached = [block.block_id for block in block_pool(llm).blocks if block.block_hash]
    before = memory[cached]
    assert (
        hits_of_right_answers(*served, [(text + random_tokens(n), random_tokens(3)) for n in (126, 130)]) == [128] * 2
    )
    assert len(cached) == 3 and torch.equal(memory[cached], before)


def test_when_vllm_drops_its_cache_no_view_keeps_it_alive(served):
    """As it does after profiling its graphs. Only the layers' own references may remain, which vLLM clears too."""
    worker = worker_of(served[0])
    hits_of_right_answers(*served, [(random_tokens(5), random_tokens(1))])
    layers = [
        layer for layer in worker.compilation_config.static_forward_context.values() if hasattr(layer, "num_heads")
    ]
    views, address = [layer.kv_cache for layer in layers], worker.pool.blocks.untyped_storage().data_ptr()
    clear_layer_kv_caches(layers)
    assert worker.pool.blocks is None
    for store in stores_of(served[0]):
        assert all(x.untyped_storage().data_ptr() != address for x in (*store.pages, *store.slots.values()))
    for layer, view in zip(layers, views, strict=True):
        layer.bind_kv_cache(view)
    hits_of_right_answers(*served, [(random_tokens(200), random_tokens(2))])
