"""What a cache holds, by its own account and by the system's."""

import copy
import os
import subprocess
import sys

import pytest
import torch
from support.paged import PACK_FORMATS, relative_error

from kvpack import LayerCache, LayerCalibration, get_kv_cache_quant_method
from kvpack.backends.call import AttentionOptions
from kvpack.cache import memory

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

GROW_A_CACHE = """
import torch, kvpack
def status(key):
    return 1024 * int(open("/proc/self/status").read().partition(key)[2].split()[0])
q, k = torch.randn(1, 32, 1, 128).bfloat16(), torch.randn(1, 8, 500, 128).bfloat16()
def grow(chunks):
    layer = kvpack.LayerCache("pack4", 8, 128, torch.bfloat16)
    for _ in range(chunks):
        layer.append(k, k)
    layer.attend(q)
    return layer
grow(1)
open("/proc/self/clear_refs", "w").write("5")
before = status("VmRSS:")
layer = grow(66)
print(layer.nbytes, status("VmHWM:") - before)
"""

# `os` is emptied after kvpack's modules, as long as something still holds those.
KEEP_A_CACHE_TO_THE_END = """
import os, sys, torch, kvpack
os.layer = kvpack.LayerCache("pack4", 1, 64, torch.float32)
os.layer.append(*torch.randn(2, 1, 1, 200, 64))
os.modules = list(sys.modules.values())
"""


@pytest.mark.parametrize("name", PACK_FORMATS)
@pytest.mark.parametrize("width", range(64, 513, 16))
def test_a_page_costs_at_most_four_tenths_of_a_bit_more(name, width):
    method = get_kv_cache_quant_method(name)
    page_bits = 8 * (method.page_bytes(width, "keys") + method.page_bytes(width, "values"))
    assert page_bits / (2 * 64 * width) <= method.bits + 0.4


@linux_only
def test_pack4_holds_what_it_reports_and_never_more_while_it_grows():
    # Left to itself, glibc keeps a few MiB of freed temporaries or does not, by the luck of the addresses.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": str(2**17)}
    printed = subprocess.check_output([sys.executable, "-c", GROW_A_CACHE], text=True, env=environment)
    reported, peak = (8 * int(size) / (2 * 8 * 33000 * 128) for size in printed.split())
    assert 4.25 < reported <= 4.5
    assert 0.95 * reported < peak <= 5


def test_a_cache_that_outlives_the_modules_ends_quietly():
    assert subprocess.check_output([sys.executable, "-c", KEEP_A_CACHE_TO_THE_END], stderr=subprocess.STDOUT) == b""


@pytest.mark.parametrize("remap", [True, False])
def test_a_pool_that_outgrows_its_reservation_keeps_its_tokens(monkeypatch, remap):
    class Unmovable(memory.mmap.mmap):
        def resize(self, size):
            raise SystemError("no mremap")

    monkeypatch.setattr(memory, "RESERVED_BYTES", 2**21)
    monkeypatch.setattr(memory, "MOVE_BYTES", 2**20)
    if not remap:
        monkeypatch.setattr(memory.mmap, "mmap", Unmovable)
    layer, rows = LayerCache("float32", 4, 128), torch.randn(1, 4, 12000, 128)
    layer.append(rows[:, :, :100], rows[:, :, :100])
    early = copy.deepcopy(layer)
    for part in rows[:, :, 100:].split(700, 2):
        layer.append(part, part)
    assert torch.equal(layer.dequantize()[1], rows)
    assert torch.equal(early.dequantize()[0], rows[:, :, :100])


@pytest.mark.parametrize("frozen", [False, True])
def test_a_float32_layer_is_smaller_than_16_bits_from_320_tokens(frozen):
    """The shape is SmolLM2-135M's."""
    known = LayerCalibration(1.0, 1.0, torch.ones(3, 64), torch.eye(64).repeat(3, 1, 1), frozen=True)
    layer, shares = LayerCache("pack4", 3, 64, calibration=known if frozen else None), {}
    for length, row in enumerate(torch.randn(2048, 1, 3, 1, 64), 1):
        layer.append(row, row)
        shares[length] = layer.nbytes / (length * 2 * 3 * 64 * 2)
    assert max(shares[length] for length in range(320, 2049)) < 1 and shares[2048] < 1 / 2.7
    assert 20 * shares[20] < 55 * shares[55] < 90 * shares[90] < 120 * shares[120]


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize(("side", "factor"), [(0, 1e3), (0, 1e-7), (1, 1e6), (1, 1e-7)])
@pytest.mark.parametrize("tokens", [1, 40])
def test_a_row_that_float16_cannot_hold_widens_the_exact_rows(backend, side, factor, tokens):
    layer, q, rows = (
        LayerCache("pack4", 2, 32, backend=backend),
        torch.randn(1, 2, tokens, 32),
        torch.randn(2, 1, 2, 50 + tokens, 32),
    )
    rows[side, :, 1, -1] *= factor
    layer.append(*rows[:, :, :, :50])
    early = copy.deepcopy(layer)
    layer.step(q, *rows[:, :, :, 50:])
    held = torch.stack(layer.dequantize())
    assert torch.equal(held[:, :, :, 50:], rows[:, :, :, 50:])
    assert torch.equal(held[:, :, :, :50], rows[:, :, :, :50].half().float())
    assert torch.equal(torch.stack(early.dequantize()), held[:, :, :, :50]) and early.nbytes < layer.nbytes


def test_max_tokens_allocates_once():
    layer, rows = LayerCache("pack4", 2, 64, max_tokens=1000), torch.randn(1, 2, 1000, 64)
    layer.append(rows[:, :, :1], rows[:, :, :1])
    allocated = layer.nbytes
    layer.append(rows[:, :, 1:], rows[:, :, 1:])
    assert layer.nbytes == allocated


def test_beams_share_their_pages():
    one, four, rows = LayerCache("pack4", 3, 64), LayerCache("pack4", 3, 64), torch.randn(4, 3, 4000, 64)
    one.append(rows[:1], rows[:1])
    four.append(rows, rows)
    four.select([2, 2, 2, 2])
    assert four.nbytes < 1.7 * one.nbytes


@pytest.mark.parametrize("name", ["pack4", "float16"])
def test_a_window_frees_old_pages_and_changes_no_result(name):
    freed, kept, options, sizes = LayerCache(name, 1, 32), LayerCache(name, 1, 32), AttentionOptions(window=200), []
    for q, k, v in torch.randn(100, 3, 1, 1, 25, 32):
        assert torch.equal(freed.step(q, k, v, options), kept.step(q, k, v, options))
        freed.keep_last(199)
        sizes.append(freed.nbytes)
    assert max(sizes[50:]) < 1.02 * max(sizes[:50]) and sizes[-1] < kept.nbytes / 2
    with pytest.raises(ValueError, match="freed"):
        freed.drop_last(100)


def test_a_deleted_copy_gives_its_pages_back():
    layer, rows = LayerCache("float16", 1, 64), torch.randn(1, 1, 640, 64)
    layer.append(rows, rows)
    for _ in range(20):
        copy.deepcopy(layer).append(rows, rows)
    assert len(layer._model.tables[0].pool.references) == 20


def test_a_pool_past_two_gibibytes_is_right_at_its_far_end():
    layer, rows = LayerCache("float32/pack2", 2, 512, value_dim=16), torch.randn(1, 2, 4096, 512)
    for _ in range(129):
        layer.append(rows, rows[..., :16])
    needle, answer = 3 * torch.randn(1, 2, 1, 512), torch.randn(1, 2, 1, 16).half().float()  # as exact rows hold it
    layer.append(needle, answer)
    assert layer.nbytes > 2**31
    assert relative_error(layer.attend(needle), answer) < 1e-5
