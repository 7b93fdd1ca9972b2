"""The language model's part of a config, with the values that transformers would fill in."""

import json
import os
from functools import cache
from typing import Any

from kvpack.planning.model.section import Section

# Synonyms, best first. In an encoder-decoder, the plain names describe the encoder.
LAYERS = (
    *("decoder_layers", "num_decoder_layers", "num_hidden_layers"),
    *("n_layer", "n_layers", "num_layers", "num_transformer_layers"),
)
QUERY_HEADS = (
    *("decoder_attention_heads", "num_decoder_attention_heads", "num_attention_heads_per_layer"),
    *("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads", "num_query_heads"),
)
HIDDEN_SIZE = ("hidden_size", "n_embd", "n_embed", "d_model", "emb_dim", "model_dim", "dim")
KV_HEADS = (
    *("decoder_num_key_value_heads", "num_key_value_heads_per_layer", "num_key_value_heads", "num_kv_heads"),
    *("n_head_kv", "n_kv_heads", "kv_n_heads", "num_attention_groups", "num_query_groups"),
)
HEAD_DIM = ("attention_head_dim", "head_dim", "kv_channels", "d_kv", "dim_head", "d_head", "head_size")
WINDOW = ("sliding_window", "sliding_window_size", "attention_window_size", "interleaved_sliding_window")
SYNONYMS = (LAYERS, QUERY_HEADS, HIDDEN_SIZE, KV_HEADS, HEAD_DIM, WINDOW)

_WRAPPERS = (
    *("text_config", "llm_config", "language_config", "language_model_config", "text_model_config"),
    *("thinker_config", "decoder_config", "decoder"),
)
# For these, null is a choice ("no window", "as many as query heads"), and not an omission.
_NULL_IS_A_VALUE = ("sliding_window", "attention_chunk_size", "num_key_value_heads", "head_dim", "kv_lora_rank")


@cache
def class_defaults() -> dict[str, dict[str, Any]]:
    """By model type. `scripts/update_model_defaults.py` copies them from transformers' config classes."""
    with open(os.path.join(os.path.dirname(__file__), "model_defaults.json"), encoding="utf-8") as file:
        return json.load(file)


def nested_configs(config: Section) -> list[Section]:
    """The config itself, then each wrapped config down to the language model's."""
    chain = [config]
    while name := next((name for name in _WRAPPERS if chain[-1].child(name).values), None):
        chain.append(chain[-1].child(name))
    return chain


def text_config(config: Section) -> Section:
    chain = nested_configs(config)
    model_type = ""
    for section in chain:
        model_type = section.word("model_type") or model_type
        model_type = class_defaults().get(model_type, {}).get("text_model_type", model_type)
    text = chain[-1]
    if len(chain) > 1 and not text.find(*LAYERS) and config.find(*LAYERS) and model_type not in class_defaults():
        text = config  # the wrapped part is something else, such as an audio decoder

    filled = {"model_type": model_type}
    for name, value in class_defaults().get(model_type, {}).items():
        synonyms = next((names for names in SYNONYMS if name in names), (name,))
        # transformers leaves defaults out of a wrapped config only. At the top, a missing main size is damage.
        if text is config and synonyms in (LAYERS, QUERY_HEADS, HIDDEN_SIZE, ("max_position_embeddings",)):
            continue
        if not text.find(*synonyms) and not (name in _NULL_IS_A_VALUE and name in text.values):
            filled[name] = value
    return text.merged(filled)
