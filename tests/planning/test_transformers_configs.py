"""The geometry rules against every causal model of the installed transformers."""

import json
import re
from copy import deepcopy

import pytest
import torch
import transformers
from transformers.cache_utils import get_layer_types_and_kwargs
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from kvpack.planning.model.checkpoint import read_checkpoint
from kvpack.planning.model.geometry import read_geometry
from kvpack.planning.model.text_config import HIDDEN_SIZE, LAYERS, QUERY_HEADS, class_defaults

REFUSED = ("reformer", "xlnet", "blt", "deepseek_v4")
# Their default config is not a whole model: it fails transformers' own checks, or has no layer types or head size.
INCOMPLETE = ("gemma4_assistant", "lfm2_moe", "glm4_moe")
MODEL_TYPES = [name for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if name not in REFUSED + INCOMPLETE]
KNOWN_TYPES = [name for name in MODEL_TYPES if name in class_defaults()]
# transformers' cache treats these as attention layers, and the models then leave them empty.
NO_CACHE = ("rwkv", "xlstm")
# Their model code derives other sizes than the config shows, so only the forward pass can check them.
OWN_SIZES = ("inkling_text", "mimo_v2_flash")
# Their order of layers follows no rule, so a config without the list is refused.
LIST_REQUIRED = ("lfm3", "lara_mini", "nemotron_h", "granitemoehybrid", "kimi_linear", "zamba2")
# The saved form of these cannot be read back without the key.
DERIVED = {
    "kolibri1_1": ["kv_source_layers"],
    "hrm_text": ["num_layers_per_stack"],
    "dory": ["layer_types", "num_hidden_layers", "n_input_layers", "n_output_layers"],
    "got_ocr2": ["num_hidden_layers"],
    "moss_transcribe_diarize": ["num_hidden_layers"],
}
CANNOT_BE_BUILT = (
    *("cohere_compass_text", "dbrx", "dots1", "gemma3n", "hunyuan_v1_dense", "hunyuan_v1_moe", "ministral"),
    *("nemotron", "qwen4_exp", "qwen4_exp_text"),
)
# Their default config lacks attention layers, a number of experts, a target model or a language, or they keep no Cache.
NO_FORWARD = ("bamba", "granitemoehybrid", "deepseek_v2", "gemma4_unified_assistant", "xmod", "openai-gpt")
NEEDS_NUMBERS = re.compile("meta tensor|Meta tensor|meta_registrations|data-dependent")


def geometry(config):
    return read_geometry(read_checkpoint(config)).layers


def geometry_or_none(config):
    try:
        return geometry(config)
    except ValueError:
        return None


def saved(config):
    return json.loads(config.to_json_string(use_diff=True))


def language_part(document):
    return next((document[key] for key in ("text_config", "decoder") if isinstance(document.get(key), dict)), document)


@pytest.mark.parametrize("model_type", REFUSED)
def test_a_cache_that_is_not_keys_and_values_is_refused(model_type):
    with pytest.raises(ValueError, match="Cannot tell the shape"):
        geometry(transformers.CONFIG_MAPPING[model_type]())


@pytest.mark.parametrize("model_type", KNOWN_TYPES)
def test_layers_and_windows_are_those_of_the_transformers_cache(model_type):
    config = transformers.CONFIG_MAPPING[model_type]()
    text = config.get_text_config(decoder=True)
    layers = geometry(saved(config))
    assert layers == geometry(config)

    types, options = get_layer_types_and_kwargs(text)
    cross = getattr(text, "cross_attention_layers", ())
    expected = [
        model_type not in NO_CACHE and kind not in ("dummy", "conv", "linear_attention") and index not in cross
        for index, kind in enumerate(types)
    ]
    assert [layer.cached for layer in layers[: len(types)]] == expected
    if model_type != "gpt_neo":  # which applies its window in the mask alone
        windows = [option.get("sliding_window") for option, cached in zip(options, expected, strict=True) if cached]
        assert [layer.window for layer in layers[: len(types)] if layer.cached] == windows


@pytest.mark.parametrize("model_type", [name for name in KNOWN_TYPES if not name.startswith(OWN_SIZES)])
def test_sizes_are_those_of_the_config_class(model_type):
    config = transformers.CONFIG_MAPPING[model_type]()
    per_layer = config.get_text_config(decoder=True).per_layer_config
    for layer, sizes in zip(geometry(saved(config)), per_layer, strict=False):
        if layer.latent:
            assert layer.shape == (1, sizes.kv_lora_rank, sizes.qk_rope_head_dim)
        elif layer.cached:
            heads = getattr(sizes, "num_decoder_attention_heads", None) or sizes.num_attention_heads
            head_dim = getattr(sizes, "head_dim", None) or sizes.hidden_size // heads
            assert layer.shape == (getattr(sizes, "num_key_value_heads", None) or heads, head_dim, head_dim)


@pytest.mark.parametrize("model_type", KNOWN_TYPES)
def test_any_default_may_be_left_out(model_type):
    """Each key is dropped in turn. A top-level config needs its main sizes, but is never misread without them."""
    document = saved(transformers.CONFIG_MAPPING[model_type]())
    whole, text = geometry(document), language_part(document)
    needed = {*LAYERS, *QUERY_HEADS, *HIDDEN_SIZE} if text is document else set()
    needed |= {"layer_types", "layers_block_type"} if model_type in LIST_REQUIRED else set()
    for key in sorted(set(text) - {"model_type", *DERIVED.get(model_type, ())}):
        value = text.pop(key)
        layers = geometry_or_none(document)
        if layers != whole and not (layers is None and key in needed):  # the saved value was not the class's default
            assert layers == geometry_or_none(transformers.CONFIG_MAPPING[model_type].from_dict(deepcopy(document))), (
                key
            )
        text[key] = value


@pytest.mark.parametrize("model_type", [name for name in KNOWN_TYPES if "text_model_type" in class_defaults()[name]])
def test_a_wrapped_config_may_hold_next_to_nothing(model_type):
    document = {"model_type": model_type, "text_config": {"vocab_size": 1000}}
    config = transformers.CONFIG_MAPPING[model_type].from_dict(deepcopy(document))
    assert geometry(document) == geometry(config)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", [name for name in KNOWN_TYPES if name not in CANNOT_BE_BUILT + NO_FORWARD])
def test_shapes_are_those_that_a_forward_pass_stores(model_type, monkeypatch):
    config = transformers.CONFIG_MAPPING[model_type]()
    planned = {index: layer.shape for index, layer in enumerate(geometry(saved(config))) if layer.cached}
    stored, update = {}, transformers.Cache.update

    def record(cache, keys, values, layer, *args, **kwargs):
        stored.setdefault(layer, (keys.shape[1], keys.shape[3], values.shape[3]))
        return update(cache, keys, values, layer, *args, **kwargs)

    monkeypatch.setattr(transformers.Cache, "update", record)
    with torch.device("meta"):
        config.is_decoder = True
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        try:
            model(input_ids=torch.zeros(1, 3, dtype=torch.long), use_cache=True)
        except (RuntimeError, NotImplementedError) as error:
            if not NEEDS_NUMBERS.search(str(error)):
                raise
            if not stored:
                pytest.skip("it needs real numbers before its first attention layer")
            planned = {index: shape for index, shape in planned.items() if index <= max(stored)}
    assert planned == stored
