"""LayerCache under torch.compile."""

import copy

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from kvpack import LayerCache
from kvpack.backends.call import AttentionOptions


def layer(cache, q, k, v):
    """Equal calls with stores between them, which a compiler must neither merge nor reorder."""
    stepped = cache.step(q * 2, k, v, AttentionOptions(window=50))
    before = cache.attend(q)
    cache.append(-k, v)
    return stepped + 1, before, cache.attend(q)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_graph_serves_every_cache_and_length(backend):
    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    compiled, first = torch.compile(layer, fullgraph=True, backend=counter), LayerCache("pack4", 2, 32, value_dim=16)
    first.append(torch.randn(1, 2, 125, 32), torch.randn(1, 2, 125, 16))
    for cache in (copy.deepcopy(first), first):
        eager = copy.deepcopy(cache)
        for _ in range(3):
            chunk = torch.randn(1, 4, 1, 32), torch.randn(1, 2, 1, 32), torch.randn(1, 2, 1, 16)
            torch.testing.assert_close(compiled(cache, *chunk), layer(eager, *chunk), rtol=0, atol=0)
        assert cache.lengths == [131]
    assert counter.frame_count == 1
