"""A decode step under torch.compile and in a CUDA graph."""

import pytest
import torch
from support.paged import PLAIN
from support.triton_mode import DEVICE, INTERPRETED
from support.triton_rig import GuardedKernels, filled
from torch._dynamo.testing import CompileCounterWithBackend

from kvpack import LayerCache
from kvpack.backends.call import AttentionOptions
from kvpack.backends.triton import bind, operators
from kvpack.methods.pages import sealed_tokens

LENGTH, STEPS = 190, 3  # the second step seals a page


def twins(name):
    """Two sets of kernels over equal copies of one sequence, on the device."""
    rig = filled(name, [LENGTH], dtype=torch.float16)
    return [bind(GuardedKernels(rig.kv).move(rig.kv)) for _ in range(2)]


def token():
    return [torch.randn(1, heads, 1, 64, device=DEVICE).half() for heads in (4, 1, 1)]


def set_length(kernels, length):
    span = [0, 0, length, sealed_tokens(length), sealed_tokens(length + 1), 0, 1]
    kernels.kv.sequences.copy_(torch.tensor([span]))


def decode(kernels, q, k, v, options=PLAIN):
    out = torch.empty_like(q)
    kernels.step(q * 2, k, v, out, options)
    return out + 1


def check_steps(step, kernels, eager, options=PLAIN):
    for length in range(LENGTH, LENGTH + STEPS):
        set_length(kernels, length), set_length(eager, length)
        chunk = token()
        assert torch.equal(step(*chunk), decode(eager, *chunk, options))
    ours, wanted = (operators.flattened(each.kv)[1:] for each in (kernels, eager))
    torch.testing.assert_close(ours, wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["fp8_e4m3", "pack4"])
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_torch_compile_keeps_one_graph(name, backend):
    torch.compiler.reset()
    (kernels, eager), counter = twins(name), CompileCounterWithBackend(backend)
    options = AttentionOptions(window=170, sinks=torch.zeros(4, device=DEVICE))
    step = torch.compile(lambda *chunk: decode(kernels, *chunk, options), fullgraph=True, backend=counter)
    check_steps(step, kernels, eager, options)
    assert counter.frame_count == 1


def test_the_operator_declares_what_it_writes():
    (kernels, _), (q, k, v) = twins("pack4"), token()
    set_length(kernels, LENGTH + 1)
    for exact in (kernels.kv.keys.exact, kernels.kv.values.exact):
        exact.nan_to_num_()
    out, lse = torch.zeros_like(q), torch.zeros(1, 4, 1, device=DEVICE)
    for tensors in ((q, None, None, out, lse), (q, k, v, None, None)):
        arguments = (*operators.flattened(kernels.kv), *tensors, True, *PLAIN)
        torch.library.opcheck(operators.call, arguments, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.skipif(INTERPRETED, reason="needs a GPU")
@pytest.mark.parametrize("name", ["fp8_e4m3", "pack4"])
def test_a_captured_step_replays_at_other_lengths(name):
    (kernels, eager), inputs, graph = twins(name), token(), torch.cuda.CUDAGraph()
    kernels.kv.sequences.zero_()  # with no tokens, this compiles and writes nothing
    decode(kernels, *inputs)
    with torch.cuda.graph(graph):
        out = decode(kernels, *inputs)

    def replay(*chunk):
        for held, new in zip(inputs, chunk, strict=True):
            held.copy_(new)
        graph.replay()
        return out

    check_steps(replay, kernels, eager)


@pytest.mark.skipif(INTERPRETED, reason="needs a GPU")
def test_a_layer_cache_decodes_across_a_page_without_waiting_for_the_card():
    cache, chunk = LayerCache("pack4", 1, 64, torch.float16, max_tokens=512), token()
    cache.append(*torch.randn(2, 1, 1, LENGTH - 1, 64, device=DEVICE).half())
    cache.step(*chunk)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(STEPS):
            cache.step(*chunk)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with pytest.raises(RuntimeError, match="counts its tokens"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        cache.step(*chunk)
    assert cache.lengths == [LENGTH + STEPS]
