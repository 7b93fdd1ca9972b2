"""Interruptions, threads, leaks and gradients."""

import contextlib
import copy
import gc
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from support.generation import assert_same, generate
from support.tiny_models import tiny_model, token_ids

import kvpack

IDS = token_ids(2, 200)


@contextlib.contextmanager
def failing_at(line, error):
    """Raises `error` just before the `line`th line that kvpack or a transformers cache runs, as Ctrl-C might."""
    lines = itertools.count()

    def trace(frame, event, argument):
        file = frame.f_code.co_filename
        if not (file.startswith(tuple(kvpack.__path__)) or file.endswith("cache_utils.py")):
            return None
        if event == "line" and frame.f_code.co_name != "__del__" and next(lines) == line:
            raise error
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        yield lines
    finally:
        sys.settrace(earlier)


CHANGES = {
    "step": lambda model, cache: model(IDS[:, 191:192], cache=cache),  # seals a page
    "crop": lambda model, cache: cache.crop(-1),
    "reorder": lambda model, cache: cache.reorder_cache(torch.tensor([1, 1])),
}


@pytest.mark.parametrize(
    ("family", "enabled", "change"),
    [("llama", True, change) for change in CHANGES] + [("falcon_h1", True, "step"), ("llama", False, "step")],
)
@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_an_interrupted_cache_is_as_before_or_as_after_or_refuses(family, enabled, change, error):
    model, change = tiny_model(family, num_hidden_layers=2).requires_grad_(False), CHANGES[change]
    if enabled:
        kvpack.enable(model, "pack4")
    original = kvpack.PackedCache(model.config, "pack4")
    model(IDS[:, :191], cache=original)

    def continued(cache):
        return model(IDS[:, 195:196], cache=cache).logits

    changed = copy.deepcopy(original)
    with failing_at(-1, error) as counter:
        change(model, changed)
    allowed, total, refusals = [continued(copy.deepcopy(original)), continued(changed)], next(counter), 0
    for line in range(error is MemoryError, total, total // 40 | 1):
        cache = copy.deepcopy(original)
        with contextlib.suppress(error), failing_at(line, error):
            change(model, cache)
        try:
            logits = continued(cache)
        except RuntimeError as refusal:
            assert "interrupted" in str(refusal)
            refusals += 1
            cache.reset()
            model(IDS[:, :3], cache=cache)
        else:
            assert any(torch.equal(logits, expected) for expected in allowed), line
    assert refusals


@torch.no_grad()
def test_a_cache_whose_first_pass_was_interrupted_refuses(tmp_path):
    model = tiny_model("llama")
    kvpack.enable(model, "pack4")
    cache = kvpack.PackedCache(model.config, "pack4")
    with model.model.layers[2].register_forward_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        model(IDS, cache=cache)
    for use in (lambda: cache.save(tmp_path / "cache"), lambda: model(IDS, cache=cache)):
        with pytest.raises(RuntimeError, match="interrupted"):
            use()


@pytest.mark.parametrize("family", ["llama", "qwen3_next"])
@torch.no_grad()
def test_a_token_that_the_model_refuses_costs_nothing(family):
    model = tiny_model(family)
    kvpack.enable(model, "pack4")
    cache = model(IDS[:, :9]).cache
    expected = model(IDS[:, 9:10], cache=copy.deepcopy(cache)).logits
    with pytest.raises(IndexError):
        model(IDS[:, 9:10] + 10**6, cache=cache)
    assert torch.equal(model(IDS[:, 9:10], cache=cache).logits, expected)


@torch.no_grad()
def test_a_recurrence_that_is_cut_short_after_the_last_attention_refuses():
    model = tiny_model("lfm2", layer_types=["full_attention", "conv"] * 2)
    kvpack.enable(model, "pack4")
    cache = model(IDS[:, :9]).cache
    with model.model.layers[3].register_forward_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        model(IDS[:, 9:10], cache=cache)
    with pytest.raises(RuntimeError, match="interrupted"):
        model(IDS[:, 9:10], cache=cache)


def test_threads_share_a_model_and_a_prompt():
    model = tiny_model("gemma2")
    kvpack.enable(model, "pack4")
    with torch.no_grad():
        shared = model(IDS[:1, :150]).cache

    def answer(seed):
        ids = torch.cat([IDS[:1, :150], token_ids(1, 20 + seed, seed)], 1)
        return generate(model, ids, 40, cache=copy.deepcopy(shared) if seed % 2 else None)

    expected, interval = [answer(seed) for seed in range(4)], sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            actual = list(pool.map(answer, range(4)))
    finally:
        sys.setswitchinterval(interval)
    for pair in zip(actual, expected, strict=True):
        assert_same(*pair)


@torch.no_grad()
def test_ten_thousand_steps_leak_nothing():
    model = tiny_model("mistral", num_hidden_layers=1)
    kvpack.enable(model, "pack4")
    cache, process, readings = model(IDS).cache, psutil.Process(), []
    gc.collect()
    gc.disable()  # a cycle that holds a step's tensors counts as a leak
    try:
        for step in range(10_500):
            model(IDS[:, :1], cache=cache)
            if step % 50 == 0:
                cache.reorder_cache(torch.tensor([step % 100 // 50] * 2))
                copy.deepcopy(cache).crop(-1)
            if step in (499, 10_499):
                readings.append((len(gc.get_objects()), process.memory_info().rss, cache.nbytes))
    finally:
        gc.enable()
    objects, resident, held = (after - before for before, after in zip(*readings, strict=True))
    assert objects < 1000
    assert resident < 4 * 2**20
    assert held < 16 * 2**10  # the page table has an entry for each page that ever was


@pytest.mark.parametrize("enabled", [True, False])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_gradients_through_the_cache_are_an_error(family, attention, enabled):
    model = tiny_model(family)
    model.set_attn_implementation(attention)
    if enabled:
        kvpack.enable(model, "pack4")
    cache = kvpack.PackedCache(model.config, "pack4")
    for ids in (IDS[:, :40], IDS[:, 40:41]):
        with pytest.raises(RuntimeError, match="has no gradients"):
            model(ids, cache=cache).logits.sum().backward()


def test_an_enabled_model_still_trains():
    model, gradients = tiny_model("llama").train(), []
    for _ in range(2):
        model.zero_grad()
        model(IDS, labels=IDS).loss.backward()
        gradients.append(model.model.layers[0].self_attn.k_proj.weight.grad)
        kvpack.enable(model, "pack4")
    assert all(module.training for module in model.modules())
    assert torch.equal(*gradients)
