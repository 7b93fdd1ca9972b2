import pytest
from support.configs import LLAMA, compressed, llama, modelopt, sidecar, write_checkpoint

import kvpack


def quantized(**section):
    return llama(quantization_config=section)


def quark(keys="fp8_e4m3", values="fp8_e4m3", group=("*k_proj", "*v_proj"), qscheme="per_tensor"):
    outputs = {"*k_proj": keys, "*v_proj": values}
    layers = {path: {"output_tensors": {"dtype": dtype, "qscheme": qscheme}} for path, dtype in outputs.items()}
    return quantized(quant_method="quark", export={"kv_cache_group": list(group)}, layer_quant_config=layers)


def layer_map(**algorithms):
    mapped = {f"model.layers.{name[1:]}.self_attn": {"quant_algo": value} for name, value in algorithms.items()}
    return modelopt("MIXED_PRECISION", kv_cache_quantized_layers=mapped | {"mtp.layers.0": {"quant_algo": "INT8"}})


@pytest.mark.parametrize(
    ("config", "directive"),
    [
        (modelopt("FP8"), "fp8_e4m3"),
        (modelopt(" nvfp4 "), "nvfp4"),
        (modelopt("FP8_K_NVFP4_V"), "fp8_e4m3/nvfp4"),
        (modelopt(None, kv_cache_scheme={"num_bits": 8, "type": "float"}), "fp8_e4m3"),
        (modelopt(None, kv_cache_scheme="NVFP4"), "nvfp4"),
        (quantized(**sidecar()), "fp8_e4m3"),
        (layer_map(l0="FP8", l1="NVFP4", l2="NVFP4"), "nvfp4,0:fp8_e4m3,3:bfloat16"),
        (layer_map(l0="FP8", l1="FP8", l2="FP8", l3="FP8", l4="NVFP4"), "fp8_e4m3"),
        (compressed(), "fp8_e4m3"),
        (compressed(strategy="attn_head"), "fp8_e4m3"),
        (compressed(dynamic=True), "fp8_e4m3"),
        (compressed(num_bits=4, strategy="tensor_group", group_size=16, dynamic="local"), "nvfp4"),
        (compressed(num_bits=4, strategy="group", group_size=32), "mxfp4"),
        (compressed(type="int", strategy="token", dynamic=True), "int8"),
        (llama(compression_config=compressed()["quantization_config"]), "fp8_e4m3"),
        ({"model_type": "llava", "text_config": compressed()}, "fp8_e4m3"),
        (quark(), "fp8_e4m3"),
        (quark(values="fp8_e5m2"), "fp8_e4m3/fp8_e5m2"),
        (quantized(quant_method="fp8", activation_scheme="static", kv_cache_scheme="static"), "fp8_e4m3"),
        (quantized(quant_method="fp8", kv_cache_quant_algo="FP8"), "fp8_e4m3"),
    ],
)
def test_a_directive_is_honoured(config, directive):
    plan = kvpack.plan(config, "H100")
    assert (plan.checkpoint_directive, plan.kv_cache_dtype) == (directive, directive)
    assert plan.cache_dtype_from_checkpoint


@pytest.mark.parametrize(
    "config",
    [
        LLAMA,
        llama(quantization_config=None, text_config=None, layer_types=None),
        *(modelopt(nothing, quant_algo="NVFP4") for nothing in (None, "", "none", "BF16", False)),
        *(quantized(quant_method=method, bits=4) for method in ("awq", "gptq", "fp8", "mxfp4", "bitsandbytes")),
        quantized(quant_method="compressed-tensors", kv_cache_scheme=None),
        quark(group=()),
    ],
)
def test_quantized_weights_are_no_directive(config):
    plan = kvpack.plan(config, "H100")
    assert (plan.checkpoint_directive, plan.kv_cache_dtype) == (None, "bfloat16")
    assert not plan.cache_dtype_from_checkpoint
    assert not plan.checkpoint.declares_scales


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (modelopt("NVFP4_AFFINE"), "nvfp4_affine"),
        (modelopt("INT8"), "int8"),
        (modelopt("MIXED_PRECISION"), "mixed_precision"),
        (layer_map(l0="FP8", l1="NVFP4_AFFINE"), "nvfp4_affine"),
        (compressed(type="int"), "int8"),
        (compressed(type="int", num_bits=4), "int4"),
        (compressed(symmetric=False), "fp8_e4m3"),
        (compressed(strategy="channel"), "fp8_e4m3"),
        (quark(qscheme="per_channel"), "fp8_e4m3"),
    ],
)
def test_a_known_directive_that_we_cannot_store_is_reported_and_ignored(config, name):
    plan = kvpack.plan(config, "H100")
    assert (plan.checkpoint_directive, plan.kv_cache_dtype) == (name, "bfloat16")
    assert not plan.cache_dtype_from_checkpoint
    assert name in plan.reasons[0] and "--kv-cache-dtype" in plan.reasons[0] and name in plan.rejected


@pytest.mark.parametrize("config", [modelopt("FP6_Banana"), layer_map(l0="FP8", l1="FP6_Banana")])
def test_an_unknown_directive_raises_under_auto_alone(config):
    with pytest.raises(ValueError, match=r"(?i)^Unknown KV cache quantization method: 'FP6_Banana'.*--kv-cache-dtype"):
        kvpack.plan(config, "H100")
    assert kvpack.plan(config, "H100", "bfloat16").kv_cache_dtype == "bfloat16"


@pytest.mark.parametrize(
    ("config", "in_sidecar", "directive", "disagree"),
    [
        (LLAMA, "FP8", "fp8_e4m3", False),
        (modelopt("FP8"), "fp8", "fp8_e4m3", False),
        (modelopt(None), "FP8", "fp8_e4m3", True),
        (modelopt("NVFP4"), "FP8", "nvfp4", True),
        (modelopt("FP8"), None, "fp8_e4m3", True),
        (modelopt(None), None, None, False),
    ],
)
def test_the_sidecar(tmp_path, config, in_sidecar, directive, disagree):
    folder = write_checkpoint(tmp_path, config, sidecar(in_sidecar))
    for model in (folder, str(folder / "config.json"), folder / "hf_quant_config.json"):
        plan = kvpack.plan(model, "H100")
        assert (plan.checkpoint_directive, plan.checkpoint.producer) == (directive, "modelopt")
        assert any("disagree" in reason for reason in plan.reasons) == disagree
