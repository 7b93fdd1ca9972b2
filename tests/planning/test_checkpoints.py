"""Where configs come from, the shapes of families that transformers lacks, and files that are broken."""

import json
import os
from types import SimpleNamespace

import pytest
from support.configs import LLAMA, llama, modelopt, sidecar, write_checkpoint

import kvpack
from kvpack.planning import geometry_of

BARE = {"num_hidden_layers": 4, "num_attention_heads": 16, "hidden_size": 1024}
SEARCHED = [{"attention": block} for block in ({"n_heads_in_group": 4}, {"no_op": True}, {"n_heads_in_group": 16})]


def shapes(config):
    layers = [layer.geometry for layer in kvpack.plan(config, "A100").layers]
    return " ".join(
        f"{g.kv_heads}x{g.key_dim}" + f"w{g.window}" * bool(g.window) if g.cached else g.kind for g in layers
    )


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "16x64 " * 4),
        ({"multi_query": True, "num_kv_heads": 16}, "1x64 " * 4),
        ({"multi_query": True, "new_decoder_architecture": True, "num_kv_heads": 8}, "8x64 " * 4),
        ({"multi_query": True, "n_head_kv": 2}, "2x64 " * 4),
        ({"multi_query_attention": True, "multi_query_group_num": 2, "kv_channels": 128}, "2x128 " * 4),
        ({"multi_query_attention": False, "multi_query_group_num": 1}, "16x64 " * 4),
        ({"attn_config": {"attn_type": "multiquery_attention"}}, "1x64 " * 4),
        ({"num_kv_heads": [2, 2, 4, 8]}, "2x64 2x64 4x64 8x64"),
        ({"num_hidden_layers": 3, "block_configs": SEARCHED}, "4x64 none 1x64"),
        ({"hybrid_override_pattern": "M*-E", "ssm_state_size": 16}, "recurrent 16x64 none none"),
        ({"attn_type_list": [0, 0, 0, 1]}, "recurrent recurrent recurrent 16x64"),
        ({"linear_attn_config": {"full_attn_layers": [1, 4]}}, "16x64 recurrent recurrent 16x64"),
        ({"attn_layer_indices": [1], "mamba_d_state": 16}, "recurrent 16x64 recurrent recurrent"),
        ({"use_cla": True, "cla_share_factor": 2}, "16x64 shared 16x64 shared"),
        ({"sliding_window": 8, "sliding_window_pattern": "LLLG"}, "16x64w8 16x64w8 16x64w8 16x64"),
        ({"sliding_window": [None, 8]}, "16x64 16x64w8 16x64 16x64w8"),
        ({"sliding_window": 8, "use_sliding_window": True, "max_window_layers": 3}, "16x64 16x64 16x64 16x64w8"),
        *[({"sliding_window": none}, "16x64 " * 4) for none in (None, 0, -1, float("inf"), {"__float__": "Infinity"})],
        ({"model_type": "mistral", "num_key_value_heads": None}, "16x64w4096 " * 4),
        ({"model_type": "mistral", "sliding_window": None}, "8x64 " * 4),
        ({"decoder_layers": 1, "decoder_attention_heads": 8}, "8x128"),
        ({"num_hidden_layers": 1, "total_ut_steps": 3}, "16x64 " * 3),
        ({"num_loops": 2}, "16x64 " * 8),
        ({"mixer_types": ["minicpm4", *["lightning-attn"] * 3]}, "16x64 recurrent recurrent recurrent"),
    ],
)
def test_shapes(changes, expected):
    for config in (BARE | changes, {"llm_config": BARE | changes}, {"thinker_config": {"text_config": BARE | changes}}):
        assert shapes(config) == expected.strip()


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({}, "no number of layers"),
        ({"model_type": "llama"}, "no number of layers"),
        (llama(num_attention_heads=None), "no number of attention heads"),
        (llama(hidden_size=None), "neither head_dim nor hidden_size"),
        (llama(hidden_size=100), "does not divide"),
        (llama(num_key_value_heads=5), "cannot share 5"),
        (llama(layer_types=["full_attention"]), "types of only 1"),
        (llama(layer_types=["telepathy"] * 4), "'telepathy'"),
        (llama(mamba_d_state=16), "does not say which layers attend"),
        (llama(kv_lora_rank=512), "no qk_rope_head_dim"),
        (llama(num_hidden_layers=10**9), "limit of 4096"),
        (llama(total_ut_steps=10**9), "limit of 4096"),
        *[(llama(head_dim=bad), "'head_dim' is") for bad in (0, -64, 64.5, True, "wide", float("nan"), 10**5000, {})],
        (llama(quantization_config="fp8"), "expected an object"),
        (modelopt(8), "expected a name"),
        (None, "must be a folder"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_shape_that_cannot_be_told_is_refused(config, cause):
    with pytest.raises(ValueError, match=cause):
        kvpack.plan(config, "A100")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_encodings(tmp_path, encoding):
    text = json.dumps(modelopt(base=llama(time_step_limit=[0, float("inf")], head_dim="128.0")), indent=2)
    (tmp_path / "config.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert kvpack.plan(tmp_path, "H100").layers == kvpack.plan(modelopt(), "H100").layers


@pytest.mark.parametrize("filename", ["config.json", "hf_quant_config.json"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b'{"model_type": "lla', "not valid JSON.*line 1"),
        (b"[1, 2]", "expected a JSON object"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 12\n", "Git LFS pointer"),
        (b"<!doctype html>", "web page"),
        (b"[" * 100_000, "limit of 64 levels"),
        (b'{"a":' * 70 + b"1" + b"}" * 70, "limit of 64 levels"),
        (b" " * (16 * 2**20 + 1), "limit of 16 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_broken_files(tmp_path, filename, content, cause):
    (write_checkpoint(tmp_path) / filename).write_bytes(content)
    with pytest.raises(ValueError, match=f"{filename}.*{cause}") as refusal:
        kvpack.plan(tmp_path, "A100")
    assert "\n" not in str(refusal.value)


def test_missing_files(tmp_path):
    for model, cause in [(tmp_path, "has no config.json"), (f"{tmp_path}/absent", "no such file"), (" ", "not valid")]:
        with pytest.raises(ValueError, match=cause):
            kvpack.plan(model, "A100")
    if hasattr(os, "mkfifo"):
        os.mkfifo(tmp_path / "config.json")
        with pytest.raises(ValueError, match="not a regular file"):
            kvpack.plan(tmp_path, "A100")


def test_a_checkpoint_s_code_is_never_run(tmp_path):
    write_checkpoint(tmp_path, llama(model_type="custom", auto_map={"AutoConfig": "custom.Config"}))
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert kvpack.plan(tmp_path, "A100").bytes_per_token == 16384
    assert not (tmp_path / "ran").exists()


def test_a_loaded_model_brings_its_dtype_devices_and_sidecar(tmp_path):
    import torch
    import transformers

    config = transformers.LlamaConfig(
        num_hidden_layers=2, num_attention_heads=2, hidden_size=32, intermediate_size=8, vocab_size=8
    )
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(sidecar("NVFP4_AFFINE")))
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(torch.bfloat16)
    plan = kvpack.plan(model)
    assert (plan.kv_cache_dtype, plan.checkpoint_directive, plan.devices) == ("bfloat16", "nvfp4_affine", ["cpu"])
    assert plan.checkpoint.folder == kvpack.plan(model.config, "cpu").checkpoint.folder == str(tmp_path)
    layer = kvpack.LayerCache("pack4", kv_heads=2, head_dim=16, dtype=torch.bfloat16)
    layer.append(*torch.zeros(2, 1, 2, 1, 16, dtype=torch.bfloat16))
    assert kvpack.plan(model, kv_cache_dtype="pack4").backend == layer.backend


def test_the_weights_give_the_dtype_that_the_config_lacks(tmp_path):
    import numpy
    from safetensors.numpy import save_file

    write_checkpoint(tmp_path, llama(torch_dtype=None))
    save_file({"weight": numpy.zeros(4096, numpy.float16)}, tmp_path / "model.safetensors")
    assert kvpack.plan(tmp_path, "cpu").model_dtype == "float16"


def test_any_object_with_attributes_is_a_config():
    assert kvpack.plan(SimpleNamespace(**LLAMA), "A100").bytes_per_token == 16384


def test_a_folder_in_mistral_s_layout(tmp_path):
    params = {"dim": 4096, "n_layers": 32, "hidden_dim": 14336, "n_heads": 32, "n_kv_heads": 8, "vocab_size": 32768}
    (tmp_path / "params.json").write_text(json.dumps(params))
    plan = kvpack.plan(tmp_path, "H100", engine="vllm", compare=True)
    assert (plan.bytes_per_token_16bit, plan.obstacle) == (32 * 2 * 8 * 128 * 2, None)
    assert plan.comparison.weights is None
    assert "--engine vllm" in kvpack.plan(tmp_path, "H100").obstacle
    assert kvpack.plan(write_checkpoint(tmp_path), "H100").bytes_per_token_16bit == 16384


@pytest.mark.parametrize(
    "unread",
    [
        {"recurrence_steps": 3},
        {"layer_schedule": "ABAB"},
        {"blocks": [1, 0, 1, 0]},
        {"local_span": 512},
        {"kv_sharing_factor": 2},
        {"sparse_config": {"topk": 64}},
        {"compress_ratio": 4},
    ],
)
def test_an_unknown_architecture_s_unread_keys_are_named(unread):
    harmless = {
        "rope_theta": 1e4,
        "n_shared_experts": 1,
        "use_cache": True,
        "use_sparse": False,
        "layer_norm_eps": 1e-5,
    }
    (key,) = unread
    (warning,) = kvpack.plan(llama(model_type="novel", **harmless, **unread), "H100").warnings
    assert f"did not read '{key}' in" in warning
    assert not kvpack.plan(llama(model_type="novel", sliding_window=64, num_loops=2, **harmless), "H100").warnings
    assert key in kvpack.plan(llama(auto_map={"AutoModel": "own.Model"}, **unread), "H100").warnings[0]


@pytest.mark.parametrize(
    ("config", "key"),
    [
        ({"model_type": "novel", "loop_settings": {"start": 1}, "text_config": LLAMA}, "loop_settings"),
        (llama(model_type="novel", extras={"deep": {"window_span": 4}}), "window_span"),
        (llama(model_type="novel", attn_config={"sink_tokens": 4}), "sink_tokens"),
        (llama(model_type="gpt_neo", attention_types=[[["global"], 4]]), "attention_types"),
        (llama(model_type="qwen2", dual_chunk_attention_config={"chunk_size": 64}), "dual_chunk_attention_config"),
    ],
)
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_key_that_was_not_read_leaves_no_confident_answer(config, key, engine):
    plan = kvpack.plan(config, "H100", engine=engine, weights=2**30, context=1000)
    assert plan.backend == "auto" and plan.verdict.startswith("Unknown") and key in plan.verdict
    with pytest.raises(ValueError, match=key):
        kvpack.plan(config, "H100", "pack4", engine)


def test_keys_of_other_tools_and_other_parts_raise_no_doubt():
    others = {
        "transformers.js_config": {"kv_cache_dtype": {"fp16": "float16"}},
        "vision_config": {"window_size": 112, "fullatt_block_indexes": [7]},
        "quantization_config": {"quant_method": "fp8", "sparsity_config": {"format": "dense"}},
    }
    assert not any(geometry_of(llama(model_type=name, **others)).unread for name in ("llama", "novel"))


@pytest.mark.parametrize(
    "changes",
    [
        {"sparse_attention_config": {"use_sparse_attention": True, "sparse_index_dim": 128}},
        {"layer_types": ["full_attention", "indexed_attention"] * 2},
        {"alibi": True},
        {"attn_config": {"alibi": True}},
        {"model_type": "bloom"},
    ],
)
def test_attention_that_the_kernels_lack_gets_no_pack_format_in_an_engine(changes):
    with pytest.raises(ValueError, match=r"sparse attention|ALiBi"):
        kvpack.plan(llama(**changes), "B200", "pack4", "vllm")


def test_compressed_entries_are_refused_under_any_name():
    with pytest.raises(ValueError, match="DeepSeek-V4"):
        geometry_of(llama(model_type="other", compress_ratios=[0, 4, 128, 4]))
