"""Continuous batching on packed pages, against each request generated alone."""

import random

import pytest
import torch
from support.generation import generate
from support.tiny_models import tiny_model, token_ids
from transformers import ContinuousBatchingConfig, GenerationConfig

import kvpack
from kvpack.integrations.transformers.batching.paged import BatchedModel

NEW = 6


def greedy(new=NEW, **options):
    return GenerationConfig(do_sample=False, max_new_tokens=new, eos_token_id=-1, pad_token_id=0, **options)


def settings(**options):
    return ContinuousBatchingConfig(**{"page_size": 64, "num_blocks": 64, "return_logprobs": True} | options)


def prompt(tokens, seed):
    return token_ids(1, tokens, seed)[0].tolist()


@torch.no_grad()
def largest_error(stock, result):
    """Of the log-probabilities of a result's own tokens, under the stock model."""
    ids, new = torch.tensor([result.prompt_ids + result.generated_tokens]), len(result.generated_tokens)
    wanted = stock(ids[:, :-1]).logits[0, -new:].log_softmax(-1).gather(1, ids[0, -new:, None])[:, 0]
    return float((torch.tensor(result.logprobs) - wanted).abs().max())


@pytest.fixture
def planned(monkeypatch):
    passes, logits = [], BatchedModel.logits

    def recorded(batched, works, *rest):
        if works[0].opening:  # the trial's have none
            passes.append(works)
        return logits(batched, works, *rest)

    monkeypatch.setattr(BatchedModel, "logits", recorded)
    return passes


@pytest.mark.parametrize("family", ["llama", "gemma2", "deepseek_v3"])
def test_generate_batch_gives_the_tokens_of_generate(family):
    model, prompts = tiny_model(family), [prompt(tokens, tokens) for tokens in (1, 5, 64, 150, 290)]
    expected = [generate(model, torch.tensor([ids]), NEW).sequences[0, -NEW:].tolist() for ids in prompts]
    kvpack.enable(model, "float32")
    results = model.generate_batch(prompts, greedy(), settings(max_batch_tokens=100), progress_bar=False)
    assert {len(each.prompt_ids): each.generated_tokens for each in results.values()} == dict(
        zip(map(len, prompts), expected, strict=True)
    )


def test_a_shared_prefix_is_read_once_and_the_format_is_really_used(planned):
    stock, document, errors = tiny_model("llama"), prompt(330, 0), {}
    for name in ("pack8", "pack2"):
        kvpack.enable(model := tiny_model("llama"), name)
        with model.continuous_batching_context_manager(greedy(), continuous_batching_config=settings()) as manager:
            for seed in (1, 2):
                planned.clear()
                manager.add_request(document + prompt(10, seed))
                result = manager.get_result(timeout=60)
                assert (planned[0][0].past, len(planned[0][0].tokens)) == [(0, 340), (256, 84)][seed - 1]
                errors[name, seed] = largest_error(stock, result)
    assert max(errors["pack8", 1], errors["pack8", 2]) < 0.1 < min(errors["pack2", 1], errors["pack2", 2])


def test_a_hit_leaves_a_page_of_its_prompt_for_the_exact_rows(planned):
    kvpack.enable(model := tiny_model("llama"), "pack8")
    with model.continuous_batching_context_manager(greedy(1), continuous_batching_config=settings()) as manager:
        for length in (257, 20, 65, 255, 256, 257):
            manager.add_request(prompt(257, 0)[:length])
            manager.get_result(timeout=60)
    assert [work.past for [work] in planned] == [0, 0, 0, 128, 192, 192]


def test_further_sequences_of_a_request():
    kvpack.enable(model := tiny_model("llama"), "pack8")
    config = greedy()
    config.do_sample, config.num_return_sequences, config.top_k = True, 3, None
    results = model.generate_batch([prompt(200, 0)], config, settings(), progress_bar=False)
    assert len(results) == 3 and len({tuple(each.generated_tokens) for each in results.values()}) > 1


def test_the_budget_counts_packed_bytes(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"available": 2**25}))
    tokens = {}
    for name in ("bfloat16", "pack4"):
        model = tiny_model("llama", head_dim=64, max_position_embeddings=2**20)
        kvpack.enable(model, name)
        manager = model.init_continuous_batching(greedy(), settings(num_blocks=None, max_requests_per_batch=1))
        manager.warmup()
        tokens[name] = manager.batch_processor.cache.max_single_request_tokens
        assert sum(pages.nbytes for store in manager.batched.stores.values() for pages in store.pages) < 0.61 * 2**25
    assert tokens["pack4"] > 3.2 * tokens["bfloat16"]


DYNAMIC = {"max_position_embeddings": 64, "rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}}


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("qwen3_next", {}, "recurrent layers"),
        ("pegasus", {}, "does not give its own logits"),
        ("llama", DYNAMIC, "past 64 tokens"),
    ],
)
def test_what_cannot_be_batched_is_refused_by_name(family, options, cause):
    kvpack.enable(model := tiny_model(family, **options), "pack4")
    with pytest.raises(ValueError, match=cause):
        model.generate_batch([prompt(60, 0)], greedy())


def test_frequencies_that_change_are_batched_below_their_switch():
    model = tiny_model("llama", **DYNAMIC)
    expected = generate(model, torch.tensor([prompt(50, 0)]), NEW).sequences[0, -NEW:].tolist()
    kvpack.enable(model, "float32")
    [result] = model.generate_batch([prompt(50, 0)], greedy(), settings()).values()
    assert result.generated_tokens == expected


def test_new_weights_end_all_reuse(planned):
    stock, model = tiny_model("llama"), tiny_model("llama")
    kvpack.enable(model, "float32")
    with model.continuous_batching_context_manager(greedy(), continuous_batching_config=settings()) as manager:
        for factor, hit in ((1, 0), (1, 192), (-1, 0), (1, 192)):
            for each in (stock, model):
                each.model.layers[1].self_attn.v_proj.weight.data.mul_(factor)
            planned.clear()
            manager.add_request(prompt(300, 0))
            assert largest_error(stock, manager.get_result(timeout=60)) < 1e-3 and planned[0][0].past == hit


def test_the_manager_outlives_a_failed_pass_and_clients_that_leave_a_full_pool():
    kvpack.enable(model := tiny_model("llama", num_hidden_layers=1), "pack4")
    small = settings(num_blocks=16)
    with model.continuous_batching_context_manager(greedy(500), continuous_batching_config=small) as manager:
        manager.add_request([10**6])
        assert manager.get_result(timeout=60).error
        with manager.pause():
            requests = [manager.add_request(prompt(430, seed), streaming=True) for seed in (0, 1)]
        while len(manager.get_result(timeout=60).generated_tokens) < 100:  # by then one has been set aside
            pass
        for request in requests:
            manager.cancel_request(request)
        manager.add_request(prompt(3, 0), "next", max_new_tokens=2)
        while (result := manager.get_result(timeout=60)).request_id != "next":
            pass
        assert len(result.generated_tokens) == 2


@pytest.mark.parametrize("name", ["float32", "pack8"])
def test_two_hundred_requests_in_a_pool_that_is_too_small(planned, name):
    stock, model, chance = (
        tiny_model("llama", num_hidden_layers=2),
        tiny_model("llama", num_hidden_layers=2),
        random.Random(0),
    )
    kvpack.enable(model, name)
    prompts = {
        f"r{i}": prompt(chance.choice([0, 70, 140]) + 1, i % 3) + prompt(chance.randrange(1, 60), 9 + i)
        for i in range(200)
    }
    waiting, running, results = list(prompts), set(), []
    with model.continuous_batching_context_manager(
        greedy(40), continuous_batching_config=settings(num_blocks=14)
    ) as manager:
        manager.add_request(prompt(1000, 0), "too long")
        assert "holds at most" in manager.get_result(timeout=60).error
        while waiting or running:
            while waiting and len(running) < 16:
                manager.add_request(prompts[request := waiting.pop()], request)
                if chance.random() < 0.1:
                    manager.cancel_request(request)
                else:
                    running.add(request)
            if (result := manager.get_result(timeout=60)).request_id in running:
                running.remove(result.request_id)
                results.append(result)
        with manager.pause():
            books = manager.batch_processor.cache
            books.evict_cached_blocks()
            assert (books.compute_free_capacity(), manager.batched.slots) == (1, {})
    assert len(results) > 160 and not any(result.error for result in results)
    assert all(
        result.prompt_ids == prompts[result.request_id] and len(result.generated_tokens) == 40 for result in results
    )
    pasts = [[work.past for works in planned for work in works if work.request == request] for request in prompts]
    assert any(own[0] for own in pasts if own), "no prefix was shared"
    assert any(own != sorted(own) for own in pasts), "no request was preempted"
    roomy = settings(num_blocks=1000, allow_block_sharing=False)
    apart = model.generate_batch(list(prompts.values()), greedy(40), roomy, progress_bar=False).values()
    crowded, alone = (max(largest_error(stock, result) for result in run) for run in (results, apart))
    assert crowded < (1e-3 if name == "float32" else 2 * alone)
