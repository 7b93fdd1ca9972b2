"""Fuzzing: every input gives a plan or a one-line ValueError, and the question agrees with the plan."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st
from support.configs import LLAMA, MLA, compressed, llama, modelopt

import kvpack
from kvpack.methods import CacheSpec
from kvpack.planning.model.text_config import SYNONYMS, class_defaults

quick = settings(derandomize=True, deadline=None, max_examples=300, database=None)

KEYS = sorted(
    {name for names in (*SYNONYMS, *class_defaults().values()) for name in names}
    | {"model_type", "text_config", "layer_types", "block_configs", "attention", "per_layer_config", "attn_config", "0"}
    | {"hybrid_override_pattern", "attn_layer_indices", "linear_attn_config", "no_rope_layers", "dtype", "loop_config"}
    | {"quantization_config", "quant_method", "kv_cache_scheme", "kv_cache_quant_algo", "kv_cache_quantized_layers"}
    | {"type", "num_bits", "strategy", "dynamic", "export", "kv_cache_group", "layer_quant_config", "config_groups"}
    | {
        "ignore",
        "targets",
        "weights",
        "quantized_layers",
        "group_size",
        "bits",
        "vision_config",
        "rope_scaling",
        "factor",
    }
    | {"mamba_d_state", "linear_num_value_heads", "linear_key_head_dim", "indexer_types", "auto_map", "moe_layer_freq"}
)
WORDS = ["FP8", "quark", "modelopt", "float", "gpt_neo", "zamba", "jetmoe", "full_attention", "M*", "MIXED_PRECISION"]
scalars = st.none() | st.booleans() | st.integers(-2, 9) | st.integers() | st.floats() | st.text(max_size=5)
values = st.recursive(
    scalars | st.sampled_from(WORDS),
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=4),
    max_leaves=8,
)
changes = st.dictionaries(st.sampled_from(KEYS), values, max_size=3)
sound_configs = st.sampled_from(
    [
        *(
            LLAMA,
            MLA,
            llama(head_dim=80),
            llama(head_dim=72),
            llama(model_type="gpt_oss"),
            llama(torch_dtype="float32"),
        ),
        *(modelopt(), modelopt("NVFP4"), modelopt("what"), compressed(), compressed(strategy="attn_head")),
    ]
)
fuzzed_configs = st.one_of(
    st.builds(lambda base, more: base | more, sound_configs, changes),
    st.builds(lambda kind, more: llama(model_type=kind) | more, st.sampled_from(sorted(class_defaults())), changes),
    st.builds(lambda more: modelopt(**more), changes),
    st.builds(lambda more: compressed(**more), changes),
)
cards = st.sampled_from(["cpu", "P40", "V100", "T4", "A100", "L40S", "H100", "B200", "sm_120", "gfx942", "gfx1100"])
sound_devices = st.lists(cards, min_size=1, max_size=3)
names = st.sampled_from([*kvpack.KV_CACHE_QUANT_REGISTRY, "FP8", "half"])
sound_dtypes = (
    st.just("auto") | names | st.builds("{}/{}".format, names, names) | st.builds("{},1-2:{}".format, names, names)
)
engines = st.sampled_from(["kvpack", "vllm", "sglang"])


def spliced(pieces):
    return st.lists(st.sampled_from(pieces) | st.text(max_size=2), max_size=7).map("".join)


def check(config, devices, name, engine, **options):
    supported = kvpack.is_kv_cache_dtype_supported(name, model=config, devices=devices, engine=engine, **options)
    try:
        plan = kvpack.plan(config, devices, name, engine, log=False, **options)
    except ValueError as error:
        assert not supported and str(error).isprintable()
        return None
    assert supported and all(reason.isprintable() for reason in plan.reasons)
    json.dumps(plan.to_dict(), allow_nan=False)
    return plan


@quick
@given(sound_configs, sound_devices, sound_dtypes, engines, st.sampled_from([None, 1, 2]), st.booleans())
def test_the_rules_hold_for_any_sound_input(config, devices, name, engine, tensor, lacks_flashinfer):
    options = {"tensor_parallel_size": tensor, "without": "flashinfer" if lacks_flashinfer else None}
    plan = check(config, devices, name, engine, **options)
    if plan is None:
        return
    if name != "auto":
        assert plan.kv_cache_dtype == CacheSpec.parse(name).name and not plan.cache_dtype_from_checkpoint
    elif plan.cache_dtype_from_checkpoint:
        assert plan.kv_cache_dtype == plan.checkpoint_directive
        assert not {"P40", "V100", "T4", "gfx1100"} & set(devices[:tensor])
    else:
        assert plan.kv_cache_dtype == plan.model_dtype
    again = kvpack.plan(config, devices, plan.kv_cache_dtype, engine, log=False, **options)
    assert (again.layers, again.engine_args) == (plan.layers, plan.engine_args)


@quick
@given(fuzzed_configs, st.sampled_from(["auto", "int8"]), engines)
def test_any_config(config, name, engine):
    if plan := check(config, "H100", name, engine):
        sized = kvpack.plan(config, "H100", name, engine, context=1000, weights=2**30, log=False)
        assert sized.layers == plan.layers and all(reason.isprintable() for reason in sized.reasons)
        assert sized.verdict.startswith(("Yes", "No", "Unknown")) and sized.verdict.isprintable()


@quick
@given(spliced(["2", "x", "V100", "sm_", "75", "gfx", "942", ",", " ", "GB", "RTX", "cpu", "-", "0", "."]))
def test_any_device_list(devices):
    check(LLAMA, devices, "auto", "kvpack")


@quick
@given(spliced(["pack4", "fp8", "auto", "/", ",", ":", "-", "0", "3", "99999", " ", "int8", ".json", "~"]) | scalars)
def test_any_kv_cache_dtype(name):
    if plan := check(LLAMA, "A100", name, "kvpack"):
        assert CacheSpec.parse(plan.kv_cache_dtype).name == plan.kv_cache_dtype
