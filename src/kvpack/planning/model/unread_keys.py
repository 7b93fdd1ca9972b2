"""The keys of a config that nothing read, and that may change what its cache holds or how it is attended to."""

import re
from collections.abc import Iterator

from kvpack.planning.model.section import Section
from kvpack.planning.model.text_config import class_defaults, nested_configs

#: Engines have code of their own for such keys, even under the name of an architecture that transformers knows.
_CHANGES_ANY_CACHE = (
    r"loop|recur|ut_step|spars|index|compress|latent|yoco|dual_chunk|kv_(shar|reuse)|shared?_kv"
    r"|(^|_)(cla|mla|nsa|dsa|moba)(_|$)|^attention_types$"
)
_MAY_CHANGE_CACHE = _CHANGES_ANY_CACHE + (
    r"|repeat|cycle|passes|iteration|layer|mixer|hybrid|block_(type|config|pattern)"
    r"|(attn|attention)_(type|pattern|mode|kind|config|every|interval)|window|swa|sliding|local|global|chunk|dilat"
    r"|shar|reuse|cross|(^|_)(kv|ssm)(_|$)|key_value|cache|memory|linear_at|lightning|mamba"
    r"|alibi|sink|relative_|bidirectional|prefix_lm|differential"
)
#: These words belong to other parts of a model, to training or to other tools.
_ELSEWHERE = re.compile(
    r"moe|expert|mlp|ffn|feed_forward|rout|dense|rope|rotary|norm|_eps|drop|init|lora_rank|token_(id|index)|vocab"
    r"|embed|vision|visual|image|video|audio|speech|talker|code2wav|projector|encoder|mtp|nextn|quant|compression_config"
    r"|loss|checkpoint|hidden_states|ignore_index|decoder_sparse_step|activation|label|task_|\.js_|generation_|auto_map"
    r"|resampler|perceiver|^vq_|compressor|gate_rank|(mask|unk|pad|bos|eos)_index"
    r"|_act$|kernels$|(?<!attn_)(?<!attention_)bias|^(mamba_)?chunk_size$"
    r"|^use_cache$|^cache_implementation$|^scale_attn|layer_scal|query_key_layer|^_"
)
_MOST_NAMED = 20


def unread_keys(config: Section, layers: int) -> tuple[str, ...]:
    """At any level. Call it after the geometry has been read."""
    chain = nested_configs(config)
    # A checkpoint that brings its own code may borrow the name of a known architecture.
    known = config.word("model_type") in class_defaults() and not any(part.find("auto_map") for part in chain)
    return tuple(dict.fromkeys(_suspects(config, known, layers)))[:_MOST_NAMED]


def _suspects(section: Section, known: bool, layers: int) -> Iterator[str]:
    for name, value in section.values.items():
        is_off = not value or str(value)[:6].lower() in ("false", "0")
        if is_off or _ELSEWHERE.search(name) or name == "per_layer_config":
            continue
        by_layer = isinstance(value, list | tuple) and len(value) == layers > 2 and name != "architectures"
        suspect = re.search(_CHANGES_ANY_CACHE, name) if known else by_layer or re.search(_MAY_CHANGE_CACHE, name)
        if suspect and name not in section.asked:
            yield name
        else:
            yield from _suspects(section.child(name), known, layers)
