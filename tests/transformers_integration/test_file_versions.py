"""Files that earlier releases wrote must keep their meaning.

data/ has a cache file of each format version, and beside it some of the keys and values that the file held when it was
written. If a test here fails, the bytes of a format have changed: raise `VERSION`, keep reading the old files, and add
the new pair with `PYTHONPATH=tests python tests/transformers_integration/test_file_versions.py`. Never rewrite a pair.
"""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save
from support.generation import padded_batch
from support.tiny_models import tiny_model
from transformers import Gemma2Config

from kvpack import KV_CACHE_QUANT_REGISTRY, PackedCache, enable
from kvpack.cache.config import LayerCalibration
from kvpack.cache.file import VERSION
from kvpack.codecs.rotation import rotation_matrix

DATA = Path(__file__).with_name("data")
TOKENS, WIDTH = 128, 32
BY_HEAD = "pack5+3/pack2+6"


def config_with(layers, version=VERSION):
    """The first layer has a window, which has freed its oldest page."""
    kinds = ["sliding_attention"] + ["full_attention"] * (layers - 1)
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": min(version, 2), "head_dim": WIDTH}
    return Gemma2Config(num_hidden_layers=layers, layer_types=kinds, sliding_window=24, **sizes)


def built_in_formats():
    return [name for name, method in KV_CACHE_QUANT_REGISTRY.items() if method.__module__.startswith("kvpack.")]


def meaning(cache):
    """Every seventh token of each layer, and the rotation of channels that are beyond the sample's width."""
    rows = {str(i): torch.cat([layer.keys, layer.values], 3)[0, -1, ::7] for i, layer in enumerate(cache.layers)}
    return {name: tensor.contiguous() for name, tensor in rows.items()} | {
        "rotation": torch.linspace(0, 1, 512) @ rotation_matrix(512, torch.device("cpu"))
    }


def sample(version):
    expected = load_file(DATA / f"cache-v{version}-contents.safetensors")
    return PackedCache.load(DATA / f"cache-v{version}.safetensors", config_with(len(expected) - 1, version)), expected


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_file_of_each_version_holds_what_it_held(version):
    cache, expected = sample(version)
    torch.testing.assert_close(meaning(cache), expected, atol=4e-3, rtol=0)  # a step of float16 at these magnitudes


def test_the_newest_sample_has_a_layer_of_each_format():
    configs = [layer.store.config for layer in sample(VERSION)[0].layers]
    assert {config.format.name for config in configs} == {*built_in_formats(), BY_HEAD}
    assert configs[-1].frozen


def test_a_first_version_file_says_what_it_cannot_vouch_for(caplog):
    sample(1)
    assert "rotary scaling" in caplog.text
    caplog.clear()
    sample(VERSION)
    assert not caplog.text


@pytest.mark.parametrize("family", ["falcon_h1", "qwen3_next", "gemma2", "deepseek_v3"])
@torch.no_grad()
def test_a_first_version_file_of_a_whole_model_continues_as_it_did(family, tmp_path):
    """Each holds 140 columns of a padded batch in pack4, and has the logits that then followed beside it."""
    model = tiny_model(family, **{"num_hidden_layers": 2} if family in ("falcon_h1", "deepseek_v3") else {})
    enable(model, "pack4")
    (ids, mask), expected = padded_batch(141, [0, 9]), load_file(DATA / "models-v1-logits.safetensors")[family]
    old = PackedCache.load(DATA / f"{family}-v1.safetensors", model.config)
    old.save(tmp_path / "migrated")
    for cache in (old, PackedCache.load(tmp_path / "migrated", model.config)):
        logits = model(ids[:, 140:], attention_mask=mask, cache=cache).logits
        assert (logits - expected).norm() < 0.02 * expected.norm()  # the kernels' own error


def write_sample():
    names = sorted(built_in_formats(), key=lambda name: name != "float32")  # the widest goes under the window
    names.append(BY_HEAD)
    spec = ",".join([names[0], *(f"{index}:{name}" for index, name in enumerate(names))])
    cache, generator = PackedCache(config_with(len(names)), spec), torch.Generator().manual_seed(0)
    frozen = LayerCalibration(
        1.0, 1.0, torch.linspace(1, 2, WIDTH).repeat(2, 1), torch.eye(WIDTH).repeat(2, 1, 1), True
    )
    cache.batch.recipe = replace(cache.recipe, calibration=(*cache.recipe.calibration[:-1], frozen))
    for index in range(len(names)):
        # Channels differ in size and have offsets, so that the balance and the page means take part.
        rows = torch.randn(2, 1, 2, TOKENS, WIDTH, generator=generator) * torch.linspace(0.1, 1, WIDTH) + 0.5
        cache.update(*rows.half(), index)
    with open(DATA / f"cache-v{VERSION}-contents.safetensors", "xb") as file:
        file.write(save(meaning(cache)))
    cache.save(DATA / f"cache-v{VERSION}.safetensors")


if __name__ == "__main__":
    write_sample()
