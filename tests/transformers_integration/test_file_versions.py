"""Files that earlier releases wrote must keep their meaning.

data/ has a cache file of each format version, and beside it some of the keys and values that the file held when it was
written. If a test here fails, the bytes of a format have changed: raise `VERSION`, keep reading the old files, and add
the new pair with `PYTHONPATH=tests python tests/transformers_integration/test_file_versions.py`. Never rewrite a pair.
"""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save
from transformers import Gemma2Config

from kvpack import KV_CACHE_QUANT_REGISTRY, PackedCache
from kvpack.cache.file import VERSION
from kvpack.codecs.rotation import rotation_matrix

DATA = Path(__file__).with_name("data")
TOKENS, WIDTH = 128, 32


def config_with(layers):
    """The first layer has a window, which has freed its oldest page."""
    kinds = ["sliding_attention"] + ["full_attention"] * (layers - 1)
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": WIDTH}
    return Gemma2Config(num_hidden_layers=layers, layer_types=kinds, sliding_window=24, **sizes)


def built_in_formats():
    return [name for name, method in KV_CACHE_QUANT_REGISTRY.items() if method.__module__.startswith("kvpack.")]


def meaning(cache):
    """Every seventh token of each layer, and the rotation of channels that are beyond the sample's width."""
    rows = {str(i): torch.cat([layer.keys, layer.values], 3)[0, 0, ::7] for i, layer in enumerate(cache.layers)}
    return {name: tensor.contiguous() for name, tensor in rows.items()} | {
        "rotation": torch.linspace(0, 1, 512) @ rotation_matrix(512, torch.device("cpu"))
    }


def sample(version):
    expected = load_file(DATA / f"cache-v{version}-contents.safetensors")
    return PackedCache.load(DATA / f"cache-v{version}.safetensors", config_with(len(expected) - 1)), expected


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_file_of_each_version_holds_what_it_held(version):
    cache, expected = sample(version)
    torch.testing.assert_close(meaning(cache), expected, atol=4e-3, rtol=0)  # a step of float16 at these magnitudes


def test_the_newest_sample_has_a_layer_of_each_format():
    newer = {"pack5", "pack6"} if VERSION == 1 else set()  # codecs/test_head_widths.py holds their layout
    assert {layer.store.config.format.name for layer in sample(VERSION)[0].layers} == set(built_in_formats()) - newer


def write_sample():
    names = sorted(built_in_formats(), key=lambda name: name != "float32")  # the widest goes under the window
    spec = ",".join([names[0], *(f"{index}:{name}" for index, name in enumerate(names))])
    cache, generator = PackedCache(config_with(len(names)), spec), torch.Generator().manual_seed(0)
    for index in range(len(names)):
        # Channels differ in size and have offsets, so that the balance and the page means take part.
        rows = torch.randn(2, 1, 1, TOKENS, WIDTH, generator=generator) * torch.linspace(0.1, 1, WIDTH) + 0.5
        cache.update(*rows.half(), index)
    with open(DATA / f"cache-v{VERSION}-contents.safetensors", "xb") as file:
        file.write(save(meaning(cache)))
    cache.save(DATA / f"cache-v{VERSION}.safetensors")


if __name__ == "__main__":
    write_sample()
