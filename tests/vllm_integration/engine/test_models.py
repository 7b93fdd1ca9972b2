"""A tiny twin of each family, against transformers. pack8 is so close that any wrong row shows."""

import pytest
import torch
from engines import (
    CLOSE,
    block_pool,
    distributions,
    divergences,
    engine,
    exact_distributions,
    hits_of_right_answers,
    metric,
    spoil_unused_blocks,
    worker_of,
)
from twins import random_tokens, twin

#: With the size of their blocks, where it is not the default.
TWINS = {"qwen3.5": None, "gemma4-shared": 64, "qwen3": None, "qwen3-next": 64, "nemotron-h": None, "gemma4": None}
TWINS |= {"deepseek": None, "llama4": 64, "gemma2": 128, "granite": 64, "mistral": 64}
QUICK = ("qwen3.5", "gemma4-shared")


@pytest.fixture(autouse=True)
def idle_experts(monkeypatch):
    """vLLM's Qwen3-Next must have a layer of experts. The twin's add nothing."""
    layers = "vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method.UnquantizedFusedMoEMethod"
    monkeypatch.setattr(f"{layers}.process_weights_after_loading", lambda *_: None)
    block = "vllm.model_executor.models.qwen3_next.Qwen3NextSparseMoeBlock"
    monkeypatch.setattr(f"{block}.forward", lambda self, hidden_states, **_: torch.zeros_like(hidden_states))


def hard_run(folder, model, name, **options):
    """The KL at each token of a run with chunked prompts, prefix hits and preemption, under the async scheduler."""
    text, errors = random_tokens(560), []
    with engine(folder, name, max_num_batched_tokens=300, **options) as llm:
        block, pool = llm.llm_engine.vllm_config.cache_config.block_size, block_pool(llm)

        def hits_of(cases):
            spoil_unused_blocks(llm)
            rows, hits = distributions(llm, cases)
            errors.extend(divergences(exact_distributions(model, cases), rows).tolist())
            return hits

        assert hits_of([(text, random_tokens(2)), (random_tokens(3), random_tokens(3))]) == [0, 0]
        assert hits_of([(text[:550] + random_tokens(87), random_tokens(5))]) == [550 // block * block]

        # Two requests each fill a block and need another, but once they run, no block is left.
        core = llm.llm_engine.engine_core.engine_core
        schedule, taken = core.scheduler.schedule, []

        def starve(*args, **kwargs):
            step = schedule(*args, **kwargs)
            if not taken and sum(request.num_output_tokens > 0 for request in core.scheduler.running) == 2:
                taken.extend(pool.get_new_blocks(pool.get_num_free_blocks()))
            elif step.preempted_req_ids and taken[0].ref_cnt:
                pool.free_blocks(taken)
            return step

        core.scheduler.schedule = starve
        hits_of([(random_tokens(block - 4), random_tokens(8)) for _ in range(2)])
        assert metric(llm, "num_preemptions") > 0
        assert pool.get_num_free_blocks() == pool.num_gpu_blocks - 1
        assert "GPUModelRunner" in [base.__name__ for base in type(worker_of(llm).model_runner).__mro__]
    return errors


@pytest.mark.parametrize(
    "family", [one if one in QUICK else pytest.param(one, marks=pytest.mark.slow) for one in TWINS]
)
def test_pack8_tracks_transformers(tmp_path, family):
    errors = hard_run(tmp_path, twin(tmp_path, family), "pack8", block_size=TWINS[family])
    print(f"{family}: pack8 has a KL of at most {max(errors):.1e}")
    assert max(errors) < CLOSE


@pytest.mark.parametrize(("family", "hit"), [("gemma2", 448), pytest.param("qwen3-next", 512, marks=pytest.mark.slow)])
def test_a_prompt_that_ends_just_after_a_block_is_hit_the_second_time(tmp_path, family, hit):
    """A window is kept for the shorter hit too. A recurrent state is not, so that hit keeps its length."""
    model, case = twin(tmp_path, family), (random_tokens(515), random_tokens(2))
    with engine(tmp_path, "pack8", block_size=64) as llm:
        assert [hits_of_right_answers(llm, model, [case])[0] for _ in range(2)] == [0, hit]


@pytest.mark.slow
@pytest.mark.parametrize("family", TWINS)
def test_pack2_does_not(tmp_path, family):
    """So the pages are what attention reads, and the bound above could not be met with wrong ones."""
    model, cases = twin(tmp_path, family), [(random_tokens(length), random_tokens(2)) for length in (500, 570)]
    with engine(tmp_path, "pack2", max_num_batched_tokens=300, block_size=TWINS[family]) as llm:
        worst = divergences(exact_distributions(model, cases), distributions(llm, cases)[0]).max()
    print(f"{family}: pack2 has a KL of up to {worst:.1e}")
    assert worst > 5 * CLOSE
