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
    stores_of,
)
from safetensors.torch import load_file, save_file
from twins import random_tokens, text_config, twin

DRAFTS = 3
RANDOM_DRAFT = {"draft_load_config": {"load_format": "dummy"}}


@torch.no_grad()
def narrow_twin(folder, family, **changes):
    """It mostly picks among three tokens, so that even a random draft is often right."""
    model = twin(folder, family, **changes)
    model.lm_head.weight[:8] *= 0.05
    model.lm_head.weight[11:] *= 0.05
    model.save_pretrained(folder)
    return model


def twin_with_mtp(folder, family):
    """transformers builds no such module, so the checkpoint gets one, around a copy of the twin's second layer."""
    hybrid = family == "qwen3.5"
    model = narrow_twin(folder, family, **{} if hybrid else {"num_nextn_predict_layers": 1})
    weights, width = load_file(path := folder / "model.safetensors"), model.config.hidden_size
    own, joining = "mtp.layers.0." if hybrid else "model.layers.2.", torch.randn(width, 2 * width) / 8
    added = {own + name: tensor.clone() for name, tensor in model.model.layers[1].state_dict().items()}
    if hybrid:
        norms = ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
        added |= {f"mtp.{name}.weight": torch.zeros(width) for name in norms} | {"mtp.fc.weight": joining}
    else:
        added |= {f"{own}{name}.weight": torch.ones(width) for name in ("enorm", "hnorm", "shared_head.norm")}
        added |= {f"{own}eh_proj.weight": joining, f"{own}shared_head.head.weight": weights["lm_head.weight"].clone()}
        added |= {f"{own}embed_tokens.weight": weights["model.embed_tokens.weight"].clone()}
    save_file(weights | added, path, {"format": "pt"})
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


@pytest.mark.parametrize("family", ["qwen3.5", pytest.param("deepseek", marks=pytest.mark.slow)])
def test_mtp(tmp_path, family):
    model = twin_with_mtp(tmp_path, family)
    with speculating(tmp_path, "pack8", "mtp") as llm:
        assert [store.config.format.name for store in stores_of(llm)] == ["pack8", "pack8", "float32"]
        assert 0 < share_accepted(llm, model) < 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "family"),
    [(method, "qwen3") for method in ("eagle", "eagle3", "ngram", "ngram_gpu", "suffix")]
    + [("ngram", "deepseek"), ("ngram", "llama4"), ("eagle", "llama4")],
)
def test_other_drafts(tmp_path, method, family):
    model = narrow_twin(tmp_path / "target", family)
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
@pytest.mark.parametrize("family", ["qwen3", "llama4"])
def test_a_draft_model_reads_its_own_cache_right(tmp_path, family):
    """The draft is the model itself, unquantized, so only the format's rounding can make it wrong."""
    model = twin(tmp_path, family)
    with speculating(tmp_path, "pack8", "draft_model", model=str(tmp_path)) as llm:
        assert share_accepted(llm, model) > 0.7


@pytest.mark.slow
@pytest.mark.parametrize(("cards", "name", "stored"), [("7.0,7.5", "auto", "float16"), ("", "pack4", "pack4")])
def test_a_hybrid_with_a_directive_mtp_and_two_ranks(tmp_path, monkeypatch, cards, name, stored):
    model, path = twin_with_mtp(tmp_path, "qwen3.5"), tmp_path / "config.json"
    scheme = {"type": "float", "num_bits": 8, "strategy": "tensor", "symmetric": True, "dynamic": False}
    directive = {
        "quant_method": "compressed-tensors",
        "config_groups": {},
        "format": "dense",
        "kv_cache_scheme": scheme,
    }
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": directive}))
    monkeypatch.setenv("STAND_IN_CAPABILITIES", cards)
    with speculating(tmp_path, name, "mtp", {"tensor_parallel_size": 2, "dtype": "float16"}) as llm:
        assert llm.llm_engine.vllm_config.cache_config.cache_dtype == stored
        cases, served, share = answer_with_drafts(llm)
        block = llm.llm_engine.vllm_config.cache_config.block_size
    if name == "auto":
        plain = exact_distributions(model, cases)
    else:
        with engine(tmp_path, name, dtype="float16", block_size=block) as llm:
            plain = [distributions(llm, [case])[0][0] for case in cases]
    assert_plain(cases, served, plain)
    assert 0 < share < 1
