"""The caches that llama.cpp builds for a GGUF. They are not always the original's: it ignores some models' windows."""

from functools import partial

from kvpack.planning.model.gguf import Gguf
from kvpack.planning.model.layer_kinds import check_layer_limit, unknown_shape
from kvpack.planning.model.layers import LayerGeometry, LayerKind, ModelGeometry, Recurrence
from kvpack.planning.model.section import Section, as_number

#: Unless the file has a pattern, the last of every N layers is full and the others slide. Below zero, it is the first.
_SLIDING_PERIOD = {
    **dict.fromkeys(("gemma2", "gpt-oss"), 2),
    **dict.fromkeys(("afmoe", "cohere2", "exaone4", "exaone-moe", "limite", "llama4", "mellum", "muse-glimmer"), 4),
    **dict.fromkeys(("cohere2moe", "laguna", "smallthinker"), -4),
    **{"olmo2": 4, "gemma3n": 5, "ricursive": 5, "gemma3": 6, "plamo3": 8, "lfm2": 0},
}
#: The same for those whose other layers are recurrent.
_RECURRENT_PERIOD = {**dict.fromkeys(("qwen3next", "qwen35", "qwen35moe", "qwen4exp"), 4), "minimax-01": 8}
_RECURRENT = ("mamba", "mamba2", "rwkv6", "rwkv6qwen2", "rwkv7", "arwkv7")
#: Each of their layers both attends and keeps a state.
_PARALLEL_HYBRIDS = ("falcon-h1", "zaya1", "inkling2", "inkling2_loop")
#: Their indexer keeps more than one 16-bit key for each token.
_INDEX_ROWS = {"glm5-next": 3, "qwen4exp": 2, "minimax-m3": 2}
_POSITION_BIAS = ("bloom", "refact", "t5", "inkling2", "inkling2_loop")
_NO_CACHE = ("clip", "t5encoder", "dream", "llada", "llada-moe", "rnd1", "clef", "kokoro", "tiny-voca")
_DRAFTS = ("gemma4-assistant", "eagle3", "dflash")


def gguf_geometry(config: Section, file: Gguf) -> ModelGeometry:
    """`config` holds the header's keys without the architecture's prefix."""
    family = config.word("model_type") or ""
    if family in (*_NO_CACHE, *_DRAFTS) or "bert" in family or config.flag("attention.causal") is False:
        raise unknown_shape(config, f"a {family} file is an encoder, a projector or a draft, with no cache of its own")
    if family.startswith("deepseek4"):
        raise unknown_shape(config, "DeepSeek-V4 merges tokens into compressed entries, which kvpack does not model")
    count = _size(config, "block_count") - _size(config, "nextn_predict_layers")
    if count < 1:
        raise unknown_shape(config, "it gives no number of layers (block_count): it may be an adapter")
    check_layer_limit(config, count)
    sinks = any(name.endswith(("attn_sinks", "attn_sinks.weight")) for name in file.tensors)
    layers = [_layer(config, family, index, count, sinks) for index in range(count)]
    if family == "graniteswitch":  # its router attends too
        layers.append(LayerGeometry("full", 1, 1, layers[0].key_dim, layers[0].value_dim))
    looped = layers[_size(config, "loop.start") : _size(config, "loop.end") or None]
    passes = _size(config, "num_loops") or _size(config, "loop.count") or 1
    check_layer_limit(config, len(layers) + len(looped) * (passes - 1))
    layers += looped * (passes - 1)

    stateful = [i for i, layer in enumerate(layers) if layer.kind == "recurrent" or family in _PARALLEL_HYBRIDS]
    sparse = _size(config, "attention.indexer.top_k") > 0
    own_index = config.get("attention.indexer.types")
    indexed = [i for i, layer in enumerate(layers) if layer.kind in ("full", "shared") and _entry(own_index, i, True)]
    alibi = as_number(config.get("attention.max_alibi_bias"), default=0) > 0 or (family, count) == ("baichuan", 40)
    return ModelGeometry(
        family,
        tuple(layers),
        max_context=config.limit("context_length"),
        sparse=sparse,
        position_bias=alibi or family in _POSITION_BIAS,
        recurrent_layers=tuple(stateful),
        recurrence=_recurrence(config, family) if stateful else None,
        indexed_layers=tuple(indexed) if sparse else (),
        index_dim=_INDEX_ROWS.get(family, 1) * _size(config, "attention.indexer.key_length") if sparse else 0,
    )


def _size(config: Section, name: str) -> int:
    """The largest of any layer. llama.cpp itself writes a zero for each size that a model does not have."""
    return max(config.counts(name) or [0]) if isinstance(config.get(name), list) else config.count(name, minimum=0) or 0


def _entry(values: object, index: int, default: object) -> object:
    return values[index] if isinstance(values, list) and index < len(values) else default


def _layer(config: Section, family: str, index: int, count: int, sinks: bool) -> LayerGeometry:
    heads = config.count("attention.head_count", minimum=0, layer=index) or 0
    kv_heads = config.count("attention.head_count_kv", "attention.head_count", minimum=0, layer=index) or 0
    period = _size(config, "full_attention_interval") or _RECURRENT_PERIOD.get(family, 1)
    if family in _RECURRENT or _entry(config.get("attention.recurrent_layers"), index, (index + 1) % period):
        return LayerGeometry("recurrent")
    if family.startswith("nemotron_h") and config.count("feed_forward_length", minimum=0, layer=index):
        return LayerGeometry("none")
    if not kv_heads:
        return LayerGeometry("none" if family == "deci" else "recurrent")
    owners = 20 if family == "gemma3n" else count - _size(config, "attention.shared_kv_layers")
    if index >= owners or _entry(config.get("attention.kv_source_map"), index, index) != index:
        return LayerGeometry("shared")
    if not heads:
        raise unknown_shape(config, "it gives no number of attention heads (attention.head_count)")

    window = _window(config, family, index, count)
    kind: LayerKind = "full" if window is None else "chunked" if family == "llama4" else "sliding"

    def size(name: str) -> int:
        return (window and _size(config, f"attention.{name}_swa")) or _size(config, f"attention.{name}")

    usual = _size(config, "embedding_length") // heads
    key_dim, value_dim = size("key_length") or usual, size("value_length") or usual
    if not key_dim:
        raise unknown_shape(config, "it gives neither attention.key_length nor embedding_length")
    # Files from before llama.cpp had MLA lack this key, and get whole keys and values.
    if size("key_length_mla") and (rank := size("kv_lora_rank")) and rank <= key_dim:
        return LayerGeometry(kind, heads, 1, rank, key_dim - rank, window, latent=True, sinks=sinks)
    return LayerGeometry(kind, heads, kv_heads, key_dim, value_dim, window, sinks=sinks)


def _window(config: Section, family: str, index: int, count: int) -> int | None:
    window = config.count("attention.sliding_window", minimum=0)
    if family == "llama4":
        window = 0 if window == 0 else 8192
    elif family == "exaone4" and count != 64:
        window = 0
    elif (family in ("gemma2", "exaone4") and window is None) or (family == "smallthinker" and window):
        window = 4096
    pattern = config.get("attention.sliding_window_pattern")
    if isinstance(pattern, list) or family not in _SLIDING_PERIOD:
        slides = _entry(pattern, index, False)
    else:
        usual, stated = _SLIDING_PERIOD[family], config.count("attention.sliding_window_pattern", minimum=0)
        period = abs(usual) if stated is None else stated
        slides = not period or (index + (usual > 0)) % period
    return window if window and slides else None


def _recurrence(config: Section, family: str) -> Recurrence | None:
    """llama.cpp keeps all of it in float32."""

    size = partial(_size, config)
    width, heads, history = size("embedding_length"), size("attention.head_count"), (size("ssm.conv_kernel") or 4) - 1
    inner, state = size("ssm.inner_size"), size("ssm.state_size")
    if head := size("wkv.head_size"):
        values = width * ((size("token_shift_count") or 2) + head)
    elif family.startswith("lfm"):
        values = width * (size("shortconv.l_cache") - 1)
    elif head := size("kda.head_dim"):
        values = heads * head * (3 * history + head)
    elif family == "minimax-01":
        values = heads * (size("attention.key_length") or width // max(heads, 1)) ** 2
    else:
        values = history * (inner + 2 * size("ssm.group_count") * state) + inner * state
    return Recurrence(0, values) if values > 0 else None
