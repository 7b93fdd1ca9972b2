"""Rewrites planning/model/model_defaults.json from the installed transformers. Run it after upgrading transformers.

The planner cannot import transformers (that takes seconds), yet a config may leave out any value that is its class's
default. Only the declared defaults of the keys that shape the cache are copied.
"""

import dataclasses
import json
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from kvpack.planning.model import text_config

OTHER_KEYS = (
    *("kv_lora_rank", "qk_rope_head_dim", "v_head_dim", "index_topk", "indexer_budget", "num_experts_per_tok"),
    *("multi_query", "use_sliding_window", "max_window_layers", "sliding_window_pattern", "window_size"),
    *("global_attn_every_n_layers", "global_attention_every_n_layers", "local_attention", "attention_chunk_size"),
    *("no_rope_layer_interval", "attn_layer_period", "attn_layer_offset", "layer_group_size", "block_types"),
    *("num_kv_shared_layers", "attention_k_eq_v", "swa_num_attention_heads", "swa_num_key_value_heads"),
    *("swa_head_dim", "H_cycles", "L_cycles", "loop_layer_index_start", "loop_layer_index_end", "loop_num_passes"),
    *("n_input_layers", "n_output_layers", "n_recurrent_loops", "recurrent_kv_cache_mode"),
    *("index_head_dim", "max_position_embeddings"),
)
KEYS = {*(name for names in text_config.SYNONYMS for name in names), *OTHER_KEYS}
# These are filled in when the config is made, and do not depend on its other values.
MADE_LATER = ("cross_attention_layers",)


def defaults_of(config: Any, wrapped: bool) -> dict[str, Any]:
    declared = {field.name: field.default for field in dataclasses.fields(config) if field.name in KEYS}
    declared |= {name: getattr(config, name) for name in MADE_LATER if hasattr(config, name)}
    if config.model_type == "dots3_note_text":
        declared["sliding_window"] = config.sliding_window
    if config.model_type != "jetmoe":
        declared.pop("num_experts_per_tok", None)
    if not wrapped:  # a config at the top states its own
        declared.pop("max_position_embeddings", None)
    return {name.lower(): value for name, value in declared.items() if value not in (None, dataclasses.MISSING)}


def main() -> None:
    table: dict[str, dict[str, Any]] = {}
    for model_type in (
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    ):
        try:
            config = transformers.CONFIG_MAPPING[model_type]()
        except Exception as error:
            print(f"{model_type} has no default config: {type(error).__name__}")
            continue
        text = getattr(config, "text_config", None)
        if isinstance(text, transformers.PreTrainedConfig):
            table[model_type] = {"text_model_type": text.model_type}
            table[text.model_type] = defaults_of(text, wrapped=True)
        else:
            table.setdefault(model_type, defaults_of(config, wrapped=False))
    lines = [f"{json.dumps(name)}: {json.dumps(table[name], sort_keys=True)}" for name in sorted(table) if table[name]]
    Path(text_config.__file__).with_name("model_defaults.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
