"""The keys of an unknown architecture's config that nothing read, and that may change what its cache holds."""

import re

from kvpack.planning.model.section import Section
from kvpack.planning.model.text_config import class_defaults

_MAY_CHANGE_CACHE = re.compile(
    r"loop|recur|repeat|cycle|passes|ut_step|iteration"
    r"|layer|mixer|hybrid|block_(type|config|pattern)|(attn|attention)_(type|pattern|mode|kind|config|every|interval)"
    r"|window|swa|sliding|local|global|chunk|dilat"
    r"|shar|(^|_)cla(_|$)|yoco|reuse|cross"
    r"|spars|index|compress|latent|(^|_)(kv|mla|nsa|dsa|moba|ssm)(_|$)|key_value|cache|memory|linear_at|lightning|mamba"
)
#: These words belong to other parts of a model, or to training.
_ELSEWHERE = re.compile(
    r"moe|expert|mlp|ffn|feed_forward|rout|dense|rope|rotary|norm|_eps|drop|init|bias|lora_rank|token_(id|index)|vocab"
    r"|embed|vision|visual|image|video|audio|encoder|mtp|nextn|quant|loss|checkpoint|hidden_states|ignore_index"
    r"|_act$|kernels$|^chunk_size$"
    r"|^use_cache$|^cache_implementation$|^scale_attn|layer_scal|query_key_layer|^_"
)
_MOST_NAMED = 20


def is_known(config: Section, text: Section) -> bool:
    """A checkpoint that brings its own code may borrow the name of a known architecture."""
    return text.word("model_type") in class_defaults() and not config.find("auto_map")


def unread_keys(text: Section, layers: int) -> list[str]:
    """Call it after the geometry has been read from `text`. A key that is off (false, zero, empty) changes nothing."""
    names = []
    for name, value in text.values.items():
        if name in text.asked or not value or str(value)[:6].lower() in ("false", "0") or _ELSEWHERE.search(name):
            continue
        has_one_for_each_layer = isinstance(value, list | tuple) and len(value) == layers > 2
        if (has_one_for_each_layer and name != "architectures") or _MAY_CHANGE_CACHE.search(name):
            names.append(name)
    return names[:_MOST_NAMED]
