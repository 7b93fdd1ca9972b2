"""Accepted and rejected drafts must leave no trace: each token is the one that transformers would pick there."""

import json

import pytest
import torch
from engines import (
    CLOSE,
    distributions,
    divergences,
    engine,
    exact_distributions,
    generate,
    metric,
    reported,
    worker_of,
)
from twins import random_tokens, text_config, twin

DRAFTS = 3
RANDOM_DRAFT = {"draft_load_config": {"load_format": "dummy"}}


@torch.no_grad()
def narrow_twin(folder, family):
    """It mostly picks among three tokens, so that even a random draft is often right."""
    model = twin(folder, family)
    model.lm_head.weight[:8] *= 0.05
    model.lm_head.weight[11:] *= 0.05
    model.save_pretrained(folder)
    return model


def answer_with_drafts(llm, tokens=12):
    """The second request is a prefix hit, and both cross into a new page, with drafts on either side of its start."""
    block = llm.llm_engine.vllm_config.cache_config.block_size
    text = random_tokens(335) + torch.randint(8, 11, (40,)).tolist()
    prompts, settings = (text, text + random_tokens(67)), [{"max_tokens": tokens, "logprobs": -1}]
    outputs = [generate(llm, [prompt], settings)[0] for prompt in prompts]
    assert [output.num_cached_tokens for output in outputs] == [0, 375 // block * block]
    accepted, drafted = (metric(llm, f"spec_decode_num_{kind}_tokens") for kind in ("accepted", "draft"))
    print(f"{accepted} of {drafted} drafts accepted")
    cases = [(output.prompt_token_ids, list(output.outputs[0].token_ids)) for output in outputs]
    return cases, reported(outputs), accepted / drafted


def assert_plain(cases, served, plain):
    assert divergences(plain, served).max() < CLOSE
    for (_, answer), rows in zip(cases, plain, strict=True):
        assert (rows.max(-1).values - rows[range(len(answer)), answer]).max() < 5 * CLOSE  # the same token, ties aside


def share_accepted(llm, model):
    cases, served, share = answer_with_drafts(llm)
    assert_plain(cases, served, exact_distributions(model, cases))
    return share


def speculating(folder, name, method, options=(), **settings):
    drafts = {"method": method, "num_speculative_tokens": DRAFTS, **settings}
    return engine(folder, name, speculative_config=drafts, enable_trace_replay=False, **dict(options))


def test_mtp_on_a_hybrid(tmp_path):
    model = narrow_twin(tmp_path, "qwen3.5")
    with speculating(tmp_path, "pack8", "mtp", **RANDOM_DRAFT) as llm:
        assert [store.config.format.name for store in worker_of(llm).stores.values()] == ["pack8", "pack8", "float32"]
        assert 0 < share_accepted(llm, model) < 1


@pytest.mark.slow
@pytest.mark.parametrize("method", ["eagle", "eagle3", "ngram", "ngram_gpu", "suffix"])
def test_other_drafts(tmp_path, method):
    model = narrow_twin(tmp_path / "target", "qwen3")
    settings = {"prompt_lookup_max": 2, "prompt_lookup_min": 1} if method.startswith("ngram") else {}
    if method.startswith("eagle"):
        layers = {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1]}}
        text_config("llama", num_hidden_layers=1, architectures=["LlamaForCausalLM"], **layers).save_pretrained(
            tmp_path
        )
        settings = {"model": str(tmp_path), **RANDOM_DRAFT}
    with speculating(tmp_path / "target", "pack8", method, {"block_size": 64}, **settings) as llm:
        assert 0 < share_accepted(llm, model) < 1


@pytest.mark.slow
def test_a_draft_model_reads_its_own_cache_right(tmp_path):
    """The draft is the model itself, unquantized, so only the format's rounding can make it wrong."""
    model = twin(tmp_path, "qwen3")
    with speculating(tmp_path, "pack8", "draft_model", model=str(tmp_path)) as llm:
        assert share_accepted(llm, model) > 0.7


@pytest.mark.slow
@pytest.mark.parametrize(("cards", "name", "stored"), [("7.0,7.5", "auto", "float16"), ("", "pack4", "pack4")])
def test_a_hybrid_with_a_directive_mtp_and_two_ranks(tmp_path, monkeypatch, cards, name, stored):
    model, path = narrow_twin(tmp_path, "qwen3.5"), tmp_path / "config.json"
    scheme = {"type": "float", "num_bits": 8, "strategy": "tensor", "symmetric": True, "dynamic": False}
    directive = {
        "quant_method": "compressed-tensors",
        "config_groups": {},
        "format": "dense",
        "kv_cache_scheme": scheme,
    }
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": directive}))
    monkeypatch.setenv("STAND_IN_CAPABILITIES", cards)
    with speculating(tmp_path, name, "mtp", {"tensor_parallel_size": 2, "dtype": "float16"}, **RANDOM_DRAFT) as llm:
        assert llm.llm_engine.vllm_config.cache_config.cache_dtype == stored
        cases, served, share = answer_with_drafts(llm)
        block = llm.llm_engine.vllm_config.cache_config.block_size
    if name == "auto":
        plain = exact_distributions(model, cases)
    else:
        with engine(tmp_path, name, dtype="float16", block_size=block) as llm:
            plain = [distributions(llm, [case])[0][0] for case in cases]
    assert_plain(cases, served, plain)
    if not share:
        pytest.xfail("The random draft was never right, so only rejections were tested.")
    assert share < 1
