"""A model's weight matrices and their sizes, from its config alone. Norms and biases are too small to count."""

from collections.abc import Iterator
from typing import NamedTuple

from kvpack.planning.model.geometry import ModelGeometry, layer_config
from kvpack.planning.model.layers import LayerGeometry
from kvpack.planning.model.section import Section, as_number
from kvpack.planning.model.text_config import (
    EXPERT_SIZE,
    EXPERTS,
    HIDDEN_SIZE,
    LAYERS,
    MLP_SIZE,
    nested_configs,
    text_config,
)

_DENSE_MLP_SIZE = ("intermediate_size_mlp", "dense_intermediate_size", "prefix_dense_intermediate_size")
_SHARED_EXPERTS = ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts", "num_shared_expert")
_SHARED_SIZE = ("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", "shared_intermediate_size")
_DENSE_LAYERS = ("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index", "n_dense_first_layers")
_EXPERT_PERIOD = ("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval", "expert_layer_period")
_TOWERS = ("vision_config", "audio_config", "vision_encoder")
#: Their MLP has no gate, although their activation does not show it.
_UNGATED = (
    "apertus",
    "apertus1p5_text",
    "arcee",
    "bloom",
    "ergo",
    "falcon",
    "rwkv",
    "mpt",
    "ctrl",
    "nanochat",
    "openai-gpt",
    "xlm",
)
_GATED = ("gemma", "recurrent_gemma", "vaultgemma", "bitnet", "modernbert", "zamba", "cpmant")
_GATED_ATTENTION = ("qwen3_next", "qwen3_5", "qwen4", "dory", "hrm_text")
#: Their config states the gate and the projection beside it as one width.
_FUSED_GATE = ("moshi", "recurrent_gemma")


class Matrix(NamedTuple):
    #: As in a checkpoint, from "layers." on.
    name: str
    size: int
    #: Weight quantization may apply to it.
    linear: bool = True


def matrices(config: Section, geometry: ModelGeometry) -> Iterator[Matrix]:
    text = text_config(config)
    text = text.merged({**text.child("ffn_config").values, **text.child("moe").values})
    hidden = text.count(*HIDDEN_SIZE) or 0
    vocabulary = text.count("vocab_size", "padded_vocab_size") or 0
    yield Matrix("embed_tokens", vocabulary * hidden, linear=False)
    if not (config if config.find("tie_word_embeddings") else text).flag("tie_word_embeddings"):
        yield Matrix("lm_head", vocabulary * hidden)
    if width := text.count("hidden_size_per_layer_input", minimum=0):
        rows = (text.count("vocab_size_per_layer_input") or vocabulary) + 3 * hidden
        yield Matrix("embed_tokens_per_layer", rows * width * len(geometry.layers), linear=False)
    for part in nested_configs(config):
        yield from (Matrix(name, _tower_size(part.child(name)), linear=False) for name in _TOWERS)

    donor = next((layer for layer in geometry.layers if layer.cached), LayerGeometry("none"))
    shares_one_block = (text.word("model_type") or "").startswith("zamba")  # all its attention layers do
    for index, layer in enumerate(geometry.layers[: geometry.distinct_layers]):
        own, blocks = layer_config(text, index, layer.kind), {}
        if layer is donor or not shares_one_block:
            blocks = {"self_attn": _attention(own, layer, donor, hidden), "mlp": _mlp(own, index, layer, hidden)}
        if text.find("decoder_attention_heads", "num_decoder_attention_heads"):
            blocks["encoder_attn"] = blocks.get("self_attn", {})
        if index in geometry.recurrent_layers:
            unknown = (("in_proj", 4 * hidden * hidden),)
            blocks["linear_attn"] = dict(geometry.recurrence.projections if geometry.recurrence else unknown)
        for block, sizes in blocks.items():
            prefix = f"layers.{index}.{'mixer' if _has_one_block_a_layer(text) else block}"
            yield from (Matrix(f"{prefix}.{name}", size) for name, size in sizes.items() if size)


def _tower_size(tower: Section) -> int:
    width = tower.count("embed_dim", *HIDDEN_SIZE, "vt_hidden_size") or 0
    layers = tower.count("depth", "encoder_layers", *LAYERS, "vt_num_hidden_layers", minimum=0) or 0
    inner = tower.count("intermediate_size", "vt_intermediate_size", "encoder_ffn_dim") or 4 * width
    return layers * width * (4 * width + 2 * inner)


def _has_one_block_a_layer(text: Section) -> bool:
    return text.word("model_type") == "nemotron_h" or text.find("hybrid_override_pattern") is not None


def _attention(text: Section, layer: LayerGeometry, donor: LayerGeometry, hidden: int) -> dict[str, int]:
    """A layer that stores nothing has no sizes of its own, and is taken to be like `donor`."""
    if layer.kind in ("none", "recurrent"):
        return {}
    sizes = layer if layer.cached else donor
    heads = sizes.query_heads
    if sizes.latent:
        plain, values = (text.count(name, minimum=0) or 128 for name in ("qk_nope_head_dim", "v_head_dim"))
        queries, rank = heads * (plain + sizes.value_dim), text.count("q_lora_rank", minimum=0)
        return {
            **({"q_a_proj": hidden * rank, "q_b_proj": rank * queries} if rank else {"q_proj": hidden * queries}),
            "kv_a_proj_with_mqa": hidden * (sizes.key_dim + sizes.value_dim),
            "kv_b_proj": sizes.key_dim * heads * (plain + values),
            "o_proj": heads * values * hidden,
        }
    gated = text.flag("attn_output_gate") or (text.word("model_type") or "").startswith(_GATED_ATTENTION)
    kv_heads = 0 if layer.kind == "shared" else sizes.kv_heads
    if text.word("model_type") == "jetmoe":  # its queries and outputs are experts too
        heads = kv_heads * (text.count(*EXPERTS) or 1)
    return {
        "q_proj": hidden * heads * sizes.key_dim * (2 if gated else 1),
        "k_proj": hidden * kv_heads * sizes.key_dim,
        "v_proj": hidden * kv_heads * sizes.value_dim,
        "o_proj": heads * sizes.value_dim * hidden,
    }


def _mlp(text: Section, index: int, layer: LayerGeometry, hidden: int) -> dict[str, int]:
    model_type = text.word("model_type") or ""
    if "mamba" in model_type or (_has_one_block_a_layer(text) and layer.kind != "none"):
        return {}
    width = _mlp_width(text, index, hidden)
    widths = {"": text.count(*_DENSE_MLP_SIZE, minimum=0) or width}
    if index < len(searched := text.sequence("block_configs") or ()):
        mlp = Section({"block": searched[index]}, text.source).child("block").child("ffn")
        widths[""] = int(2 * min(max(0.0, as_number(mlp.get("ffn_mult"), default=0)), 64) * hidden / 3)
    elif (experts := text.count(*EXPERTS, minimum=0, layer=index) or 0) > 1 and _has_experts(text, index):
        expert = text.count(*EXPERT_SIZE, minimum=0, layer=index) or width
        count = text.count(*_SHARED_EXPERTS, minimum=0, layer=index) or int(model_type.startswith("llama4"))
        shared = text.count(*_SHARED_SIZE, minimum=0) or count * expert
        beside = widths if text.flag("enable_moe_block") else {}
        widths = {**beside, "experts.0.": experts * expert, "shared_expert.": shared}  # one expert stands for all
    elif layer.kind == "shared" and text.flag("use_double_wide_mlp"):
        widths[""] *= 2
    names = ("gate_proj", "up_proj", "down_proj") if _is_gated(text, model_type) else ("up_proj", "down_proj")
    return {f"{part}{name}": hidden * size for part, size in widths.items() for name in names}


def _mlp_width(text: Section, index: int, hidden: int) -> int:
    width = text.count(*MLP_SIZE, minimum=0, layer=index) or 4 * hidden
    if text.flag("block_auto_adjust_ff_dim") or text.word("model_type") == "xlstm":
        return 2 * width // 3
    return width // 2 if text.word("model_type") in _FUSED_GATE else width


def _is_gated(text: Section, model_type: str) -> bool:
    activation = text.word("mlp_hidden_act", "hidden_act", "activation_function", "hidden_activation") or "silu"
    return model_type.startswith(_GATED) or (model_type not in _UNGATED and not activation.startswith(("gelu", "relu")))


def _has_experts(text: Section, index: int) -> bool:
    by_layer = ("hybrid_override_pattern", "mlp_layer_types", "moe_layer_freq")
    for kinds in map(text.get, ("layers_block_type",) * _has_one_block_a_layer(text) + by_layer):
        if isinstance(kinds, str | list) and index < len(kinds):
            return str(kinds[index]).lower() in ("e", "moe", "sparse", "1")
    if text.flag("is_moe") is False:
        return False
    if index < (text.count(*_DENSE_LAYERS, minimum=0) or 0) or index in (text.counts("mlp_only_layers") or ()):
        return False
    period = text.count(*_EXPERT_PERIOD) or (2 if text.word("model_type") == "longcat_flash" else 1)
    offset = text.count("expert_layer_offset", minimum=0)
    return index % period == (period - 1 if offset is None else offset)
