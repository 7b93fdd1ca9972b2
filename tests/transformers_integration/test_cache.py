"""`PackedCache` as a transformers cache: its operations, its sharing and its memory."""

import copy
import pickle

import pytest
import torch
from support.generation import assert_close, assert_same, generate, padded_batch
from support.tiny_models import WINDOW, tiny_config, tiny_model, token_ids
from transformers import Cache, DynamicCache

import kvpack
from kvpack.inference.prompts import read_prompt
from kvpack.integrations.transformers.attention.lazy import LazyMask


def filled(config, kv_cache_dtype, tokens, batch=1):
    cache = kvpack.PackedCache(config, kv_cache_dtype)
    grow(cache, tokens, batch)
    return cache


def grow(cache, tokens, batch=1):
    for index in range(len(cache)):
        cache.update(torch.randn(batch, 2, tokens, 16), torch.randn(batch, 2, tokens, 16), index)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_correct_on_a_model_that_is_not_enabled(attention):
    model = tiny_model("mistral")
    model.set_attn_implementation(attention)
    ids, mask = padded_batch(70, [0, 9])
    cache = kvpack.PackedCache(model.config)
    assert isinstance(cache, Cache)
    assert_same(generate(model, ids, attention_mask=mask, cache=cache), generate(model, ids, attention_mask=mask))


def test_what_update_returns_keeps_its_values():
    cache = kvpack.PackedCache(tiny_config("llama"), "float32")
    first, second = torch.randn(2, 2, 2, 5, 16)
    early, _ = cache.update(first, first, 0)
    late, _ = cache.update(second, second, 0)
    cache.layers[0].reorder_cache(torch.tensor([1, 1]))
    assert torch.equal(early, first)
    assert late.tolist() == torch.cat([first, second], 2).tolist()
    assert torch.equal(copy.deepcopy(early), torch.from_numpy(early.numpy()))
    assert torch.equal(cache.layers[0].keys, late[[1, 1]])


@pytest.mark.parametrize("family", ["llama", "qwen3_next", "falcon_h1", "deepseek_v32"])
@torch.no_grad()
def test_batch_operations_reach_every_layer(family):
    model = tiny_model(family)
    ids, mask = padded_batch(41, [0, 7, 30])
    rows = [2, 0, 0]
    # Not the same for a sparse model, whose ties fall otherwise in one pass than in two.
    at_once = model(ids[rows], attention_mask=mask[rows]).logits[:, -1:]
    stock = model(ids[rows, :-1], attention_mask=mask[rows, :-1]).cache
    expected = model(ids[rows, -1:], attention_mask=mask[rows], cache=stock).logits
    kvpack.enable(model)
    cache = model(ids[:, :-1], attention_mask=mask[:, :-1]).cache
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([True, True, False, False, False, True]))
    cache.reorder_cache(torch.tensor([2, 0, 1]))
    assert (cache.batch_size, cache.get_seq_length()) == (3, 40)
    assert_close(model(ids[rows, -1:], attention_mask=mask[rows], cache=cache).logits, expected)
    cache.reset()
    assert cache.get_seq_length() == 0
    assert_close(model(ids[rows], attention_mask=mask[rows], cache=cache).logits[:, -1:], at_once)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda cache: cache.crop(3), "negative number"),
        (lambda cache: cache.crop(-200), "forgotten"),
        (lambda cache: cache.reorder_cache(torch.tensor([0, 2])), "0 to 1"),
        (lambda cache: cache.batch_select_indices([5]), "batch of 2"),
        (lambda cache: cache.batch_repeat_interleave(0), "at least 1"),
        (lambda cache: grow(cache, 1, batch=3), "holds a batch of 2"),
        (lambda cache: cache.update(torch.zeros(2, 2, 1, 16), torch.zeros(2, 2, 3, 16), 0), "must be"),
        (lambda cache: cache.update(torch.zeros(2, 2, 1, 32), torch.zeros(2, 2, 1, 32), 0), "keys of 16"),
    ],
)
def test_a_mistake_is_refused_and_changes_nothing(mistake, message):
    cache = filled(
        tiny_config("gemma2", layer_types=["full_attention", "sliding_attention"] * 2), "pack4", 400, batch=2
    )
    before = [layer.keys for layer in cache.layers]
    with pytest.raises(ValueError, match=message):
        mistake(cache)
    assert all(torch.equal(layer.keys, keys) for layer, keys in zip(cache.layers, before, strict=True))


@torch.no_grad()
def test_keys_that_a_model_holds_on_to_are_not_handed_to_the_next_layer(monkeypatch):
    model, ids, held = tiny_model("llama"), token_ids(1, 30), {}
    expected = model(ids).cache
    kvpack.enable(model)
    cache, update = model(ids[:, :-1]).cache, kvpack.PackedCache.update

    def keeping(cache, keys, values, index, **options):
        pair = update(cache, keys, values, index, **options)
        held[index] = [pair, pair[0], pair[1], None][index]
        return pair

    monkeypatch.setattr(kvpack.PackedCache, "update", keeping)
    model(ids[:, -1:], cache=cache)
    assert_close(held[0], (expected.layers[0].keys, expected.layers[0].values))
    assert_close((held[1], held[2]), (expected.layers[1].keys, expected.layers[2].values))


@torch.no_grad()
def test_a_decode_step_keeps_nothing_alive():
    model = tiny_model("llama")
    kvpack.enable(model, "pack4")
    cache = model(token_ids(1, 30)).cache
    model(token_ids(1, 1), cache=cache)
    assert [chunk() for chunk in cache.batch.current.lent] == [None] * 4


def test_a_lazy_tensor_hides_no_method_of_a_tensor():
    rows = torch.randn(1, 2, 5, 16)
    keys, _ = kvpack.PackedCache(tiny_config("llama"), "float32").update(rows, rows, 0)
    assert torch.equal(keys.chunk(2, 1)[1], rows[:, 1:])
    assert not {*vars(keys), *LazyMask.__annotations__} & {*dir(torch.Tensor)}


def test_pickling_points_to_save():
    with pytest.raises(TypeError, match=r"save\(\)"):
        pickle.dumps(filled(tiny_config("llama"), "pack4", 3))


@pytest.mark.parametrize("kv_cache_dtype", ["pack2", "pack4", "int8", "nvfp4"])
def test_cutting_back_and_regrowing_adds_no_error(kv_cache_dtype):
    cache = filled(tiny_config("llama", num_hidden_layers=1), kv_cache_dtype, 500)
    cache.crop(-290)
    kept = cache.layers[0].keys, cache.layers[0].values
    for tokens in (1, 70, 300, 129):
        grow(cache, tokens)
        cache.crop(-tokens)
        assert all(map(torch.equal, kept, (cache.layers[0].keys, cache.layers[0].values)))


def test_four_beams_share_their_pages():
    model = tiny_model("llama", num_hidden_layers=1, head_dim=64, max_position_embeddings=4096).bfloat16()
    kvpack.enable(model, "pack4")
    one, four = (generate(model, token_ids(1, 4000), 3, num_beams=beams).cache.nbytes for beams in (1, 4))
    assert one < four < 1.7 * one


def test_a_copy_shares_pages_and_goes_its_own_way():
    cache = filled(tiny_config("llama", num_hidden_layers=1), "pack4", 1000)
    keys, twin = cache.layers[0].keys, copy.deepcopy(cache)
    pool = cache.batch.model.tables[0].pool
    assert set(pool.references.tolist()) == {2}
    twin.crop(-500)
    grow(twin, 600)
    assert torch.equal(cache.layers[0].keys, keys)


@pytest.mark.parametrize("family", ["mistral", "llama4_text", "gemma4_text"])
def test_windows_free_old_pages(family):
    model = tiny_model(family)
    kvpack.enable(model, "pack4")
    cache, sizes = kvpack.PackedCache(model.config, "pack4"), []
    for _ in range(3):
        read_prompt(model, token_ids(1, 320), cache, chunk_tokens=64)
        cache.batch.settle()
        windowed = [layer for layer in cache.packed_layers if layer.is_sliding]
        sizes.append(sum(layer.store.nbytes for layer in windowed))
    assert all(layer.store.starts[0] >= 960 - WINDOW - 128 for layer in windowed)
    assert 0 < sizes[2] <= 1.05 * sizes[1]


def test_nbytes_counts_the_layers_that_are_not_packed():
    model = tiny_model("qwen3_next")
    kvpack.enable(model, "pack4")
    cache = generate(model, token_ids(1, 30)).cache
    recurrent = [layer for layer in cache.layers if layer not in cache.packed_layers]
    table = cache.batch.model.tables[0].blocks
    states = sum(layer.conv_states[0].nbytes + layer.recurrent_states[0].nbytes for layer in recurrent)
    assert cache.nbytes == states + table.nbytes + sum(layer.store.nbytes for layer in cache.packed_layers)


@torch.no_grad()
def test_longrope_reads_every_chunk_with_the_whole_prompts_frequencies():
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "original_max_position_embeddings": 64}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, **factors}
    model, ids = tiny_model("phi3", original_max_position_embeddings=64, rope_parameters=rope), token_ids(1, 100)
    expected, crossing = model(ids).logits[:, -1], generate(model, ids[:, :60], 10)
    assert_close(read_prompt(model, ids, DynamicCache(config=model.config), chunk_tokens=16), expected)
    kvpack.enable(model)
    actual = generate(model, ids[:, :60], 10)
    assert_same(actual, crossing)
    assert isinstance(actual.cache, kvpack.PackedCache)
