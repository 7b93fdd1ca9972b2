"""vLLM's connector for host memory. The stand-in does only the copies, at the addresses that vLLM gives."""

import random

import pytest
from engines import (
    CLOSE,
    block_pool,
    divergences,
    engine,
    exact_distributions,
    hits_of_right_answers,
    metric,
    reported,
)
from twins import random_tokens, twin
from vllm import SamplingParams


@pytest.mark.parametrize(
    "family", ["qwen3.5", *(pytest.param(one, marks=pytest.mark.slow) for one in ("qwen3", "gemma2"))]
)
def test_a_prefix_comes_back_from_the_host(tmp_path, family):
    model, text = twin(tmp_path, family), random_tokens(530)
    with engine(tmp_path, "pack8", kv_offloading_size=0.1, max_num_batched_tokens=256) as llm:
        hits_of_right_answers(llm, model, [(text[:512], text[512:515])])
        for length in (530, 512):  # the second is on the host in full
            assert llm.reset_prefix_cache()
            [hit] = hits_of_right_answers(llm, model, [(text[:length], random_tokens(2))])
            assert hit >= (length - (64 if family == "qwen3" else 1)) // 256 * 256


@pytest.mark.slow
def test_two_hundred_requests_on_a_hybrid_keep_to_their_own_context(tmp_path):
    """Eight teams each share a prefix, and the pool has room for few of them. Every seventh request is cancelled."""
    model, choose = twin(tmp_path, "qwen3.5"), random.Random(0)
    teams = [random_tokens(256) for _ in range(8)]
    prompts = [choose.choice(teams) + random_tokens(choose.choice((3, 9, 255))) for _ in range(200)]
    settings = SamplingParams(max_tokens=3, temperature=0, ignore_eos=True, detokenize=False, logprobs=-1)
    with engine(tmp_path, "pack8", kv_offloading_size=0.1, num_gpu_blocks_override=16, max_num_seqs=8) as llm:
        core, finished, cancelled = llm.llm_engine, {}, set()
        for index, prompt in enumerate(prompts):
            core.add_request(str(index), {"prompt_token_ids": prompt}, settings)
        while core.has_unfinished_requests():
            for output in core.step():
                if output.finished:
                    finished[int(output.request_id)] = output
                elif int(output.request_id) % 7 == 3:
                    core.abort_request([output.request_id])
                    cancelled.add(output.request_id)
        for _ in range(3):  # the last copies to the host end
            core.step()
        preemptions, loaded = metric(llm, "num_preemptions"), metric(llm, "external_prefix_cache_hits")
        assert block_pool(llm).get_num_free_blocks() == 15
    cases = [(prompts[index], list(output.outputs[0].token_ids)) for index, output in finished.items()]
    worst = divergences(exact_distributions(model, cases), reported(finished.values())).max()
    print(f"{len(finished)} finished, {len(cancelled)} cancelled, {preemptions} preemptions, {loaded} tokens loaded")
    print(f"The largest KL from each request's own context is {worst:.1e}")
    assert len(finished) + len(cancelled) == 200 and cancelled and preemptions and loaded and worst < CLOSE
