"""Which settings of a config made a cache's keys and values, so that a saved cache is used only where it is valid.

Every setting counts unless it is known to be harmless, so a new architecture is covered without a change here. A config
cannot tell two sets of weights apart; `dtype` and `quantization_config` count as part of the weights.
"""

from __future__ import annotations

import copy
import dataclasses
import json
import math
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import transformers
from transformers import PreTrainedConfig

from kvpack.plumbing.text import one_line, quoted

_HARMLESS = re.compile(
    r"""
    _.* | transformers.* | .*_version | unsloth.* | architectures | auto_map | custom_pipelines | tokenizer_class
    # how the weights are stored and loaded
    | dtype | torch_dtype | quantization_config | compression_config | tie_word_embeddings
    | pretraining_tp | ep_size | .*_(tp|pp|ep|fsdp)_plan | attn_implementation | use_mamba_kernels | use_mambapy
    # training
    | .*(dropout|dropout_prob|dropout_rate|pdrop|layerdrop) | initializer_(range|factor) | init_std
    | gradient_checkpointing | router_(aux|z)_loss_coef | router_jitter_noise | loss_type
    # what follows the last layer
    | final_logit_softcapping | logit_scale | num_logits_to_keep | summary_.*
    | id2label | label2id | num_labels | problem_type | finetuning_task | task_specific_params
    # what a call returns, and how tokens are chosen
    | use_cache | cache_implementation | return_dict | output_(attentions|hidden_states|router_logits|past)
    | is_decoder | is_encoder_decoder | chunk_size_feed_forward
    | (pad|bos|eos|sep|forced_bos|forced_eos|decoder_start)_token_id
    """,
    re.VERBOSE,
)
# The other kinds of rotary embedding derive their frequencies from the length.
_ROPE_OF_ANY_LENGTH = ("default", "linear", "llama3")
#: The settings around the text model, such as a vision tower's. They count only where both configs have them.
_WRAPPER = "_wrapper"
#: In each config, the fields that were at their defaults. Another transformers may have dropped those.
_DEFAULTS = "_defaults"
_WRITER = "_transformers"


class _Difference(NamedTuple):
    name: str
    saved: Any
    present: Any

    @property
    def is_of_numbers(self) -> bool:
        return isinstance(self.saved, int | float) and isinstance(self.present, int | float)


def settings_of(config: PreTrainedConfig) -> dict[str, Any]:
    """JSON values, for `check_settings`."""
    text = _text_config(config)
    settings = _own_settings(text) | {_WRITER: transformers.__version__}
    if text is not config:
        around = _own_settings(config)
        settings[_WRAPPER] = {name: value for name, value in around.items() if vars(config).get(name) is not text}
    return settings


def check_settings(saved: Mapping[str, Any], config: PreTrainedConfig) -> None:
    """Raise a ValueError that names the first difference from `settings_of` the config that made a cache."""
    if not isinstance(saved, Mapping) or not isinstance(saved.get(_WRAPPER, {}), Mapping):
        raise ValueError("it is corrupted: the settings of its model are not a JSON object")
    present = settings_of(config)
    other_version = saved.get(_WRITER) != present[_WRITER]
    _check(saved, present, _text_config(config), other_version)
    if _WRAPPER in saved and _WRAPPER in present:
        _check(saved[_WRAPPER], present[_WRAPPER], config, other_version)


def _text_config(config: PreTrainedConfig) -> PreTrainedConfig:
    """For a flat config such as Bart's, transformers makes a renamed copy, which a causal model's own config lacks."""
    text = config.get_text_config(decoder=True)
    return text if any(part is text for part in vars(config).values()) else config


def _check(saved: Mapping[str, Any], present: Mapping[str, Any], config: PreTrainedConfig, other_version: bool) -> None:
    differences = sorted(_differences(saved, present), key=lambda each: each.name != "model_type")
    # Sizes must agree before a config is built from them, since a damaged file could claim any.
    if (
        other_version
        and differences
        and not any(each.is_of_numbers or each.name == "model_type" for each in differences)
    ):
        respelled = _as_read_today(saved, config)
        if respelled is not None:
            own = {name: value for name, value in respelled.items() if name in saved or name in present}
            differences = list(_differences(own | {_DEFAULTS: saved.get(_DEFAULTS)}, present))
    if differences:
        name, was, now = differences[0]
        raise ValueError(
            f"it was saved from another model or config, whose {one_line(name[:200])} was {_shown(was)}, and here it "
            f"is {_shown(now)}. Restore that setting, or read the text again"
        )


def _as_read_today(saved: Mapping[str, Any], config: PreTrainedConfig) -> dict[str, Any] | None:
    """transformers knows its own past: it renames old settings, and fills in those that it has gained since."""
    try:
        return _own_settings(type(config)(**_updated(saved, config.to_dict())))
    except Exception:  # configs validate with error types of their own
        return None


def _updated(saved: Mapping[str, Any], present: Any) -> dict[str, Any]:
    """The saved settings among today's harmless ones, whose defaults might not suit them."""
    present = present if isinstance(present, dict) else {}
    settings = {name: value for name, value in present.items() if _HARMLESS.fullmatch(name)}
    for name, value in saved.items():
        if name not in (_WRAPPER, _DEFAULTS, _WRITER):
            is_config = isinstance(value, Mapping) and _DEFAULTS in value
            settings[name] = _updated(value, present.get(name)) if is_config else copy.deepcopy(value)
    return settings


def _own_settings(config: PreTrainedConfig) -> dict[str, Any]:
    settings = {
        name: _own_settings(part) if isinstance(part := vars(config).get(name), PreTrainedConfig) else _plain(value)
        for name, value in sorted(config.to_dict().items())
        if not _HARMLESS.fullmatch(name)
    }
    if _rotates_alike_at_any_length(settings.get("rope_parameters")):
        settings.pop("max_position_embeddings", None)
    fields = [field for field in dataclasses.fields(config) if field.name in settings]
    return settings | {_DEFAULTS: sorted(field.name for field in fields if settings[field.name] == field.default)}


def _rotates_alike_at_any_length(rope: Any) -> bool:
    if not isinstance(rope, dict) or not rope:
        return False
    by_layer_type = [rope] if "rope_type" in rope else [each for each in rope.values() if each is not None]
    return all(isinstance(each, dict) and each.get("rope_type") in _ROPE_OF_ANY_LENGTH for each in by_layer_type)


def _plain(value: Any) -> Any:
    """As it would come back from config.json."""
    if isinstance(value, Mapping):
        # "type" is the older name of "rope_type", and is kept beside it.
        kept = (name for name in value if not (name == "type" and "rope_type" in value))
        return {str(name): _plain(value[name]) for name in kept}
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(_plain, value), key=str)
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else math.copysign(sys.float_info.max, value)
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    return json.loads(json.dumps(value, default=lambda other: getattr(other, "__name__", None) or str(other)))


def _differences(saved: Any, present: Any, name: str = "") -> Iterator[_Difference]:
    if isinstance(saved, Mapping) and isinstance(present, Mapping):
        defaults = saved.get(_DEFAULTS)
        dropped = [key for key in saved if key not in present and isinstance(defaults, list) and key in defaults]
        # The kind of a rotary embedding says more than its parameters do, and decides whether the length counts.
        for key in sorted({*saved, *present}, key=lambda key: (key not in ("rope_parameters", "rope_type"), key)):
            if key not in dropped and not _HARMLESS.fullmatch(key):
                yield from _differences(saved.get(key), present.get(key), f"{name}.{key}" if name else key)
    elif isinstance(saved, list) and isinstance(present, list) and len(saved) == len(present):
        for index, pair in enumerate(zip(saved, present, strict=True)):
            yield from _differences(pair[0], pair[1], f"{name}[{index}]")
    elif saved != present:
        yield _Difference(name, saved, present)


def _shown(value: Any) -> str:
    return "not set" if value is None else quoted(value)
