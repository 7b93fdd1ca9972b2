"""A tiny random model of any architecture, made by shrinking its default config."""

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
    "moe_shared_expert_intermediate_size shared_experts_intermediate_size kv_lora_rank q_lora_rank",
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
_OVERRIDES = {}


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
    overrides = _OVERRIDES.get(config_class.model_type, {}) | overrides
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
    if "kv_lora_rank" in settings and "num_key_value_heads" in fields:
        settings["num_key_value_heads"] = settings["num_attention_heads"]
    if "is_decoder" in fields:
        settings["is_decoder"] = True
    return config_class(**settings | overrides)
