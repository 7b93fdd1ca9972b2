import pytest

import kvpack


@pytest.fixture(autouse=True)
def restored_registry():
    before = dict(kvpack.KV_CACHE_QUANT_REGISTRY)
    yield
    kvpack.KV_CACHE_QUANT_REGISTRY.clear()
    kvpack.KV_CACHE_QUANT_REGISTRY.update(before)
