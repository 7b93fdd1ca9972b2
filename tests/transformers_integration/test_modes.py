"""An unquantized kvpack cache gives the stock tokens and logits in every generation mode, on the fused kernels."""

import copy

import pytest
import torch
from support.generation import assert_close, assert_same, generate, letter_tokenizer, only_fused, padded_batch
from support.tiny_models import tiny_model, token_ids
from transformers import DynamicCache, pipeline

import kvpack
from kvpack.inference.prompts import read_prompt
from kvpack.integrations.transformers.attention.lazy import LazyMask

# Plain, soft-capped windows, sinks, chunks, shared layers, and recurrent layers in turn with or beside attention.
FAMILIES = ["llama", "gemma2", "gpt_oss", "llama4_text", "gemma4_text", "qwen3_next", "falcon_h1"]
IDS, MASK = padded_batch(90, [0, 70, 23])
MODES = {
    "padded batch": (IDS, {"attention_mask": MASK}),
    "beams": (IDS[1:], {"attention_mask": MASK[1:], "num_beams": 3, "num_return_sequences": 2}),
    "samples": (IDS[1:], {"attention_mask": MASK[1:], "do_sample": True, "num_return_sequences": 2}),
    "chunked prefill": (IDS, {"attention_mask": MASK, "prefill_chunk_size": 33}),
    "prompt lookup": (IDS[:1, :20].repeat(1, 4), {"prompt_lookup_num_tokens": 5, "new": 30}),
}


@pytest.fixture(params=FAMILIES, scope="module")
def models(request):
    stock = tiny_model(request.param)
    enabled = copy.deepcopy(stock)
    kvpack.enable(enabled)
    return stock, enabled


def skip_if_transformers_cannot_speculate(model):
    if getattr(model, "_is_stateful", False):
        pytest.skip("this transformers cannot roll a recurrence back")


@pytest.mark.parametrize("mode", MODES)
def test_mode(models, mode, monkeypatch):
    (stock, enabled), (ids, options) = models, MODES[mode]
    if mode == "prompt lookup":
        skip_if_transformers_cannot_speculate(stock)
    torch.manual_seed(1)
    expected = generate(stock, ids, **options)
    torch.manual_seed(1)
    monkeypatch.setattr(LazyMask, "materialize", lambda mask: pytest.fail("a mask was built"))
    with only_fused():
        actual = generate(enabled, ids, **options)
    assert isinstance(actual.cache, kvpack.PackedCache)
    assert_same(actual, expected)


def test_inference_mode_and_a_cache_that_leaves_it(models):
    stock, enabled = models
    with torch.inference_mode(), only_fused():
        first = generate(enabled, IDS[:1], new=4)
    with only_fused():
        second = generate(enabled, first.sequences.clone(), new=4, cache=copy.deepcopy(first.cache))
    assert torch.equal(second.sequences, generate(stock, IDS[:1], new=8).sequences)


def test_turns_and_copies_of_one_cache(models):
    stock, enabled = models
    with only_fused():
        first = generate(enabled, IDS[:1])
        for seed in (1, 2):
            ids = torch.cat([first.sequences, token_ids(1, 50, seed)], 1)
            assert_same(generate(enabled, ids, cache=copy.deepcopy(first.cache)), generate(stock, ids))


@pytest.mark.parametrize("turn_padding", [[0, 0, 0], [5, 0, 11]])
def test_turns_of_a_padded_batch(models, turn_padding):
    """The second turn's padding lies in the middle of the sequences."""
    results = []
    for model in models:
        first = generate(model, IDS, attention_mask=MASK)
        ids, mask = padded_batch(12, turn_padding, seed=1)
        mask = torch.cat([MASK, torch.ones(3, 8, dtype=torch.long), mask], 1)
        results.append(
            generate(model, torch.cat([first.sequences, ids], 1), 30, attention_mask=mask, cache=first.cache)
        )
    assert_same(results[1], results[0])
    assert results[1].cache.packed_layers[0].store.lengths == (mask.sum(1) + 29).tolist()


def test_a_batch_whose_every_row_is_padded(models):
    (stock, enabled), (ids, mask) = models, padded_batch(40, [3, 8])
    with only_fused():
        actual = generate(enabled, ids, 2, attention_mask=mask)
    assert_same(actual, generate(stock, ids, 2, attention_mask=mask))


def test_padding_on_the_right(models):
    stock, enabled = models
    mask = MASK.flip(1)
    actual = generate(enabled, IDS, attention_mask=mask)
    assert_same(actual, generate(stock, IDS, attention_mask=mask))
    assert actual.cache.packed_layers[0].store.lengths == (mask.sum(1) + 7).tolist()


def test_beams_from_a_prefilled_cache(models):
    stock, enabled = models
    cache = kvpack.PackedCache(enabled.config)
    read_prompt(enabled, IDS[:1, :-1], cache)
    assert_same(generate(enabled, IDS[:1], num_beams=3, cache=cache), generate(stock, IDS[:1], num_beams=3))


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_next"])
@pytest.mark.parametrize("draft_format", [None, "pack2"])
def test_assisted_decoding_with_a_draft_that_has_its_own_plan(family, draft_format):
    model = tiny_model(family)
    skip_if_transformers_cannot_speculate(model)
    model.generation_config.pad_token_id = None  # or the draft would hide each generated 0 as padding
    draft = copy.deepcopy(model)
    with torch.no_grad():
        draft.lm_head.weight += 0.05 * torch.randn_like(draft.lm_head.weight)
    draft.generation_config.update(assistant_confidence_threshold=0, num_assistant_tokens=4)
    expected = generate(model, IDS[:1], 50)
    kvpack.enable(model)
    if draft_format:
        kvpack.enable(draft, draft_format)
    with only_fused() as step:
        assert_same(generate(model, IDS[:1], 50, assistant_model=draft), expected)
    assert {call.args[0].stores[call.args[1]].config.format.name for call in step.call_args_list} == {
        "float32",
        draft_format or "float32",
    }


def test_pipeline():
    model, tokenizer = tiny_model("llama"), letter_tokenizer()
    tokenizer.padding_side = "left"
    writer = pipeline("text-generation", model=model, tokenizer=tokenizer, device="cpu")
    prompts, options = (
        ["a short one", "and one that is longer"],
        {"max_new_tokens": 9, "do_sample": False, "batch_size": 2},
    )
    expected = writer(prompts, **options)
    kvpack.enable(writer.model)
    with only_fused():
        assert writer(prompts, **options) == expected


@torch.no_grad()
def test_masks_that_the_kernels_cannot_follow():
    model, ids = tiny_model("llama"), token_ids(1, 50)
    hiding = torch.ones(1, 50, dtype=torch.long)
    hiding[0, 10:20] = 0
    tree = torch.rand(1, 1, 10, 50, generator=torch.Generator().manual_seed(0)) < 0.7
    kvpack.enable(model)
    for mask in (hiding, tree):
        logits = []
        for cache in (DynamicCache(config=model.config), kvpack.PackedCache(model.config)):
            model(ids[:, :40], cache=cache)
            logits.append(model(ids[:, 40:], attention_mask=mask, cache=cache).logits)
        assert_close(*logits)


@torch.no_grad()
def test_padding_that_was_dropped_cannot_be_shown_again():
    model = tiny_model("llama")
    kvpack.enable(model)
    cache = model(IDS, attention_mask=MASK).cache
    with pytest.raises(ValueError, match="were padding"):
        model(IDS[:, :1], cache=cache)
    model(IDS[:, :1], attention_mask=torch.cat([MASK, MASK[:, -1:]], 1), cache=cache)
    assert cache.get_seq_length() == 91


@pytest.mark.parametrize("family", ["llama", "deepseek_v3", "bloom"])
@torch.no_grad()
def test_padding_never_enters_a_page(family):
    model = tiny_model(family)
    kvpack.enable(model, "pack2")
    ids, mask = padded_batch(260, [0, 37])
    stores = [model(ids + filler * (1 - mask), attention_mask=mask).cache.packed_layers[0].store for filler in (0, 99)]
    assert stores[0].lengths == [260, 223]
    assert all(map(torch.equal, stores[0].dequantize(), stores[1].dequantize()))


@torch.no_grad()
def test_a_step_of_many_tokens_agrees_with_single_steps():
    model, ids = tiny_model("llama"), token_ids(1, 340)
    exact = model(ids).logits[:, 300:]
    kvpack.enable(model, "pack4")
    cache = model(ids[:, :300]).cache
    at_once = model(ids[:, 300:], cache=copy.deepcopy(cache)).logits
    one_by_one = torch.cat([model(token, cache=cache).logits for token in ids[:, 300:].split(1, 1)], 1)
    format_error = (one_by_one - exact).norm()
    assert 0 < (at_once - one_by_one).norm() < format_error < 0.5 * exact.norm()
