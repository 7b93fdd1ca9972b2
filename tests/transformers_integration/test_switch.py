"""What `enable` and `disable` do to a model, and what they refuse."""

import copy
import gc
import pickle
import sys
import weakref

import pytest
import torch
from support.generation import assert_close, assert_same, generate, only_fused
from support.tiny_models import tiny_model, token_ids
from transformers import AutoModelForCausalLM, DynamicCache

import kvpack
from kvpack.cache.model import ModelCache

IDS = token_ids(1, 40)


@pytest.fixture
def model():
    return tiny_model("llama")


def outline(model):
    hooks = len(model._forward_hooks), len(model._forward_pre_hooks)
    return [sorted(vars(module)) for module in model.modules()], hooks, model.config._attn_implementation


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_disable_leaves_no_trace(model, attention):
    model.set_attn_implementation(attention)
    expected, before = generate(model, IDS), outline(model)
    kvpack.enable(model, "pack4")
    kvpack.enable(model, "int8")
    assert generate(model, IDS).cache.plan.kv_cache_dtype == "int8"
    kvpack.disable(model)
    kvpack.disable(model)
    assert outline(model) == before
    actual = generate(model, IDS)
    assert type(actual.cache) is DynamicCache
    assert torch.equal(torch.stack(actual.logits), torch.stack(expected.logits))


def test_layers_store_what_the_plan_says(model):
    plan = kvpack.enable(model, "pack3,0:int8,2-3:pack4/fp8")
    stored = [layer.store.config.format.name for layer in generate(model, IDS).cache.layers]
    assert (
        stored == [layer.format.name for layer in plan.layers] == ["int8", "pack3", "pack4/fp8_e4m3", "pack4/fp8_e4m3"]
    )


def test_auto_follows_a_model_that_is_cast_later(model):
    assert kvpack.enable(model).kv_cache_dtype == "float32"
    assert generate(model.bfloat16(), IDS).cache.layers[0].store.config.format.name == "bfloat16"


def test_a_refusal_changes_nothing(model, monkeypatch):
    kvpack.enable(model, "int8")
    with pytest.raises(ValueError, match="Unknown KV cache quantization method"):
        kvpack.enable(model, "pack7")
    with monkeypatch.context() as patch:
        patch.setattr(ModelCache, "run", lambda *args, **kwargs: 1 / 0)
        with pytest.raises(ValueError, match="cannot run LlamaForCausalLM"):
            kvpack.enable(model, "pack4")
    with only_fused():
        assert generate(model, IDS).cache.plan.kv_cache_dtype == "int8"


def test_what_cannot_be_packed_is_refused_by_enable():
    with pytest.raises(ValueError, match="multiple of 16"):
        kvpack.enable(tiny_model("llama", head_dim=24), "pack4")
    with pytest.raises(ValueError, match="no attention layer"):
        kvpack.enable(tiny_model("mamba"), "pack4")
    with pytest.raises(ValueError, match="float64"):
        kvpack.enable(tiny_model("llama").double(), "pack4")
    with pytest.raises(TypeError, match="transformers model"):
        kvpack.enable(torch.nn.Linear(2, 2))


@pytest.mark.parametrize(("family", "overrides"), [("llama", {"head_dim": 24}), ("mamba", {})])
def test_auto_keeps_such_a_model_running(family, overrides):
    model = tiny_model(family, **overrides)
    expected = generate(model, IDS)
    assert not any(layer.format for layer in kvpack.enable(model).layers)
    assert_same(generate(model, IDS), expected)


def test_an_eager_function_that_does_more_is_found_out(model, monkeypatch):
    source = sys.modules[type(model).__module__]
    plain = source.eager_attention_forward

    def squashed(module, query, *args, **kwargs):
        return plain(module, query.clamp(-3, 3) if module.layer_idx == 2 else query, *args, **kwargs)

    monkeypatch.setattr(source, "eager_attention_forward", squashed)
    for layer in model.model.layers:  # a class of its own, since each class's function is looked up once
        layer.self_attn.__class__ = type("Squashed", (source.LlamaAttention,), {})
    model.set_attn_implementation("eager")
    expected = generate(model, IDS)
    plan = kvpack.enable(model)
    assert [layer.backend == "torch" for layer in plan.layers] == [False, False, True, False]
    assert "layer 2" in plan.warnings[-1]
    assert_same(generate(model, IDS), expected)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_duplicate_of_an_enabled_model_is_enabled_on_its_own(model, duplicate):
    kvpack.enable(model, "int8")
    twin = duplicate(model)
    with only_fused():
        assert_same(generate(twin, IDS), generate(model, IDS))
    kvpack.disable(twin)
    with torch.no_grad():
        assert type(twin(IDS).cache) is type(generate(twin, IDS).cache) is DynamicCache
    with only_fused():
        generate(model, IDS)


def test_a_model_that_shares_the_config_stays_stock(model):
    other = type(model)(model.config).eval()
    expected = generate(other, IDS)
    kvpack.enable(model, "pack2")
    assert_same(actual := generate(other, IDS), expected)
    assert type(actual.cache) is DynamicCache


def test_save_pretrained_stores_nothing_of_kvpack(model, tmp_path):
    kvpack.enable(model, "pack4")
    model.save_pretrained(tmp_path)
    assert not any("kvpack" in file.read_text() for file in tmp_path.glob("*.json"))
    assert AutoModelForCausalLM.from_pretrained(tmp_path).config._attn_implementation == "sdpa"


def test_an_enabled_model_can_be_freed():
    model = tiny_model("llama")
    kvpack.enable(model, "pack4")
    cache, alive = generate(model, IDS).cache, weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None
    assert cache.nbytes


def test_a_loop_that_passes_the_cache_along_is_packed(model):
    expected = model(IDS).logits[:, -1:]
    kvpack.enable(model)
    with only_fused():
        cache = model(IDS[:, :-1], use_cache=True).cache
        assert_close(model(IDS[:, -1:], cache=cache).logits, expected)


def test_calls_that_ask_for_another_cache_get_it(model, caplog):
    expected = generate(model, IDS)
    kvpack.enable(model, "nvfp4")
    for options in ({"use_cache": False}, {"cache": DynamicCache()}, {"cache_implementation": "static"}):
        assert_same(generate(model, IDS, **options), expected)
    assert "does not use kvpack's cache, because cache_implementation='static'" in caplog.text


def test_enable_wins_over_a_checkpoints_default_cache(model):
    model.generation_config.cache_implementation = "static"
    kvpack.enable(model, "pack4")
    assert isinstance(generate(model, IDS).cache, kvpack.PackedCache)
    assert model.generation_config.cache_implementation == "static"


def test_a_plan_for_another_model_is_refused(model):
    plan = kvpack.enable(tiny_model("mistral"), "pack4")
    for use in (lambda: kvpack.enable(model, plan), lambda: kvpack.PackedCache(model.config, plan)):
        with pytest.raises(ValueError, match="another model"):
            use()


def test_attention_weights_come_from_the_eager_function(model):
    model.set_attn_implementation("eager")
    expected = generate(model, IDS, output_attentions=True).attentions
    kvpack.enable(model)
    assert_close(generate(model, IDS, output_attentions=True).attentions, expected)


def test_autocast(model):
    with torch.autocast("cpu", torch.bfloat16):
        expected = generate(model, IDS, 1).logits[0]
        kvpack.enable(model, "pack8")
        with only_fused():
            actual = generate(model, IDS, 3).logits[0]
    assert (actual - expected).norm() < 0.1 * expected.norm()
