import json

import pytest
import torch
from support.tiny_models import tiny_config
from transformers import AutoConfig, AutoModelForCausalLM, Gemma3Config, Gemma3TextConfig, LlamaConfig, Qwen2Config

from kvpack.integrations.transformers.saving.identity import check_settings, settings_of

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 512}


def saved(config):
    return json.loads(json.dumps(settings_of(config), allow_nan=False))


def by_layer_type(theta):
    rope = {"rope_type": "default", "rope_theta": theta}
    return Gemma3TextConfig(rope_parameters={"sliding_attention": dict(rope), "full_attention": dict(rope)})


@pytest.mark.parametrize(
    ("one", "other", "name"),
    [
        (LlamaConfig(), LlamaConfig(rope_parameters=dict(YARN)), "rope_parameters.rope_type"),
        (by_layer_type(1e4), by_layer_type(1e6), "full_attention.rope_theta"),
        (LlamaConfig(), LlamaConfig(rms_norm_eps=1e-3), "rms_norm_eps"),
        (LlamaConfig(), LlamaConfig(hidden_act="gelu"), "hidden_act"),
        (LlamaConfig(), LlamaConfig(a_setting_of_next_year=2), "a_setting_of_next_year"),
        (LlamaConfig(), Qwen2Config(), "model_type"),
        (Gemma3TextConfig(), Gemma3TextConfig(attn_logit_softcapping=5.0), "attn_logit_softcapping"),
        (Gemma3Config(), Gemma3Config(vision_config={"patch_size": 8}), "vision_config.patch_size"),
        (
            LlamaConfig(rope_scaling={"type": "dynamic", "factor": 2.0}),
            LlamaConfig(rope_scaling={"type": "dynamic", "factor": 2.0}, max_position_embeddings=99),
            "max_position_embeddings",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_setting_that_changes_the_keys_is_named(one, other, name):
    for writer, reader in ((one, other), (other, one)):
        with pytest.raises(ValueError, match=f"{name} was"):
            check_settings(saved(writer), reader)


def test_harmless_changes_and_other_spellings_pass():
    harmless = {"use_cache": False, "attention_dropout": 0.1, "pad_token_id": 3, "dtype": "float16", "num_labels": 5}
    check_settings(saved(LlamaConfig()), LlamaConfig(**harmless, max_position_embeddings=10**6, rope_theta=10000))
    old_style = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    check_settings(saved(LlamaConfig(rope_scaling=old_style)), LlamaConfig(rope_parameters=dict(YARN)))
    check_settings(saved(Gemma3Config()), Gemma3Config().text_config)
    check_settings(saved(Gemma3Config().text_config), Gemma3Config())


def test_fields_that_another_transformers_adds_drops_or_renames():
    earlier = saved(Qwen2Config())
    del earlier["layer_types"], earlier["hidden_act"]
    earlier |= {"rope_theta": earlier.pop("rope_parameters")["rope_theta"], "retired": 1, "_transformers": "5.0.0"}
    earlier["_defaults"].append("retired")
    check_settings(earlier, Qwen2Config())
    with pytest.raises(ValueError, match="hidden_act was 'silu'"):
        check_settings(earlier, Qwen2Config(hidden_act="gelu"))


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3", "qwen3_next", "bamba", "deepseek_v3", "bart"])
def test_saving_a_config_and_building_its_model_change_nothing(tmp_path, family):
    config = tiny_config(family)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    check_settings(saved(model.config), AutoConfig.from_pretrained(tmp_path))


@pytest.mark.parametrize("damaged", [None, [], {}, {"_wrapper": 1}, {"_defaults": [[]], "model_type": "llama"}])
def test_damaged_settings_are_refused(damaged):
    with pytest.raises(ValueError):
        check_settings(damaged, tiny_config("llama"))
