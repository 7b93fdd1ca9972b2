"""Tiny random models of the families that SGLang serves in kvpack's formats."""

import torch
from transformers import AutoModelForImageTextToText

from support.measuring import save_with_tokenizer
from support.tiny_models import tiny_config, tiny_model

SIZES = {"vocab_size": 256, "initializer_range": 0.12}
#: On a CPU, SGLang has no other rotary embedding for a latent.
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 512, "rope_theta": 1e4}
YARN |= {"beta_fast": 32.0, "beta_slow": 1.0}
LATENT = {"num_key_value_heads": 4, "first_k_dense_replace": 4, "moe_layer_freq": 1, "kv_lora_rank": 64}
LATENT |= {"qk_rope_head_dim": 32, "head_dim": 32, "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}
#: A window that reaches past the exact rows, into the pages.
WINDOWS = {"sliding_window": 150, "layer_types": ["sliding_attention", "full_attention"] * 2, "head_dim": 32}
GEMMA4 = WINDOWS | {"global_head_dim": 64, "hidden_size_per_layer_input": 0}
GATED_DELTA = {"layer_types": ["linear_attention", "full_attention"] * 2, "full_attention_interval": 2, "head_dim": 64}
SECTIONS = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [2, 3, 3]}
#: Otherwise the least error can send a token to another expert.
EVERY_EXPERT = {"num_experts_per_tok": 4}
SETTINGS = {
    "mistral": {"sliding_window": None},
    "gemma2": WINDOWS | {"attn_logit_softcapping": 2.0, "hidden_act": "gelu_pytorch_tanh"},
    "gemma3_text": WINDOWS,
    "gemma4_text": GEMMA4 | {"num_kv_shared_layers": 2},
    "gemma4": GEMMA4 | {"num_kv_shared_layers": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "gpt_oss": WINDOWS | {"rope_parameters": YARN | {"truncate": False}} | EVERY_EXPERT,
    "deepseek_v2": LATENT,
    "deepseek_v3": LATENT,
    "nemotron_h": {"layers_block_type": ["mamba", "attention", "mlp"] * 2, "head_dim": 32}
    | {"mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 8},
    "qwen3_next": GATED_DELTA | EVERY_EXPERT,
    "qwen3_5_text": GATED_DELTA,
    "qwen3_5_moe_text": GATED_DELTA | EVERY_EXPERT,
    "qwen3_5": GATED_DELTA | {"rope_parameters": SECTIONS | {"mrope_interleaved": True}},
}
#: As they are published, with the parts for images that go unused.
WITH_TOWERS = {
    "gemma4": {"vision_config": tiny_config("gemma4_vision")},
    "qwen3_5": {"vision_config": {"depth": 1, "out_hidden_size": 64}},
}


@torch.no_grad()
def saved(family, folder, **changes):
    settings = SIZES | SETTINGS.get(family, {}) | changes
    if family in WITH_TOWERS:
        marks = {f"{kind}_token_id": 256 + at for at, kind in enumerate(("image", "video", "audio"))}  # in no prompt
        model = tiny_model(family, AutoModelForImageTextToText, text_config=settings, **WITH_TOWERS[family], **marks)
    else:
        model = tiny_model(family, **settings)
    for name, parameter in model.named_parameters():
        if family.startswith("gemma4") and name.endswith("q_norm.weight"):  # unscaled, each query would see one key
            parameter *= len(parameter) ** -0.5
        if name.endswith("sinks"):  # SGLang holds them in bfloat16
            parameter.copy_((4 + parameter).bfloat16())
    return save_with_tokenizer(model, folder)
