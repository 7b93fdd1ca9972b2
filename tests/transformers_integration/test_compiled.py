"""An enabled model under torch.compile, and its step in a graph."""

import copy
import itertools
import sys
from unittest import mock

import pytest
import torch
from support.generation import assert_close, assert_same, generate, only_fused, padded_batch
from support.tiny_models import tiny_model, token_ids
from torch._dynamo.testing import CompileCounterWithBackend
from transformers import CompileConfig

import kvpack
from kvpack.backends.cpu import CpuKernels
from kvpack.cache.store import LayerStore

pytestmark = pytest.mark.usefixtures("fresh_compiler")


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    with torch.no_grad():
        yield


def enabled(family, kv_cache_dtype="pack4", attention=None, **overrides):
    model = tiny_model(family, **overrides)
    if attention:
        model.set_attn_implementation(attention)
    kvpack.enable(model, kv_cache_dtype)
    return model


def compile_forward(model, backend="eager", fullgraph=True):
    counter = CompileCounterWithBackend(backend)
    model.forward = torch.compile(model.forward, fullgraph=fullgraph, backend=counter)
    return counter


@pytest.mark.parametrize(
    ("family", "attention"),
    [("llama", None), ("gemma2", "eager"), ("gemma4_text", None), ("qwen3_next", None)]
    + [
        pytest.param(family, None, marks=pytest.mark.slow)
        for family in ("mistral", "qwen3", "gpt2", "gpt_oss", "llama4_text")
    ],
)
def test_generate_is_one_graph_for_the_prompt_and_one_for_all_steps(family, attention):
    model, (ids, mask) = enabled(family, attention=attention), padded_batch(120, [0, 9])
    expected = generate(model, ids, 80, attention_mask=mask)  # seals two pages
    counter = compile_forward(model)
    with only_fused():
        assert_same(generate(model, ids, 80, attention_mask=mask), expected)
    assert counter.frame_count == 2


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_forward_alone_serves_every_cache_and_length(backend):
    model, ids = enabled("mistral", num_hidden_layers=2), token_ids(1, 200)
    counter = CompileCounterWithBackend(backend)
    forward = torch.compile(model.forward, fullgraph=True, backend=counter)
    for prompt in (126, 189):
        eager = model(ids[:, :prompt]).cache
        cache = copy.deepcopy(eager)
        for token in ids[:, prompt : prompt + 5].split(1, 1):
            assert_close(forward(token, cache=cache).logits, model(token, cache=eager).logits)
        assert cache.get_seq_length() == prompt + 5
    assert counter.frame_count == 1


def test_padding_that_the_kernels_cannot_follow_is_still_right():
    model, (ids, mask) = tiny_model("gemma2", num_hidden_layers=4), padded_batch(60, [0, 9])
    mask[0, 45:50] = 0
    expected = generate(model, ids, attention_mask=mask)
    kvpack.enable(model)
    compile_forward(model)
    assert_same(generate(model, ids, attention_mask=mask), expected)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "options"), [("falcon_h1", {}), ("llama", {"output_attentions": True})])
def test_what_cannot_be_traced_breaks_the_graph_and_is_right(family, options):
    model, ids = enabled(family, "float32", "eager"), token_ids(1, 20)
    expected = generate(model, ids, 3, **options)
    compile_forward(model, fullgraph=False)
    assert_same(generate(model, ids, 3, **options), expected)


def test_a_compiled_pass_has_no_gradients():
    model = enabled("llama", num_hidden_layers=1)
    compile_forward(model, "aot_eager")
    with torch.enable_grad():
        logits = model(token_ids(1, 5), cache=kvpack.PackedCache(model.config, "pack4")).logits
        with pytest.raises(RuntimeError, match="has no gradients"):
            logits.sum().backward()


def test_a_compiled_step_that_fails_half_way_leaves_the_cache_refusing():
    model, ids = enabled("llama", num_hidden_layers=2), token_ids(1, 20)
    cache, run = model(ids).cache, LayerStore.run
    compile_forward(model)

    def second_fails(store, *arguments):
        return run(store, *arguments) if store.config.layer == 0 else 1 / 0

    with mock.patch.object(LayerStore, "run", second_fails), pytest.raises(ZeroDivisionError):
        model(ids[:, :1], cache=cache)
    with pytest.raises(RuntimeError, match="interrupted"):
        model(ids[:, :1], cache=cache)


def on_any_device(**options):
    config = CompileConfig(mode=None, **options)
    config._compile_all_devices = True  # transformers compiles only on accelerators otherwise
    return config


@pytest.mark.parametrize("family", ["mistral", "gemma4_text"])
def test_generate_compiles_its_steps_as_for_a_static_cache(family):
    model, (ids, mask) = enabled(family), padded_batch(120, [0, 9])
    graphs, options = [], {"attention_mask": mask}
    compiling = on_any_device(fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)
    expected = generate(model, ids, 80, **options)
    actual = generate(model, ids, 80, compile_config=compiling, **options)
    assert_same(actual, expected)
    assert len(graphs) == 1 and "launch_layer" in graphs[0] and "announce" not in graphs[0]


def test_generate_goes_on_when_compiling_fails(caplog):
    model, ids = enabled("llama", num_hidden_layers=1), token_ids(1, 20)
    expected = generate(model, ids)
    assert_same(generate(model, ids, compile_config=on_any_device(backend=lambda *_: 1 / 0)), expected)
    assert caplog.text.count("Compiling the decode step failed") == 1


def test_a_graph_step_is_only_kernel_calls_that_can_be_replayed():
    """What a CUDA graph does: the calls of one pass are made again, with the addresses that they had."""
    model, rows = enabled("gemma2", "pack4,1:int8"), token_ids(2, 120)
    eager = model(rows).cache
    cache, calls = copy.deepcopy(eager), []
    cache.reserve(300)
    inputs = {"input_ids": rows[:, :1], "position_ids": torch.tensor([[120]])}
    for step in range(150):
        with cache.graph_step():
            if not step:
                with mock.patch.object(CpuKernels, "step", lambda *call: calls.append(call)):
                    model(**inputs, cache=cache)
            seen = []
            eager.observer = seen.append
            model(**inputs, cache=eager)
            for (kernels, q, k, v, out, *rest), call in zip(calls, seen, strict=True):
                q.copy_(call.q), k.copy_(call.k), v.copy_(call.v)
                kernels.step(q, k, v, out, *rest)
                assert torch.equal(out, call.out)
    assert cache.get_seq_length() == 270
    assert_close(model(rows[:, :1], cache=cache).logits, model(rows[:, :1], cache=eager).logits)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_captured_model_replays_without_waiting_for_the_card():
    model, ids = tiny_model("mistral", head_dim=64).half().cuda(), token_ids(1, 200).cuda()
    kvpack.enable(model, "pack4")
    eager = model(ids[:, :120]).cache
    cache, graph = copy.deepcopy(eager), torch.cuda.CUDAGraph()
    cache.reserve(200)
    token, position = ids[:, :1].clone(), torch.tensor([[120]], device="cuda")
    model(token, cache=copy.deepcopy(eager))  # compiles the kernels
    for index in range(120, 200):
        expected = model(ids[:, index : index + 1], cache=eager).logits
        token.copy_(ids[:, index : index + 1]), position.fill_(index)
        torch.cuda.set_sync_debug_mode("error" if index > 120 else "default")
        with cache.graph_step():
            if index == 120:
                with torch.cuda.graph(graph):
                    logits = model(token, position_ids=position, cache=cache).logits
            graph.replay()
        torch.cuda.set_sync_debug_mode("default")
        torch.testing.assert_close(logits, expected, atol=0.02, rtol=0)


def calls_in_a_step(layers):
    """The file of each of our functions that a decode step enters."""
    model = enabled("llama", num_hidden_layers=layers)
    cache, calls = model(token_ids(1, 30)).cache, []
    model(token_ids(1, 1), cache=cache)

    def count(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(tuple(kvpack.__path__)):
            calls.append(frame.f_code.co_filename)

    sys.setprofile(count)
    try:
        model(token_ids(1, 1), cache=cache)
    finally:
        sys.setprofile(None)
    return calls


def test_a_layer_costs_at_most_twelve_of_our_python_calls():
    few, many = calls_in_a_step(2), calls_in_a_step(4)
    assert 0 < (len(many) - len(few)) / 2 <= 12, many


def test_a_layer_enters_no_file_twice():
    stays = [file for file, _ in itertools.groupby(calls_in_a_step(3))]
    _, second, third = (index for index, file in enumerate(stays) if file.endswith("function.py"))
    layer = stays[second:third]
    assert len(set(layer)) == len(layer), layer
