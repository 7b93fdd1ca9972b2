"""Kinds of models and layers: a sample of the sweep, and what the sweep does not reach."""

import logging

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.architectures import judge
from support.generation import assert_close, assert_same, generate, only_fused, padded_batch
from support.tiny_models import VOCABULARY, tiny_config, tiny_model, token_ids
from transformers import (
    CONFIG_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    AutoModelForSpeechSeq2Seq,
    Gemma4AssistantConfig,
)

import kvpack
from kvpack.cache.model import ModelCache
from kvpack.inference.loading import open_model

SAMPLE = {
    "fused": "llama gpt2 qwen3 mistral phi3 gemma2 gemma3n_text gemma4_text gpt_oss llama4_text granite jamba "
    "qwen3_5_text falcon_h1 zamba2 bart mllama deepseek_v3 deepseek_v32 qwen4_text",
    "partly fused": "moshi minimax_m3_vl_text",
    "slow": "bloom diffllama inkling_text",
    "unquantized": "minimax",
    "no cache": "mamba",
    "refused": "dory",
}


@pytest.mark.parametrize(("status", "model_type"), [(s, name) for s, names in SAMPLE.items() for name in names.split()])
def test_architecture(status, model_type):
    if model_type not in CONFIG_MAPPING:
        pytest.skip("this transformers does not have it")
    verdict = judge(model_type)
    assert verdict.status == status, verdict.note


def test_falcon_which_older_transformers_run_without_an_attention_interface():
    assert judge("falcon").status in ("fused", "slow")


def test_the_sweep_notices_a_lost_soft_cap(monkeypatch):
    run = ModelCache.run

    def without_cap(cache, layer, q, k, v, options, *rest):
        return run(
            cache, layer, q, k, v, options._replace(softcap=None) if cache.sequences[0].length else options, *rest
        )

    monkeypatch.setattr(ModelCache, "run", without_cap)
    assert judge("gemma2").status != "fused"


def test_head_sizes_that_vary_by_layer():
    model = tiny_model("gemma4_text")
    expected = generate(model, token_ids(1, 70))
    kvpack.enable(model)
    with only_fused():
        assert_same(actual := generate(model, token_ids(1, 70)), expected)
    assert len({layer.store.config.key_dim for layer in actual.cache.packed_layers}) == 2


def test_the_latent_of_mla_is_packed():
    model = tiny_model("deepseek_v3")
    plan = kvpack.enable(model, "pack4")
    store = generate(model, token_ids(1, 200)).cache.layers[0].store
    assert (store.config.format.name, store.config.kv_heads, store.config.key_dim) == ("pack4", 1, 32)
    assert store.config.latent and plan.backend == "cpu" and not plan.warnings


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_image_tokens_see_each_other(attention):
    image = VOCABULARY - 1
    vision = {"image_size": 32, "patch_size": 4}
    model = tiny_model(
        "gemma3", AutoModelForImageTextToText, vision_config=vision, mm_tokens_per_image=16, image_token_index=image
    )
    model.set_attn_implementation(attention)
    ids, mask = padded_batch(80, [0, 9])
    ids[0, 30:46] = ids[1, 50:66] = image
    inputs = {
        "attention_mask": mask,
        "token_type_ids": (ids == image).long(),
        "pixel_values": torch.randn(2, 3, 32, 32),
    }

    def two_turns():
        cache = model(ids[:, :20], attention_mask=mask[:, :20], use_cache=True).cache
        return generate(model, ids, **inputs), generate(model, ids, cache=cache, **inputs)

    with torch.no_grad():
        expected = two_turns()
        kvpack.enable(model)
        with only_fused() as step:
            actual = two_turns()
    assert any(call.args[6] is not None for call in step.call_args_list)
    for pair in zip(actual, expected, strict=True):
        assert_same(*pair)


def test_a_draft_that_reads_the_targets_own_keys():
    model = tiny_model("gemma4_text")
    text = tiny_config(
        "gemma4_text", hidden_size_per_layer_input=0, vocab_size_per_layer_input=0, num_kv_shared_layers=4
    )
    draft = AutoModelForCausalLM.from_config(Gemma4AssistantConfig(text_config=text, backbone_hidden_size=64)).eval()
    draft.generation_config.num_assistant_tokens = 3
    expected = generate(model, token_ids(1, 150), 12, assistant_model=draft)
    kvpack.enable(model)
    assert_same(generate(model, token_ids(1, 150), 12, assistant_model=draft), expected)


@pytest.mark.parametrize(("model_type", "backend_is_fused"), [("bart", True), ("t5", False)])
def test_the_decoder_of_an_encoder_decoder(model_type, backend_is_fused):
    model = tiny_model(model_type, AutoModelForSeq2SeqLM, is_decoder=False)
    ids, mask = padded_batch(30, [0, 9])
    options = {"attention_mask": mask, "num_beams": 2, "decoder_start_token_id": 1}
    expected = generate(model, ids, **options)
    assert (kvpack.enable(model).backend != "torch") == backend_is_fused
    assert_same(actual := generate(model, ids, **options), expected)
    assert isinstance(actual.cache.self_attention_cache, kvpack.PackedCache)


def test_whisper():
    model = tiny_model(
        "whisper", AutoModelForSpeechSeq2Seq, max_source_positions=20, num_mel_bins=8, suppress_tokens=None
    )
    features, options = torch.randn(1, 8, 40), {"max_new_tokens": 6, "return_dict_in_generate": True}
    expected = model.generate(features, **options).sequences
    kvpack.enable(model)
    assert torch.equal(model.generate(features, **options).sequences, expected)


@torch.no_grad()
def test_each_layer_goes_to_the_device_of_its_keys():
    """The only second device that every machine has is the CPU under another index."""
    model, ids = tiny_model("llama"), token_ids(1, 200)
    kvpack.enable(model, "pack4")
    cache, expected = model(ids[:, :-1]).cache, model(ids[:, -1:], cache=model(ids[:, :-1]).cache).logits
    stores = cache.batch.model.stores
    before = dict(stores)
    stores[2].device = torch.device("cpu", 1)
    assert_close(model(ids[:, -1:], cache=cache).logits, expected)
    assert [(i, store.device) for i, store in stores.items() if store is not before[i]] == [(2, torch.device("cpu"))]


@pytest.mark.parametrize("inference", [False, True])
def test_what_is_moved_to_another_device_stays_lazy(inference):
    model, seen = tiny_model("llama"), []
    kvpack.enable(model)
    cache = kvpack.PackedCache(model.config)

    def move(module, args, kwargs):
        keys, _ = kvpack.PackedCache(model.config).update(*torch.ones(2, 1, 2, 9, 16), 0)
        mask = kwargs["attention_mask"]
        moved_keys, moved_mask = keys.to("meta"), mask.to("meta", non_blocking=True)
        assert keys.to(keys.device) is keys
        assert (moved_keys.source, moved_keys.source.states) == (keys.source, None)
        assert moved_mask.pattern == mask.pattern
        seen.extend([moved_keys.materialize().device.type, moved_mask.materialize().device.type])

    model.model.layers[1].register_forward_pre_hook(move, with_kwargs=True)
    with torch.inference_mode(inference):
        model(token_ids(1, 9), cache=cache)
    assert seen == ["meta", "meta"]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_layers_on_different_devices(tmp_path):
    pytest.importorskip("accelerate")
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    model, ids = tiny_model("llama"), token_ids(1, 200)
    for module, device in ((model.model.layers[3], "cuda"), (model.model.norm, "cpu")):
        add_hook_to_module(module.to(device), AlignDevicesHook(device, skip_keys=["cache"]))
    expected = generate(model, ids, num_beams=2)
    kvpack.enable(model)
    with only_fused():
        assert_same(actual := generate(model, ids, num_beams=2), expected)
    assert [layer.store.device.type for layer in actual.cache.layers] == ["cpu", "cpu", "cpu", "cuda"]


def scales_of(cache):
    return [layer.store.config.static_scales()[0][0].item() for layer in cache.layers]


@torch.no_grad()
def test_scales_reach_every_cache_used_on_the_model(tmp_path):
    def scales(unit):
        return {f"model.layers.{i}.self_attn.{x}_scale": torch.tensor(unit * (i + 1)) for i in range(4) for x in "kv"}

    tiny_model("llama").save_pretrained(tmp_path / "model")
    weights = tmp_path / "model" / "model.safetensors"
    save_file({k: v.clone() for k, v in load_file(weights).items()} | scales(0.25), weights, {"format": "pt"})
    save_file(scales(2.0), tmp_path / "scales.safetensors")
    model, ids = AutoModelForCausalLM.from_pretrained(tmp_path / "model"), token_ids(1, 9)

    def used(**options):
        return scales_of(model(ids, cache=kvpack.PackedCache(model.config, "fp8", **options)).cache)

    assert used() == [0.25, 0.5, 0.75, 1]
    assert used(quantization_param_path=tmp_path / "scales.safetensors") == [2, 4, 6, 8]
    kvpack.enable(model, "fp8")
    assert scales_of(generate(model, ids).cache) == used() == [0.25, 0.5, 0.75, 1]
    for enabled_as in ("fp8", "pack4"):
        kvpack.enable(model, enabled_as, quantization_param_path=tmp_path / "scales.safetensors")
        assert used() == [2, 4, 6, 8]


def test_a_checkpoints_own_rounding_is_off_while_enabled():
    quantization = pytest.importorskip("compressed_tensors.quantization")
    model, ids = tiny_model("llama"), token_ids(1, 30)
    exact = generate(model, ids)
    scheme = quantization.QuantizationArgs(num_bits=8, type="float", strategy="tensor", symmetric=True)
    quantization.apply_quantization_config(
        model, quantization.QuantizationConfig(config_groups={}, kv_cache_scheme=scheme)
    )
    for name, parameter in model.named_parameters():
        if name.endswith("_scale"):
            parameter.data.fill_(0.1)
    rounded = generate(model, ids)
    assert not torch.allclose(rounded.logits[0], exact.logits[0], atol=1e-2)
    kvpack.enable(model, "float32")
    with only_fused():
        assert_same(generate(model, ids), exact)
    kvpack.disable(model)
    assert_same(generate(model, ids), rounded)


def test_a_format_that_ruins_the_model_is_reported_once(caplog):
    model = tiny_model("qwen2")
    with torch.no_grad():
        model.model.layers[1].self_attn.k_proj.bias[6:8] = 3000
    with caplog.at_level(logging.WARNING, "kvpack"):
        kvpack.enable(model, "fp8")
        assert "cannot hold" not in caplog.text
        for _ in range(2):
            generate(model, token_ids(1, 300), 2)
    assert caplog.text.count("cannot hold this model's keys and values in layer 1") == 1


@pytest.mark.real_model
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_a_real_model_recalls_from_its_packed_pages(name):
    source = open_model(name, dtype="float32", device="cpu")
    model, tokenizer = source.load(), source.tokenizer
    secret = "The password of the northern gate is"
    filler = " ".join(f"On day {day} the miller sold {day * 7 % 31} sacks of flour." for day in range(1, 20))
    ids = tokenizer(f"{secret} violet harbour lantern. {filler} {secret} violet", return_tensors="pt").input_ids
    expected = generate(model, ids, 3)
    assert "harbour lantern" in tokenizer.decode(expected.sequences[0, -3:])
    for kv_cache_dtype in ("auto", "pack4"):
        kvpack.enable(model, kv_cache_dtype)
        with only_fused():
            assert torch.equal(generate(model, ids, 3).sequences, expected.sequences)
