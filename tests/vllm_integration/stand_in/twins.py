"""Tiny models with the structure of the families that are served, and random weights."""

import torch
import transformers

VOCABULARY = 256
#: Its heads divide by two.
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "head_dim": 64,
    "max_position_embeddings": 2048,
    "initializer_range": 0.12,  # large enough that attention decides the output
}
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
GATED_DELTA = {
    "num_hidden_layers": 4,
    "layer_types": [LINEAR, FULL] * 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": [SLIDING, FULL] * 2,
    "sliding_window": 100,
    "head_dim": 32,
    "global_head_dim": 64,
    "hidden_size_per_layer_input": 0,
    "tie_word_embeddings": False,
}
#: The name of each family's config, and what differs from `SIZES`.
FAMILIES = {
    "llama": ("Llama", {}),
    "qwen3": ("Qwen3", {}),
    "mistral": ("Mistral", {"sliding_window": 200}),
    "granite": ("GraniteSWA", {"layer_types": [SLIDING, FULL], "sliding_window": 100, "attention_multiplier": 1 / 8}),
    "gemma2": (
        "Gemma2",
        {
            "sliding_window": 40,
            "attn_logit_softcapping": 8.0,
            "query_pre_attn_scalar": 16,
            "attn_implementation": "eager",
        },
    ),
    "qwen3.5": ("Qwen3_5Text", GATED_DELTA | {"mtp_num_hidden_layers": 1}),
    "qwen3-next": (
        "Qwen3Next",
        GATED_DELTA | {"mlp_only_layers": [0, 1, 2], "num_experts": 2, "num_experts_per_tok": 1},
    ),
    "nemotron-h": (
        "NemotronH",
        {
            "num_hidden_layers": 5,
            "hybrid_override_pattern": "M*-M*",
            "mamba_num_heads": 4,
            "mamba_head_dim": 32,
            "n_groups": 2,
            "ssm_state_size": 32,
        },
    ),
    "gemma4": ("Gemma4Text", GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
    "gemma4-shared": ("Gemma4Text", GEMMA4 | {"num_kv_shared_layers": 2}),
    "deepseek": (
        "DeepseekV3",
        {"num_key_value_heads": 4, "first_k_dense_replace": 3, "q_lora_rank": 32, "kv_lora_rank": 128}
        | {"qk_nope_head_dim": 32, "qk_rope_head_dim": 32, "head_dim": 32, "v_head_dim": 32},
    ),
    "llama4": (
        "Llama4Text",
        {
            "attention_chunk_size": 128,
            "no_rope_layers": [1, 0],
            "intermediate_size_mlp": 128,
            "interleave_moe_layer_step": 3,
        },
    ),
}


def text_config(family, **changes):
    name, settings = FAMILIES[family]
    return getattr(transformers, f"{name}Config")(**SIZES | settings | changes)


def twin(folder, family="llama", **changes):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(text_config(family, **changes)).eval()
    rescale(model)
    model.save_pretrained(folder)
    return model


@torch.no_grad()
def rescale(model):
    """Gemma 4 does not scale its scores, so each query would see one key. Elsewhere attention would barely count."""
    for name, parameter in model.named_parameters():
        if model.config.model_type.startswith("gemma4") and name.endswith("q_norm.weight"):
            parameter *= 2 * len(parameter) ** -0.5
        if model.config.model_type.startswith(("qwen3_", "llama4")) and name.endswith("self_attn.o_proj.weight"):
            parameter *= 8
        if "expert" in name and "down_proj" in name:  # vLLM's kernels for experts are not built
            parameter.zero_()


def random_tokens(count):
    return torch.randint(8, VOCABULARY, (count,)).tolist()
