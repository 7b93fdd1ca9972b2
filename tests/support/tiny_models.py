"""A tiny random model of any architecture, made by shrinking its default config."""

import copy
import dataclasses
from itertools import cycle, islice

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig

VOCABULARY = 128
WINDOW = 24
LAYERS = 4
MAX_PARAMETERS = 30_000_000

_NAMES_BY_SIZE = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    WINDOW: "sliding_window sliding_window_size attention_chunk_size window_size attention_window_size",
    LAYERS: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_decoder_layers",
    1024: "max_position_embeddings n_positions n_ctx max_seq_len max_target_positions",
    64: "hidden_size d_model n_embd emb_dim embedding_size embedding_dim input_embedding_size output_embedding_size "
    "word_embed_proj_dim lru_width",
    48: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dff d_ff d_inner dim_ff "
    "intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size mlp_only_intermediate_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size shared_experts_intermediate_size kv_lora_rank q_lora_rank index_topk",
    16: "head_dim d_head d_kv dim_head kv_channels swa_head_dim qk_nope_head_dim qk_rope_head_dim v_head_dim "
    "linear_head_dim linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input index_head_dim "
    "indexer_head_dim mamba_chunk_size chunk_size query_pre_attn_scalar",
    8: "mamba_d_state state_size ssm_state_size rotary_dim laurel_rank hc_lowrank",
}
_SIZES = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}
_SIZES |= dict.fromkeys(
    [
        "num_attention_heads",
        "n_head",
        "n_heads",
        "num_heads",
        "attention_heads",
        "decoder_attention_heads",
        "encoder_attention_heads",
        "swa_num_attention_heads",
        "linear_num_value_heads",
        "linear_num_heads",
        "num_experts",
        "num_local_experts",
        "n_routed_experts",
        "moe_num_experts",
        "index_n_heads",
        "indexer_n_heads",
    ],
    4,
)
_SIZES |= dict.fromkeys(
    [
        "num_key_value_heads",
        "swa_num_key_value_heads",
        "linear_num_key_heads",
        "num_experts_per_tok",
        "num_experts_per_token",
        "moe_k",
        "moe_topk",
        "num_kv_shared_layers",
    ],
    2,
)
_SIZES |= dict.fromkeys(["n_group", "topk_group", "n_groups", "num_expert_group", "first_k_dense_replace"], 1)
_LAYER_LISTS = ("layer_types", "layers_block_type", "mlp_layer_types")
_SPREADS = ("initializer_range", "init_std")
# Ten times the usual spread, so that attention is far from uniform and a wrong score shows.
_SPREAD = 0.2

#: What the general rule gets wrong, by model type.
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16}
_PATCHED = {"hidden_size_global": 64}
_OVERRIDES = {
    "bamba": _MAMBA | {"attn_layer_indices": [1, 3]},
    "blt": {"encoder_hash_byte_group_vocab": 97},
    "blt_local_encoder": _PATCHED,
    "blt_local_decoder": _PATCHED,
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 4, "num_experts_per_tok": 2},
    "dots3_note": {
        "vision_config": {"adapter_in_dim": 64, "adapter_out_dim": 64},
        "audio_config": {"adapter_input_size": 64, "adapter_out_dim": 64, "downsample_hidden_size": 8},
    },
    "dots3_note_text": {
        f"swa_{name}": _SIZES[name]
        for name in ("num_attention_heads", "kv_lora_rank", "q_lora_rank", "qk_nope_head_dim", "v_head_dim")
    }
    | {"swa_num_key_value_heads": 4, "swa_head_dim": 32, "head_dim": 32},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 128},
    "gemma4_text": {"num_kv_shared_layers": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": _MAMBA | {"layer_types": ["linear_attention", "full_attention"] * 2},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 2, "index_layers": [1], "kv_source_layers": [0, 1, 2, 3], "index_topk": 32},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "minimax_m3_vl_text": {
        "layer_types": ["full_attention", "minimax_m3_sparse"] * 2,
        "index_n_heads": 2,
        "index_block_size": 8,
        "index_topk_blocks": 4,
    },
    "ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": {
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 32,
        "indexer_compress_ratio": 4,
    },
    "reformer": {"axial_pos_embds_dim": (16, 48), "axial_pos_shape": (32, 32), "attn_layers": ["local"] * 2},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_heads": 2, "num_blocks": LAYERS},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_config(model_type, **overrides):
    return _shrunk(CONFIG_MAPPING[model_type], overrides)


def tiny_model(model_type, auto_class=AutoModelForCausalLM, seed=0, **overrides):
    config = tiny_config(model_type, **overrides)
    with torch.device("meta"):
        if (count := auto_class.from_config(config).num_parameters()) > MAX_PARAMETERS:
            raise ValueError(f"it still has {count:,} parameters")
    torch.manual_seed(seed)
    model = auto_class.from_config(config, dtype=torch.float32).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point() and not parameter.any():  # gates, sinks and biases
                parameter.normal_(std=_SPREAD)
    if generation := getattr(model, "generation_config", None):
        generation.update(eos_token_id=None, pad_token_id=0, forced_eos_token_id=None, begin_suppress_tokens=None)
    return model


def token_ids(batch, tokens, seed=0):
    return torch.randint(8, VOCABULARY - 8, (batch, tokens), generator=torch.Generator().manual_seed(seed))


def _shrunk(config_class, overrides, default=None):
    overrides = copy.deepcopy(_OVERRIDES.get(config_class.model_type, {})) | overrides
    default = default or config_class()
    fields = {field.name: field for field in dataclasses.fields(config_class)}
    settings = {}
    for name, field in fields.items():
        value = vars(default).get(name)
        if isinstance(value, PreTrainedConfig):
            settings[name] = _shrunk(type(value), overrides.pop(name, {}), value)
        elif name in _SIZES and type(value) is int and value > 0 and field.default is not None:
            settings[name] = _SIZES[name]
        elif name in _SPREADS and value:
            settings[name] = _SPREAD
        elif name in _LAYER_LISTS and value:
            settings[name] = list(islice(cycle(dict.fromkeys(value)), LAYERS))
        elif name.endswith(("_token_id", "_token_index")) and value is not None:
            settings[name] = 0 if name == "pad_token_id" else 1 + len(settings) % 7
    if "num_key_value_heads" in fields:
        settings["num_key_value_heads"] = 4 if "kv_lora_rank" in settings else 2
    if "is_decoder" in fields:
        settings["is_decoder"] = True
    return config_class(**settings | overrides)
