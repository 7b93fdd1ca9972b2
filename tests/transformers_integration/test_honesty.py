"""What the plan reports is what runs, and whatever goes round the packed cache says so."""

import copy

import pytest
import torch
from support.generation import assert_close, generate, only_fused, padded_batch
from support.tiny_models import tiny_config, tiny_model, token_ids
from transformers import AutoModelForImageTextToText, DynamicCache, Qwen2_5_VLConfig

import kvpack

IDS = token_ids(1, 200)


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def model():
    model = tiny_model("llama", num_hidden_layers=2)
    kvpack.enable(model, "pack2")
    return model


def test_a_plan_for_other_devices_is_not_reported_as_running(model, caplog):
    plan = kvpack.enable(model, kvpack.plan(model.config, "A100", "pack4"))
    assert (plan.backend, plan.model_dtype, plan.kv_cache_dtype) == ("cpu", "float32", "pack4")
    assert "This plan was made for" in caplog.text
    cache = kvpack.PackedCache(model.config, kvpack.plan(model.config, "A100", "int8"))
    model(IDS, cache=cache)
    assert {cache.plan.backend, *(layer.store.backend for layer in cache.layers)} == {"cpu"}


def test_the_backend_of_the_plan_is_the_one_that_runs(model, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("kvpack.backends.selection.Backend.missing", lambda backend: ["it is not installed"])
        plan = kvpack.plan(model, kv_cache_dtype="pack4")
    assert kvpack.enable(model, plan).backend == "torch"
    assert {layer.store.backend for layer in model(IDS[:, :9]).cache.layers} == {"torch"}


def with_gradients(model):
    with torch.enable_grad():
        model(IDS)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda model: generate(model, IDS[:, :9], 2, use_cache=False), "use_cache is False"),
        (lambda model: generate(model, IDS[:, :9], 2, cache=DynamicCache()), "given a DynamicCache"),
        (lambda model: generate(model, IDS[:, :9], 2, cache_implementation="static"), "cache_implementation='static'"),
        (with_gradients, "autograd is on"),
        (
            lambda model: model(IDS[:, :1], torch.zeros(1, 1, 1, 201), cache=model(IDS, use_cache=True).cache),
            "4-D mask",
        ),
    ],
)
def test_going_round_the_cache_is_said_once(model, caplog, call, cause):
    call(model), call(model)
    assert [cause in record.message for record in caplog.records if record.name == "kvpack"] == [True]


def test_attention_that_is_chosen_later_is_switched_too(model, caplog):
    model.config._attn_implementation = "eager"  # as Whisper's generate does for word timestamps
    with only_fused():
        generate(model, IDS, 2)
    kvpack.disable(model)
    assert model.config._attn_implementation == "eager" and not caplog.text


def test_a_layer_that_was_removed_is_not_blamed(caplog):
    model = tiny_model("llama")
    del model.model.layers[1]
    expected = model(IDS).logits[:, -1:]
    assert [layer.format is None for layer in kvpack.enable(model).layers] == [False, True, False, False]
    cache = kvpack.PackedCache(model.config)
    model(IDS[:, :-1], cache=cache)
    assert_close(model(IDS[:, -1:], cache=cache).logits, expected)
    assert not caplog.text


def test_a_model_that_is_only_scored_is_told_once(model, caplog):
    for _ in range(3):
        model(IDS[:, :1], cache=model(IDS).cache)
    assert not caplog.text
    for _ in range(4):
        model(IDS)
    assert caplog.text.count("score_through_cache=True") == 1


@pytest.mark.parametrize(("family", "name"), [("llama", "pack2"), ("gemma2", "nvfp4/pack3")])
def test_scoring_through_the_cache_sees_what_decoding_does(family, name):
    model, (ids, mask) = tiny_model(family), padded_batch(200, [0, 30])
    exact, real = model(ids, attention_mask=mask).logits, mask.bool()
    kvpack.enable(model, name)
    cache, decoded = kvpack.PackedCache(model.config, name), []
    for end in range(1, 201):
        decoded.append(model(ids[:, end - 1 : end], attention_mask=mask[:, :end], cache=cache).logits)
    kvpack.enable(model, name, score_through_cache=True)
    scored = model(ids, attention_mask=mask, use_cache=False).logits
    decoded, scored, exact = (x[real] for x in (torch.cat(decoded, 1), scored, exact))
    assert (scored - decoded).norm() < 0.2 * (exact - decoded).norm()


def test_an_observer_sees_and_may_replace_each_attention(model):
    cache, seen = model(IDS).cache, []
    plain = model(IDS[:, :1], cache=copy.deepcopy(cache)).logits
    cache.observer = seen.append
    assert torch.equal(model(IDS[:, :1], cache=copy.deepcopy(cache)).logits, plain)
    assert [(call.layer, call.cache.lengths) for call in seen] == [(0, [201]), (1, [201])]
    cache.observer = lambda call: call.out * 0
    assert not torch.allclose(model(IDS[:, :1], cache=cache).logits, plain)


def test_changing_layer_by_layer_changes_the_cache_once(model):
    cache = model(token_ids(2, 200)).cache
    expected = copy.deepcopy(cache)
    for _ in range(2):
        for layer in cache.layers:
            layer.crop(-3)
        for layer in cache.layers:
            layer.batch_repeat_interleave(2)
    expected.crop(-6), expected.batch_repeat_interleave(4)
    assert all(torch.equal(a.keys, b.keys) for a, b in zip(cache.layers, expected.layers, strict=True))


@pytest.mark.parametrize("rope", [{"rope_type": "linear", "factor": 2.0}, {"rope_theta": 5.0}])
def test_a_cache_of_another_rotation_is_refused(model, rope, tmp_path):
    model(IDS).cache.save(tmp_path / "cache")
    other = tiny_config("llama", num_hidden_layers=2, rope_parameters=model.config.rope_parameters | rope)
    with pytest.raises(ValueError, match="rope_parameters"):
        kvpack.PackedCache.load(tmp_path / "cache", other)


def test_the_positions_of_an_image_travel_with_its_cache(tmp_path):
    def new_model():
        text = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1}
        text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.2}
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 6, 6]}
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 64}
        vision |= {"patch_size": 1, "temporal_patch_size": 1, "window_size": 4, "fullatt_block_indexes": [0]}
        torch.manual_seed(0)
        config = Qwen2_5_VLConfig(text_config=text, vision_config=vision, image_token_id=127)
        kvpack.enable(model := AutoModelForImageTextToText.from_config(config).eval(), "float32")
        return model

    ids, writer = IDS[:, :40].clone(), new_model()
    ids[0, 5:21] = 127
    image = {"pixel_values": torch.randn(64, 3), "image_grid_thw": torch.tensor([[1, 8, 8]])}
    expected = writer(ids, mm_token_type_ids=(ids == 127).int(), **image).logits[:, -1]
    cache = writer(ids[:, :-1], mm_token_type_ids=(ids[:, :-1] == 127).int(), use_cache=True, **image).cache
    cache.save(tmp_path / "cache")
    for continued in (
        lambda model, cache: model(ids[:, -1:], cache=cache).logits[:, -1],
        lambda model, cache: generate(model, ids, 1, cache=cache).logits[0],
    ):
        reader = new_model()
        assert_close(continued(reader, kvpack.PackedCache.load(tmp_path / "cache", reader.config)), expected)


def test_a_cuda_fault_in_the_probe_is_reported_as_one(model, monkeypatch):
    def fault(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    kvpack.disable(model)
    monkeypatch.setattr("kvpack.cache.model.ModelCache.run", fault)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        kvpack.enable(model, "pack4")
