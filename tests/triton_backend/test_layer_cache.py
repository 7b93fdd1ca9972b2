"""The backend as users meet it."""

import os
import subprocess
import sys

import pytest
import torch
from support.paged import relative_error
from support.triton_mode import DEVICE, INTERPRETED

from kvpack import LayerCache
from kvpack.backends.call import AttentionOptions
from kvpack.cache.file import CacheFile, read_cache_file, write_cache_file
from kvpack.cache.snapshot import restore, snapshot


def chunk(batch, tokens, device=DEVICE):
    """Laid out as transformers has them, with tokens outside heads."""
    return [torch.randn(batch, tokens, heads, 64, device=device).half().transpose(1, 2) for heads in (4, 1, 1)]


def new_cache(name, backend="triton", **options):
    return LayerCache(name, 1, 64, torch.float16, backend=backend, **options)


def continued(cache, backend, device, tensors=None):
    twin = new_cache(cache.config.format, backend, device=device)
    model, store = twin._model, twin._model.stores.pop(0)
    restore(model, twin.config, tensors or snapshot(cache._model, 0), store.backend, store.device)
    return twin


def check_step(cache, q, k, v, *options, **more):
    wanted = continued(cache, "torch", cache.device).step(q, k, v, *options, **more)
    out = cache.step(q, k, v, *options, **more)
    assert out.dtype == q.dtype and relative_error(out, wanted) < 0.002


@pytest.mark.parametrize("name", ["fp8_e4m3", "pack4"])
def test_a_padded_prompt_in_chunks_and_then_decoding(name):
    cache = new_cache(name)
    cache.step(*chunk(2, 150), padding=[0, 140])
    assert cache.backend == "triton"
    for tokens in (41, 1, 3):
        check_step(cache, *chunk(2, tokens))
    assert cache.lengths == [195, 55]


def test_beams_windows_and_rollback():
    cache, window = new_cache("int8"), AttentionOptions(window=100)
    cache.append(*chunk(1, 200)[1:])
    cache.keep_last(100)
    cache.select([0, 0])
    check_step(cache, *chunk(2, 2), window)
    cache.drop_last([0, 1])
    check_step(cache, *chunk(2, 1), window)


def test_a_mask_within_the_chunk():
    cache = new_cache("int8")
    cache.append(*chunk(1, 70)[1:])
    check_step(cache, *chunk(1, 2), mask=torch.eye(2, dtype=torch.bool, device=DEVICE)[None])


@pytest.mark.parametrize("name", ["nvfp4", "pack3"])
@pytest.mark.parametrize("starts_on_triton", [True, False])
def test_a_saved_cache_continues_on_another_backend(name, starts_on_triton, tmp_path):
    places = [("triton", DEVICE), ("auto", torch.device("cpu"))]
    (first, first_device), (second, second_device) = places if starts_on_triton else reversed(places)
    cache = new_cache(name, first)
    cache.step(*chunk(1, 191, first_device))
    write_cache_file(tmp_path / "cache", CacheFile({}, snapshot(cache._model, 0)))
    loaded = continued(cache, second, second_device, read_cache_file(tmp_path / "cache").tensors)
    assert loaded.backend != cache.backend
    step = chunk(1, 1, "cpu")  # it seals a page
    outs = [each.step(*(x.to(each.device) for x in step)).cpu() for each in (cache, loaded)]
    assert relative_error(*outs) < 0.025  # what the CPU kernels promise below 8 bits
    for ours, theirs in zip(cache.dequantize(), loaded.dequantize(), strict=True):
        torch.testing.assert_close(ours[:, :, :64].cpu(), theirs[:, :, :64].cpu())
        # Both shape the new page alike, but one flipped tie changes the rest of its row.
        assert relative_error(ours.cpu(), theirs.cpu()) < (0.03 if name == "pack3" else 1e-3)


@pytest.mark.skipif(INTERPRETED, reason="needs a GPU")
def test_it_is_chosen_by_itself_on_a_card():
    cache = LayerCache("pack4", 1, 64, torch.float16)
    cache.append(*chunk(1, 1)[1:])
    assert cache.backend == "triton"


@pytest.mark.skipif(not INTERPRETED, reason="a card has no use for the interpreter")
@pytest.mark.parametrize("too_late", [False, True])
def test_the_interpreter_in_a_process_of_its_own(too_late):
    program = f"""
import os
{"import triton" * too_late}
os.environ["TRITON_INTERPRET"] = "1"
import torch, kvpack
x = torch.ones(1, 1, 1, 16)
print(kvpack.LayerCache("fp8", 1, 16, backend="triton").step(x, x, 3 * x).mean().item())
"""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert "set TRITON_INTERPRET=1 before Python starts" in done.stderr if too_late else done.stdout == "3.0\n"
