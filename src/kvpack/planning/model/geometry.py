"""The size of each layer's keys and values, from a config alone."""

import re
from contextlib import suppress
from typing import Any

from kvpack.planning.model.checkpoint import Checkpoint, ModelLike, read_checkpoint
from kvpack.planning.model.gguf_geometry import gguf_geometry
from kvpack.planning.model.layer_kinds import check_layer_limit, layer_kinds, recurrent_layers, unknown_shape
from kvpack.planning.model.layers import LayerGeometry, LayerKind, ModelGeometry
from kvpack.planning.model.recurrent import read_recurrence
from kvpack.planning.model.section import Section, as_number
from kvpack.planning.model.text_config import HEAD_DIM, HIDDEN_SIZE, KV_HEADS, LAYERS, QUERY_HEADS, WINDOW, text_config
from kvpack.planning.model.unread_keys import unread_keys
from kvpack.plumbing.text import quoted

_NOT_KEYS_AND_VALUES = {
    "reformer": "Reformer caches hidden states, not keys and values",
    "xlnet": "XLNet caches hidden states, not keys and values",
    "blt": "BLT caches bytes and patches at a ratio that depends on the text",
    "deepseek_v4": "DeepSeek-V4 merges tokens into compressed entries, which kvpack does not model",
}
#: Their softmax has a learned extra logit, which narrows the choice of backends. No config key says so.
_SINK_FAMILIES = ("gpt_oss", "flint", "granite_swa", "granitemoe_swa", "hy_v4", "mimo_v2_flash")
_SINK_FLAGS = ("add_swa_attention_sink_bias", "add_full_attention_sink_bias", "attention_sinks", "learnable_sink")
_ALIBI_FAMILIES = ("bloom", "mpt", "jais", "refact", "gpt_refact")
_PER_LAYER_SIZES = ("num_attention_heads", "num_key_value_heads", "head_dim", "v_head_dim", "kv_lora_rank")
_CONTEXT = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_sequence_length")
# What sliding layers have where the config does not say.
_DOTS3_SLIDING = {"num_attention_heads": 64, "kv_lora_rank": 1024, "head_dim": 256, "qk_nope_head_dim": 192}


def geometry_of(model: ModelLike, revision: str | None = None) -> ModelGeometry:
    """What each layer of a model stores, whatever the devices and the format."""
    return read_geometry(read_checkpoint(model, revision))


def read_geometry(checkpoint: Checkpoint) -> ModelGeometry:
    config = checkpoint.config
    if checkpoint.gguf:
        return gguf_geometry(config, checkpoint.gguf)
    text = text_config(config)
    model_type = text.word("model_type") or ""
    outer_type = config.word("model_type") or ""
    alias = "deepseek_v4" if text.get("compress_ratios") else model_type  # its copies go by other names
    if cause := _NOT_KEYS_AND_VALUES.get(alias) or _NOT_KEYS_AND_VALUES.get(outer_type):
        raise unknown_shape(text, cause)
    if outer_type.startswith("gemma4") and outer_type.endswith("assistant"):  # it reads its target model's cache
        text = text.merged({"num_kv_shared_layers": text.count("num_kv_shared_layers", minimum=0) or text.get(*LAYERS)})
    distinct = [_layer(_with_own_values(text, index), index, kind) for index, kind in enumerate(layer_kinds(text))]
    layers = _unrolled(text, distinct)
    stateful = recurrent_layers(text, [layer.kind for layer in layers])
    recurrence = read_recurrence(text) if stateful else None
    # However it is spelled, sparse attention needs a backend of its own.
    signs = [*(text.sequence("layer_types") or ()), text.find("sparse_attention_config")]
    sparse = bool(text.find("index_topk", "indexer_budget") or re.search("sparse|indexed", str(signs)))
    indexed, index_dim = _indexer(text, layers) if sparse else ((), 0)
    alibi = text.flag("alibi") or text.child("attn_config").flag("alibi") or model_type in _ALIBI_FAMILIES
    return ModelGeometry(
        model_type,
        tuple(layers),
        max_context=_max_context(text),
        sparse=sparse,
        position_bias=alibi or text.word("position_embedding_type") == "alibi",
        recurrent_layers=stateful,
        recurrence=recurrence,
        indexed_layers=indexed,
        index_dim=index_dim,
        image_prefix=outer_type in ("gemma3", "paligemma") or text.word("use_bidirectional_attention") == "vision",
        soft_cap=as_number(text.get("attn_logit_softcapping"), default=50 * (model_type == "gemma2")) > 0,
        encoder_decoder=bool(config.flag("is_encoder_decoder")),
        unread=unread_keys(config, len(distinct)),
    )


def _with_own_values(text: Section, index: int) -> Section:
    by_layer = text.child("per_layer_config")
    spellings = (str(index).zfill(digits) for digits in range(1, 5))
    return text.merged(by_layer.child(by_layer.find(*spellings) or "").values) if by_layer.values else text


def _max_context(text: Section) -> int | None:
    """The other kinds of rotary scaling are already counted in the stated length, and so are Gemma 3's."""
    rope = text.child(text.find("rope_parameters", "rope_scaling") or "")
    stretched = rope.word("rope_type", "type") in ("linear", "dynamic") and text.word("model_type") != "gemma3_text"
    factor = as_number(rope.get("factor"), default=1) if stretched else 1
    with suppress(ValueError):
        if stated := text.limit(*_CONTEXT):
            return int(stated * factor) if 1 <= factor < 2**20 else stated
    return None


def _indexer(text: Section, layers: list[LayerGeometry]) -> tuple[tuple[int, ...], int]:
    """The layers that keep keys for their indexer, and the width of one. Others reuse an earlier layer's choice."""
    with suppress(ValueError):
        text = text.merged(text.child("sparse_attention_config").values)
        text.asked.update(name for name in text.values if re.search("index|^sparse_|^use_sparse", name))
        width = text.count("index_head_dim", "indexer_head_dim", "sparse_index_dim") or 0
        width *= text.count("indexer_kv_heads") or 1
        reusing = {i for i, kind in enumerate(text.sequence("indexer_types") or ()) if str(kind).lower() == "shared"}
        return tuple(i for i, layer in enumerate(layers) if layer.kind == "full" and i not in reusing), width
    return (), 0


def _layer(text: Section, index: int, kind: LayerKind) -> LayerGeometry:
    if kind not in ("full", "sliding", "chunked"):
        return LayerGeometry(kind)
    block = _searched_block(text, index)
    if block.flag("no_op") or block.flag("replace_with_linear"):
        return LayerGeometry("none")
    window = block.limit("window_length") or _window(text, index, kind)
    kind = "full" if window is None else "chunked" if kind == "chunked" else "sliding"
    text = text.merged(_overrides(text, kind))
    model_type = text.word("model_type")
    sinks = model_type in _SINK_FAMILIES or any(text.get(name) is True for name in _SINK_FLAGS)

    query_heads = text.count(*QUERY_HEADS, layer=index)
    if model_type == "jetmoe":
        query_heads = (text.count(*KV_HEADS) or 0) * (text.count("num_experts_per_tok") or 1)
    if not query_heads:
        raise unknown_shape(text, "it gives no number of attention heads (num_attention_heads)")
    if rank := text.count("kv_lora_rank", minimum=0):
        rotary = text.count("qk_rope_head_dim", minimum=0)
        if not rotary:
            raise unknown_shape(text, "it has a latent (kv_lora_rank) but no qk_rope_head_dim")
        return LayerGeometry(kind, query_heads, 1, rank, rotary, window, latent=True, sinks=sinks)

    group = block.count("n_heads_in_group")
    kv_heads = block.count("num_key_value_heads") or (query_heads // group if group else _kv_heads(text, index))
    kv_heads = query_heads if kv_heads is None else kv_heads
    if not kv_heads or query_heads % kv_heads or (group and query_heads % group):
        raise unknown_shape(
            text, f"{query_heads} attention heads cannot share {kv_heads} KV heads (num_key_value_heads)"
        )
    key_dim = _head_dim(text, index, query_heads)
    value_dim = text.count("v_head_dim", "value_head_dim", layer=index) or key_dim
    return LayerGeometry(kind, query_heads, kv_heads, key_dim, value_dim, window, sinks=sinks)


def _searched_block(text: Section, index: int) -> Section:
    """Models from an architecture search describe each layer's attention separately."""
    blocks = text.sequence("block_configs")
    if blocks and index >= len(blocks):
        raise unknown_shape(text, f"block_configs has no entry for layer {index}")
    block = Section({"block_configs": blocks[index] if blocks else {}}, text.source).section("block_configs")
    return (block or text).child("attention")


def _window(text: Section, index: int, kind: LayerKind) -> int | None:
    if kind == "chunked":
        return text.limit("attention_chunk_size")
    if kind == "full":
        return None
    if text.word("model_type") == "modernbert-decoder":
        return (text.limit("local_attention") or 0) // 2 or None
    return text.limit(*WINDOW, "window_size", layer=index)


def _overrides(text: Section, kind: LayerKind) -> dict[str, Any]:
    """The sizes that differ between a model's sliding layers and its full ones."""
    model_type = text.word("model_type") or ""
    if "per_layer_config" in text.values:
        return {}
    if kind == "full":
        sizes = {"head_dim": text.get("global_head_dim") or (512 if model_type.startswith("gemma4") else None)}
        if text.flag("attention_k_eq_v") is not False:
            sizes["num_key_value_heads"] = text.get("num_global_key_value_heads")
    else:
        sizes = {name: text.get(f"swa_{name}") for name in (*_PER_LAYER_SIZES, "qk_rope_head_dim")}
        if model_type == "mimo_v2_flash" and sizes["num_key_value_heads"] is None:
            sizes["num_key_value_heads"] = 2 * (text.count(*KV_HEADS) or 0)
        if model_type == "dots3_note_text":
            sizes = _DOTS3_SLIDING | {name: size for name, size in sizes.items() if size is not None}
    return {name: size for name, size in sizes.items() if size is not None}


def _kv_heads(text: Section, index: int) -> int | None:
    """None means as many as there are query heads."""
    if text.flag("multi_query_attention"):
        return text.count("multi_query_group_num") or 1
    if not text.flag("new_decoder_architecture") and text.flag("multi_query") and not text.find("n_head_kv"):
        return 1
    attention = text.child("attn_config")
    if attention.word("attn_type") == "multiquery_attention":
        return 1
    return attention.count("kv_n_heads") or text.count(*KV_HEADS, layer=index)


def _head_dim(text: Section, index: int, query_heads: int) -> int:
    hidden = text.count(*HIDDEN_SIZE)
    if text.word("model_type") in ("zamba", "zamba2"):  # attention sees the hidden state joined with the embedding
        stated, hidden = text.count("attention_head_dim"), hidden and 2 * hidden
    else:
        stated = text.count(*HEAD_DIM, layer=index)
    if stated:
        return stated
    if not hidden:
        raise unknown_shape(text, "it gives neither head_dim nor hidden_size")
    if hidden % query_heads:
        raise unknown_shape(
            text, f"it has no head_dim, and hidden_size {hidden} does not divide into {query_heads} heads"
        )
    return hidden // query_heads


def _unrolled(text: Section, layers: list[LayerGeometry]) -> list[LayerGeometry]:
    """A layer that runs several times keeps keys and values for each pass, in extra slots at the end of the cache."""
    looped, passes = layers, text.count("total_ut_steps", "loop_num", "num_loops") or 1
    if text.find("loop_num_passes"):
        loop = text.child("loop_config")
        start = loop.count("core_start") or text.count("loop_layer_index_start", minimum=0)
        looped = layers[start : loop.count("core_end") or text.count("loop_layer_index_end")]
        passes = loop.count("num_passes") or text.count("loop_num_passes") or 1
    elif text.find("n_recurrent_loops"):
        text.asked.add("n_recurrent_layers")  # it follows from the others
        start, after = (text.count(name, minimum=0) or 0 for name in ("n_input_layers", "n_output_layers"))
        if any(layer.kind == "none" for layer in layers):  # saved with each MLP as a layer of its own
            layers, start, after = layers[::2], start // 2, after // 2
        mode = text.word("recurrent_kv_cache_mode")
        if mode not in ("per_loop", "last_loop"):
            raise unknown_shape(text, f"kvpack does not know the recurrent_kv_cache_mode {quoted(mode)}")
        looped = layers[start : len(layers) - after]
        passes = (text.count("n_recurrent_loops") or 1) if mode == "per_loop" else 1
    check_layer_limit(text, len(layers) + len(looped) * (passes - 1))
    return layers + looped * (passes - 1)
