"""MLA and sparse attention in transformers, against the same model with stock attention."""

import copy
import logging
import pickle
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from support.architectures import EXACT, difference
from support.tiny_models import tiny_model, token_ids
from transformers import DynamicCache

import kvpack
from kvpack.cache.model import ModelCache


def mla(model_type="deepseek_v3", **overrides):
    """Dense MLPs, since a random router jumps under any rounding."""
    if model_type == "deepseek_v32":
        overrides |= {"layer_types": ["indexed_attention"] * 2, "mlp_layer_types": ["dense"] * 2}
    return tiny_model(model_type, num_hidden_layers=2, first_k_dense_replace=2, **overrides)


@torch.no_grad()
def logits_of(model, kv_cache_dtype=None, chunks=(70, 40, 3, 1), mask=None, forward=None):
    config = model.config
    cache = DynamicCache(config=config) if kv_cache_dtype is None else kvpack.PackedCache(config, kv_cache_dtype)
    logits, end = [], 0
    for ids in token_ids(1 if mask is None else len(mask), sum(chunks)).split(chunks, 1):
        end += ids.shape[1]
        shown = None if mask is None else mask[:, :end]
        logits.append((forward or model)(input_ids=ids, cache=cache, attention_mask=shown).logits[:, -1])
    return torch.stack(logits).float()


@contextmanager
def never_dequantized():
    with mock.patch.object(ModelCache, "read", side_effect=AssertionError("the cache was dequantized")):
        yield


class Adapted(torch.nn.Linear):
    """Like a LoRA layer, it has the base weight and adds to its product."""

    def forward(self, x):
        return super().forward(x) + 0.3 * x[..., :1]


def adapt_by_class(linear):
    linear.__class__ = Adapted


def adapt_by_hook(linear):
    linear.register_forward_hook(lambda module, inputs, output: output + 0.3 * inputs[0][..., :1])


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("model_type", ["deepseek_v3", "deepseek_v32"])
def test_prompts_and_steps_are_fused_and_right(model_type, attention):
    model = mla(model_type, v_head_dim=48, qk_nope_head_dim=24)
    model.set_attn_implementation(attention)
    expected, plan = logits_of(model), kvpack.enable(model, "float32")
    assert plan.backend == "cpu" and not plan.warnings
    with never_dequantized():
        assert difference(logits_of(model, "float32"), expected) < EXACT


def test_pack4_gives_what_the_stock_attention_makes_of_the_same_bytes():
    model, chunks = mla(), (200, 20, 1)
    expected = logits_of(model, "pack4", chunks)
    assert difference(expected, logits_of(model, None, chunks)) > 0.05
    kvpack.enable(model, "pack4")
    with never_dequantized():
        assert difference(logits_of(model, "pack4", chunks), expected) < 0.05


@pytest.mark.parametrize("adapt", [adapt_by_class, adapt_by_hook])
@pytest.mark.parametrize("before_enable", [True, False])
def test_an_adapted_projection_is_right_and_says_that_it_is_slow(adapt, before_enable, caplog):
    model = mla()
    stock, twin = logits_of(model), copy.deepcopy(model)
    adapt(twin.model.layers[1].self_attn.kv_b_proj)
    expected = logits_of(twin)
    assert difference(stock, expected) > 10 * EXACT
    with caplog.at_level(logging.WARNING, "kvpack"):
        plan = kvpack.enable(twin if before_enable else model, "float32")
        adapt(model.model.layers[1].self_attn.kv_b_proj)
        assert difference(logits_of(twin if before_enable else model, "float32"), expected) < EXACT
    assert [layer.backend for layer in plan.layers] == ["cpu", "torch" if before_enable else "cpu"]
    assert "slow, because kv_b_proj" in caplog.text


def test_weights_that_change_after_enable_are_followed():
    model = mla()
    kvpack.enable(model, "float32")
    before = logits_of(model, "float32")
    model.model.layers[0].self_attn.kv_b_proj.weight.data *= 2
    after = logits_of(model, "float32")
    kvpack.disable(model)
    assert difference(after, logits_of(model)) < EXACT < difference(after, before)
    assert "expand_kv" not in vars(model.model.layers[0].self_attn)


def test_an_expansion_that_does_more_keeps_the_slow_path():
    model = mla()
    module = model.model.layers[0].self_attn

    class Normalizing(type(module)):
        def expand_kv(self, latent, rotary):
            keys, values = super().expand_kv(latent, rotary)
            return keys.tanh(), values

    module.__class__ = Normalizing
    expected, plan = logits_of(model), kvpack.enable(model, "float32")
    assert [layer.backend for layer in plan.layers] == ["torch", "cpu"] and "Packed but slow" in plan.warnings[0]
    assert difference(logits_of(model, "float32"), expected) < EXACT


@pytest.mark.parametrize("narrow", [False, True])
def test_one_graph_and_16_bit_weights(narrow):
    model = mla().bfloat16()
    expected = logits_of(copy.deepcopy(model).float(), chunks=(40, 1, 1))
    kvpack.enable(kvpack.keep_16bit_weights(model) if narrow else model.float(), "float32")
    compiled = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
    for forward in (model, compiled):
        with never_dequantized():
            assert difference(logits_of(model, "float32", (40, 1, 1), forward=forward), expected) < EXACT


@pytest.mark.parametrize("model_type", ["deepseek_v3", "dots3_note_text"])
@pytest.mark.parametrize("padded", [slice(0, 9), slice(20, 29)])
def test_padding_on_the_left_and_inside(model_type, padded):
    model, mask = tiny_model(model_type), torch.ones(2, 54, dtype=torch.long)
    mask[1, padded] = 0
    expected = logits_of(model, None, (50, 3, 1), mask)
    kvpack.enable(model, "float32")
    assert difference(logits_of(model, "float32", (50, 3, 1), mask), expected) < EXACT


@pytest.mark.parametrize("model_type", ["deepseek_v3", "deepseek_v32"])
def test_speculation_crops_and_gives_the_same_tokens(model_type):
    model, ids = mla(model_type), token_ids(1, 20).repeat(1, 3)
    expected = model.generate(ids, max_new_tokens=8, do_sample=False)
    kvpack.enable(model, "float32")
    with never_dequantized():
        assert torch.equal(model.generate(ids, max_new_tokens=8, do_sample=False, prompt_lookup_num_tokens=3), expected)


def test_scoring_through_the_cache_equals_decoding():
    model, ids = mla(), token_ids(1, 140)
    kvpack.enable(model, "int8")
    decoded = logits_of(model, "int8", (1,) * 140)[-1]
    kvpack.enable(model, "int8", score_through_cache=True)
    with torch.no_grad():
        assert difference(model(ids).logits[:, -1], decoded) < 5 * EXACT


@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16(autocast):
    model = mla() if autocast else mla().bfloat16()
    exact = logits_of(mla())
    with torch.autocast("cpu", enabled=autocast):
        stock = logits_of(model)
        kvpack.enable(model)
        with never_dequantized():
            assert difference(logits_of(model, "auto"), exact) < 2 * difference(stock, exact)


@pytest.mark.parametrize("tokens", [5, 40])
def test_a_backward_pass_is_refused(tokens):
    model = mla()
    kvpack.enable(model, "pack4")
    with pytest.raises(RuntimeError, match="no gradients"):
        model(token_ids(1, tokens), use_cache=True).logits.sum().backward()
    model(token_ids(1, tokens), use_cache=False).logits.sum().backward()
    assert model.model.layers[0].self_attn.kv_b_proj.weight.grad.any()


def test_a_copy_of_an_enabled_model_uses_its_own_weights():
    model = mla()
    expected = logits_of(model)
    kvpack.enable(model, "float32")
    twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    model.model.layers[0].self_attn.kv_b_proj.weight.data.zero_()
    for twin in twins:
        with never_dequantized():
            assert difference(logits_of(twin, "float32"), expected) < EXACT


@pytest.mark.parametrize("sizes", [{"kv_lora_rank": 528}, {"qk_rope_head_dim": 8, "head_dim": 8}])
def test_a_shape_that_the_kernels_lack_is_named_at_enable(sizes):
    model = mla(**sizes)
    words = f"multiple of 16 up to 512, not {next(iter(sizes.values()))}"
    with pytest.raises(ValueError, match=words):
        kvpack.enable(model, "pack4")
    expected, plan = logits_of(model), kvpack.enable(model)
    assert words in " ".join(plan.warnings + plan.reasons)
    assert difference(logits_of(model, plan), expected) < EXACT


def test_a_compiled_sparse_model_is_fused_between_its_graphs():
    model = mla("deepseek_v32")
    expected = logits_of(model, chunks=(40, 1))
    kvpack.enable(model, "float32")
    with never_dequantized():
        actual = logits_of(model, "float32", (40, 1), forward=torch.compile(model.forward, backend="eager"))
    assert difference(actual, expected) < EXACT
