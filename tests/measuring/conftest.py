import pytest
import torch
from support.measuring import save_with_tokenizer, small_model

import kvpack


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A small model whose middle layer matters far more than the others."""
    model = small_model()
    with torch.no_grad():
        for index in (0, 2):
            model.model.layers[index].self_attn.o_proj.weight /= 128
    return save_with_tokenizer(model, tmp_path_factory.mktemp("small"))


@pytest.fixture
def no_weights(monkeypatch):
    target = "kvpack.inference.loading.load_weights"
    monkeypatch.setattr(target, lambda *_: pytest.fail("the weights were loaded before the refusal"))


@pytest.fixture
def user_method():
    @kvpack.register_kv_cache_quant_method("sixteenths")
    class Sixteenths(kvpack.KVCacheQuantMethodBase):
        bits = 8

        def encode(self, rows, context):
            return (rows * 16).round().clamp(-128, 127).to(torch.int8).view(torch.uint8).flatten(2)

        def decode(self, pages, context):
            return pages.view(torch.int8).unflatten(2, (64, -1)) / 16

    yield Sixteenths.name
    del kvpack.KV_CACHE_QUANT_REGISTRY[Sixteenths.name]
