"""Which layers attend, and how far back. Configs say it with a list, a pattern, an interval, or by their family."""

import re
from collections.abc import Callable, Sequence
from itertools import cycle, islice
from typing import Any

from kvpack.methods.spec import MAX_LAYERS
from kvpack.planning.model.layers import LayerKind
from kvpack.planning.model.section import Section
from kvpack.planning.model.text_config import LAYERS, WINDOW
from kvpack.plumbing.text import quoted

_SPARSE = ("indexed", "deepseek_sparse", "qwen_sparse", "minimax_m3_sparse", "minicpm4")
_NAMES: dict[LayerKind, tuple[str, ...]] = {
    "full": ("full", "attention", "global", "hybrid", *_SPARSE),
    "sliding": ("sliding", "local", "hybrid_sliding", "sliding_window", "swa"),
    "chunked": ("chunked",),
    "recurrent": ("linear", "mamba", "mamba2", "conv", "recurrent", "lightning", "kda", "gated_deltanet", "ssm"),
    "cross": ("cross",),
    "none": ("mlp", "moe", "dummy"),
}
_KIND_OF = {name: kind for kind, names in _NAMES.items() for name in names}
_LETTERS: dict[str, LayerKind] = {"*": "full", "m": "recurrent", "-": "none", "e": "none"}
_KIND_LISTS = ("layer_types", "layers_block_type", "attention_layers", "mixer_types")
_ATTENTION_LISTS = ("attn_layer_indices", "attn_layer_idx", "full_attn_idxs", "hybrid_layer_ids")
_RECURRENT_FAMILIES = ("mamba", "falcon_mamba", "rwkv", "xlstm", "retnet")
_RECURRENT_SIGNS = ("mamba_", "ssm_", "linear_attn", "linear_conv_", "linear_num_", "state_size", "d_state")
_PERIODS = (
    *("sliding_window_pattern", "_sliding_window_pattern", "global_attn_every_n_layers"),
    *("global_attention_every_n_layers", "layer_switch"),
)
_WINDOW_RULES = (*_PERIODS, "max_window_layers", "use_sliding_window")

#: Families in which the last of every N layers is full and the others slide, unless the config gives another N.
_SLIDING_PERIOD = {
    **dict.fromkeys(("gemma2", "gpt_oss", "vaultgemma"), 2),
    **dict.fromkeys(("cohere2", "cohere2_moe", "exaone4", "exaone_moe", "olmo3", "dory"), 4),
    **dict.fromkeys(("gemma3n_text", "kolibri1", "kolibri1_1"), 5),
    **dict.fromkeys(("gemma3_text", "inkling_text", "inkling2_text", "inkling2_loop_text"), 6),
}
#: The same for families whose other layers are recurrent.
_RECURRENT_PERIOD = dict.fromkeys(("qwen3_next", "qwen3_5", "qwen4", "olmo_hybrid"), 4)

#: Families with an order of their own: (layer, layer count) -> whether that layer is full. The others slide.
_IS_FULL: dict[str, Callable[[int, int], bool]] = {
    **dict.fromkeys(("cwm", "granite_swa", "granitemoe_swa"), lambda i, count: i % 4 == 0),
    **dict.fromkeys(("gemma4_text", "gemma4_unified_text", "beam"), lambda i, count: i % 6 == 5 or i == count - 1),
    **dict.fromkeys(("laguna", "mellum", "cohere_compass_text", "zaya", "falcon_h1"), lambda i, count: True),
    "mimo_v2_flash": lambda i, count: i == 0 or i % 6 == 5,
    "flint": lambda i, count: i < 2 or i % 4 == 1 or i == count - 1,
    "dots3_note_text": lambda i, count: i < 2 or i % 4 == 1,
}
_CYCLES: dict[str, Sequence[LayerKind]] = {"minimax": ("full", "recurrent"), "gpt_neo": ("full", "sliding")}


def unknown_shape(text: Section, cause: str) -> ValueError:
    return ValueError(f"Cannot tell the shape of the KV cache from {text.source}: {cause}.")


def layer_kinds(text: Section) -> list[LayerKind]:
    count = _layer_count(text)
    kinds = _listed(text, count) or _hybrid(text, count) or _windowed(text, count)
    if len(kinds) < count:
        raise unknown_shape(text, f"it has {count} layers, but gives the types of only {len(kinds)}")
    kinds = kinds[:count]  # some lists go on to the layers that predict further tokens
    first_shared = count - (text.count("num_kv_shared_layers", minimum=0) or 0)
    if first_shared < 0:
        raise text.bad("num_kv_shared_layers", text.get("num_kv_shared_layers"), f"at most {count}")
    borrowers = {i for i, source in enumerate(text.counts("kv_source_layers") or ()) if source != i}
    if text.flag("use_cla"):
        borrowers |= {i for i in range(count) if i % (text.count("cla_share_factor") or 1)}
    cross = set(text.counts("cross_attention_layers") or ())
    return [
        "cross" if i in cross else "shared" if i >= first_shared or i in borrowers else kind
        for i, kind in enumerate(kinds)
    ]


def recurrent_layers(text: Section, kinds: Sequence[LayerKind]) -> tuple[int, ...]:
    """Those that keep a state. In a few families, the attention layers have a recurrent block too."""
    in_every_layer = text.word("model_type") in ("falcon_h1", "zamba", "zamba2")
    return tuple(index for index, kind in enumerate(kinds) if in_every_layer or kind == "recurrent")


def _layer_count(text: Section) -> int:
    model_type = text.word("model_type")
    if model_type == "longcat_flash" and text.find("num_layers"):
        count: int | None = 2 * (text.count("num_layers") or 0)  # two attention blocks in each
    elif model_type == "nemotron_h" and text.sequence("layers_block_type"):
        count = len(text.get("layers_block_type"))
    else:
        listed = text.word("hybrid_override_pattern") or text.sequence(*_KIND_LISTS, "block_configs")
        count = text.count(*LAYERS) or len(listed or ())
    if not count:
        raise unknown_shape(text, "it gives no number of layers (num_hidden_layers)")
    if model_type == "hrm_text" and not text.find("num_layers_per_stack"):
        count *= (text.count("h_cycles") or 1) * ((text.count("l_cycles") or 1) + 1)
    check_layer_limit(text, count)
    return count


def check_layer_limit(text: Section, count: int) -> None:
    if count > MAX_LAYERS:
        raise ValueError(f"The model in {text.source} has {count} layers, past the limit of {MAX_LAYERS}.")


def _kind_of(text: Section, name: Any) -> LayerKind:
    kind = _KIND_OF.get(re.sub(r"[-_](attention|attn)$", "", name.strip().lower())) if isinstance(name, str) else None
    if kind is None:
        raise unknown_shape(text, f"kvpack does not know what a layer of type {quoted(name)} stores")
    return kind


def _listed(text: Section, count: int) -> list[LayerKind] | None:
    if names := text.sequence(*_KIND_LISTS):
        text.asked.update((*WINDOW, *_WINDOW_RULES, "full_attention_interval", "attention_types"))
        return [_kind_of(text, name) for name in names[:count]]
    if pattern := text.word("hybrid_override_pattern"):
        return [_LETTERS.get(letter) or _kind_of(text, letter) for letter in pattern[:count]]
    if names := text.sequence("block_types", "_block_types"):  # Griffin's attention is always local
        kinds = (_kind_of(text, name) for name in islice(cycle(names), count))
        return ["sliding" if kind == "full" else kind for kind in kinds]
    if flags := text.counts("attn_type_list"):
        return ["full" if flag else "recurrent" for flag in flags]
    if flags := text.counts("hybrid_layer_pattern"):
        return ["sliding" if flag else "full" for flag in flags]
    if (local := text.counts("local_layer_ids")) is not None:
        return _mark(set(range(count)) - set(local), count, "sliding")
    return list(islice(cycle(_CYCLES.get(text.word("model_type") or "", ())), count)) or None


def _mark(full: Any, count: int, others: LayerKind) -> list[LayerKind]:
    chosen = set(full)
    return ["full" if i in chosen else others for i in range(count)]


def _hybrid(text: Section, count: int) -> list[LayerKind] | None:
    model_type = text.word("model_type") or ""
    if (listed := text.counts(*_ATTENTION_LISTS)) is not None:
        return _mark(listed, count, "recurrent")
    if listed := text.child("linear_attn_config").counts("full_attn_layers"):
        return _mark((number - 1 for number in listed), count, "recurrent")
    if period := text.count("attn_layer_period"):
        offset = text.count("attn_layer_offset", minimum=0) or 0
        full = [2, *range(3 + offset, count, period)] if model_type == "zamba" else range(offset, count, period)
        return _mark(full, count, "recurrent")
    by_family = next((period for family, period in _RECURRENT_PERIOD.items() if model_type.startswith(family)), None)
    if period := text.count("full_attention_interval", "layer_group_size") or by_family:
        full = range(period - 1, count, period)
        return _mark(full or ([count - 1] if model_type == "olmo_hybrid" else []), count, "recurrent")
    if model_type.startswith(_RECURRENT_FAMILIES) or model_type == "bamba":
        return ["recurrent"] * count
    signs = [name for name, value in text.values.items() if value is not None and name.startswith(_RECURRENT_SIGNS)]
    if (signs and model_type not in _IS_FULL) or model_type in ("lfm3", "lara_mini", "lfm2_moe"):
        raise unknown_shape(text, "it has recurrent layers, but does not say which layers attend (layer_types)")
    return None


def _windowed(text: Section, count: int) -> list[LayerKind]:
    model_type = text.word("model_type") or ""
    if text.limit("attention_chunk_size"):
        return ["chunked" if flag else "full" for flag in _has_rotary(text, count)]
    if model_type == "modernbert-decoder":
        return _mark(range(0, count, text.count(*_PERIODS) or 3), count, "sliding")
    if not text.find(*WINDOW) or text.flag("use_sliding_window") is False:
        text.asked.update(_WINDOW_RULES)  # without a window, these mean nothing
        return ["full"] * count
    if is_full := _IS_FULL.get(model_type):
        return _mark((i for i in range(count) if is_full(i, count)), count, "sliding")
    if (letters := text.word(*_PERIODS)) and set(letters) <= {"l", "g"}:
        return _mark((i for i in range(count) if letters[i % len(letters)] == "g"), count, "sliding")
    if period := text.count(*_PERIODS, minimum=0) or _SLIDING_PERIOD.get(model_type):
        return _mark(range(period - 1, count, period), count, "sliding")
    if model_type == "smollm3":
        return ["full" if flag else "sliding" for flag in _has_rotary(text, count)]
    first_sliding = text.count("max_window_layers", minimum=0) or 0
    if model_type == "qwen2_moe":
        return _mark((i for i in range(count) if i % 2 or i >= first_sliding), count, "sliding")
    return _mark(range(0 if model_type == "qwen3_moe" else min(first_sliding, count)), count, "sliding")


def _has_rotary(text: Section, count: int) -> list[int]:
    interval = text.count("no_rope_layer_interval") or 4
    return text.counts("no_rope_layers") or [(i + 1) % interval for i in range(count)]
