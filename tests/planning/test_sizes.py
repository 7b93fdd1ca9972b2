"""What a cache holds beside keys and values, and the size of quantized weights."""

import pytest
import torch
import transformers
from support.configs import LLAMA, MLA, llama, write_checkpoint

import kvpack
from kvpack.planning import geometry_of

TINY = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "pad_token_id": 0}
ATTENTION = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
MAMBA2 = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_chunk_size": 4}
HYBRIDS = {
    "qwen3_5_text": ATTENTION | {"layer_types": ["linear_attention", "full_attention"], "linear_value_head_dim": 16},
    "lfm2": ATTENTION | {"layer_types": ["conv", "full_attention"]},
    "bamba": ATTENTION | MAMBA2 | {"attn_layer_indices": [1]},
    "falcon_h1": ATTENTION | MAMBA2 | {"mamba_d_ssm": 128},
    "jamba": ATTENTION | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "use_mamba_kernels": False},
    "mamba": {},
}


def cache_bytes(config, name="auto", engine="kvpack", devices="H100", **options):
    plan = kvpack.plan(config, devices, name, engine, log=False, **{"context": 64, "weights": 1, **options})
    return plan.comparison.row(plan.kv_cache_dtype).cache_bytes


def tensor_bytes(value):
    if isinstance(value, torch.Tensor):
        return value.nbytes if value.ndim > 1 else 0
    return sum(
        map(tensor_bytes, value.values() if isinstance(value, dict) else value if isinstance(value, list) else ())
    )


@pytest.mark.parametrize("model_type", HYBRIDS)
def test_a_hybrid_s_size_is_what_transformers_holds(model_type):
    config = transformers.AutoConfig.for_model(model_type, **TINY, **HYBRIDS[model_type])
    cache = transformers.DynamicCache(config=config)
    with torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        model(torch.zeros(3, 64, dtype=torch.long), cache=cache, use_cache=True)
    assert cache_bytes(config, dtype="float32", batch=3) == sum(tensor_bytes(vars(layer)) for layer in cache.layers)


def test_sizes_that_cannot_be_told_are_warnings():
    for unknown in (llama(layer_types=["linear_attention", "full_attention"] * 2), llama(index_topk=64)):
        assert "not counted" in kvpack.plan(unknown, "H100").warnings[0]


@pytest.mark.parametrize(
    ("engine", "devices", "name", "per_layer"),
    [
        ("sglang", "H200", "fp8", 656 + 132),
        ("vllm", "H200", "fp8", 656 + 132),
        ("sglang", "MI300X", "fp8", 576 + 132),
        ("vllm", "H200", "auto", 1152 + 132),
        ("kvpack", "H200", "auto", 1152 + 256),
    ],
)
def test_sparse_attention_has_the_engine_s_rows_and_index(engine, devices, name, per_layer):
    config = {**MLA, "index_topk": 2048, "index_head_dim": 128}
    one, two = (cache_bytes(config, name, engine, devices, batch=batch) for batch in (1, 2))
    assert two - one == 64 * 4 * per_layer


def test_a_card_s_room_is_close_under_what_a_real_vllm_logged():
    """On two RTX 5090 at 0.92, Qwen3.8-27B-FP8 took 14.28 GiB on each and left 12.26 to the cache."""
    plan = kvpack.plan(LLAMA, "2x5090", engine="vllm", weights=int(2 * 14.28 * 2**30))
    assert 0.9 < plan.comparison.free_bytes / (2 * 12.26 * 2**30) <= 1


def test_a_server_s_sliding_layers_hold_more_than_their_window():
    mixed, job = (
        llama(sliding_window=128, layer_types=["full_attention"] + ["sliding_attention"] * 3),
        {"context": 2**20},
    )
    layer = cache_bytes(LLAMA, **job) / 4
    shares = [
        cache_bytes(mixed, engine=engine, **job) / layer for engine in ("kvpack", "vllm", "sglang", "transformers")
    ]
    assert shares == pytest.approx([1, 1 + 3 * 16384 / 2**20, 1 + 3 * 0.8, 4], rel=0.001)


def test_the_files_give_the_weights_only_when_all_are_there(tmp_path):
    def size():
        return kvpack.plan(tmp_path, "H100", compare=True).comparison.weights.size

    (write_checkpoint(tmp_path) / "model.safetensors.index.json").write_text('{"metadata": {"total_size": 9000}}')
    (tmp_path / "model-00001-of-00002.safetensors").write_bytes(bytes(2000))
    assert size() == 9000
    (tmp_path / "model-00002-of-00002.safetensors").write_bytes(bytes(3000))
    assert size() == 5000


def test_widths_by_head_are_sized_by_the_fullest_rank():
    widths, options = "pack8+8+8+8+2+2+2+2", {"context": 4096, "devices": "2xH100"}
    assert kvpack.plan(LLAMA, "H100", widths).bytes_per_token == kvpack.plan(LLAMA, "H100", "pack5").bytes_per_token
    assert cache_bytes(LLAMA, widths, **options) == cache_bytes(LLAMA, "mix5", **options)
    options["tensor_parallel_size"] = 2
    assert cache_bytes(LLAMA, widths, **options) == cache_bytes(LLAMA, "pack8", **options)


def group(bits, *targets, **more):
    return {"targets": list(targets or ["Linear"]), "weights": {"num_bits": bits, "type": "float", **more}}


SCHEMES = {
    "globs": (
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head", "model.layers.1.*", "*self_attn*"]},
        lambda name: 4.5 if "mlp" in name and "layers.1." not in name else 16,
    ),
    "expressions": (
        {
            "quant_method": "compressed-tensors",
            "config_groups": {"a": group(4)},
            "ignore": ["model.layers.0.self_attn", "model.layers.0.self_attn.q_proj", "re:.*experts.*down_proj$"],
        },
        lambda name: 16 if "0.self_attn.q" in name or "down_proj" in name or "lm_head" in name else 4.5,
    ),
    "names": (
        {"quant_method": "awq", "bits": 4, "group_size": 128, "modules_to_not_convert": ["down_proj"]},
        lambda name: 16 if "down_proj" in name or "lm_head" in name else 4 + 20 / 128,
    ),
}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_quantized_weights_follow_their_scheme_and_what_it_ignores(scheme):
    config = transformers.Qwen3MoeConfig(num_hidden_layers=3, num_experts=8, vocab_size=4096)
    with torch.device("meta"):
        model = transformers.Qwen3MoeForCausalLM(config)
    section, bits = SCHEMES[scheme]
    real = sum(
        weight.numel() * (16 if "embed" in name else bits(name)) / 8 for name, weight in model.named_parameters()
    )
    plan = kvpack.plan(config.to_dict() | {"quantization_config": section}, "H100", compare=True)
    assert plan.comparison.weights.size == pytest.approx(real, rel=0.01)


@pytest.mark.parametrize("pattern", ["re:(.*)*x", "re:" + ".*" * 30 + "x", "re:["])
def test_a_pattern_that_cannot_be_matched_leaves_the_weights_unknown(pattern):
    plan = kvpack.plan(llama(quantization_config={"quant_method": "fp8", "ignore": [pattern]}), "H100", context=64)
    assert plan.comparison.weights is None and "weights is unknown" in plan.warnings[0]


@pytest.mark.parametrize(("kind", "longest"), [("linear", 4000), ("yarn", 1000), ("llama3", 1000)])
def test_the_longest_context(kind, longest):
    config = llama(max_position_embeddings=1000, rope_scaling={"rope_type": kind, "factor": 4})
    assert geometry_of(config).max_context == longest


def test_a_wrapped_config_may_leave_its_longest_context_to_its_class():
    config = {"model_type": "gemma3", "text_config": {"hidden_size": 2560}}
    assert geometry_of(config).max_context == transformers.Gemma3TextConfig().max_position_embeddings
