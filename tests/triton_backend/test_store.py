"""The bytes that the kernels write, against the torch codecs."""

import pytest
import torch
from support.paged import PACK_FORMATS, STANDARD_FORMATS, Rig, relative_error
from support.triton_rig import GuardedKernels, assert_same_bytes, assert_same_codes, filled, store_in_both


@pytest.mark.parametrize("name", STANDARD_FORMATS)
def test_standard_formats_store_the_same_bytes(name):
    rows = torch.randn(2, 2, 192, 96) * torch.logspace(-9, 6, 192)[:, None]
    rig = Rig(GuardedKernels, name, 2, 96, 192)
    assert_same_bytes(rig, store_in_both(rig, *rows, cuts=(1, 61)))


@pytest.mark.parametrize("name", STANDARD_FORMATS)
def test_ties_and_their_neighbours_round_the_same_way(name):
    # These have five mantissa bits, which covers every tie of both FP8 types.
    floats = torch.arange(-(2**15), 2**15, 32).to(torch.int16).view(torch.float16).float().nan_to_num()
    floats = torch.cat([floats, floats[:512] * (1 + 2**-8), floats[:512] * (1 + 2**-11)])
    quarters = torch.arange(-24, 25)[torch.randint(49, (96, 16))] / 4
    quarters[:, 0] = 6
    halves = torch.randint(-254, 255, (16, 96)) / 2
    halves[:, 0] = 127
    ties = torch.cat([floats.view(-1, 96), quarters.view(-1, 96), halves])[None]
    rows = torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2)], 1)
    rig = Rig(GuardedKernels, name, 1, 96, rows.shape[1])
    rig.kv.keys.scale[:] = 1
    assert_same_bytes(rig, store_in_both(rig, rows, rows))


@pytest.mark.parametrize("name", STANDARD_FORMATS)
def test_infinities_and_subnormals_read_back_as_the_codecs_have_them(name):
    rows = torch.randn(1, 64, 96)
    rows[0, 3, 5], rows[0, 4, 40], rows[0, 5, 70] = torch.inf, -torch.inf, torch.nan
    rows[0, 6] *= 1e-39
    rows[0, 7], rows[0, 8], rows[0, 9] = 0.0, -0.0, 3e38
    rig = Rig(GuardedKernels, name, 1, 96, 64)
    twin = store_in_both(rig, rows, rows)
    torch.testing.assert_close(rig.stored(), twin.stored(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("name", "width"), [*((name, 128) for name in PACK_FORMATS), ("pack3", 80), ("pack4", 16), ("pack2", 512)]
)
def test_pack_formats_store_the_unshaped_codes(name, width):
    keys, values = torch.randn(2, 1, 330, width)
    keys = keys * torch.logspace(-1, 1, width) + 20 * torch.randn(width)
    keys = (keys * 256).round() / 256  # exact sums, so that no page's mean rounds two ways
    rig = Rig(GuardedKernels, name, 1, width, 330)
    twin = store_in_both(rig, keys, values, cuts=(3, 127, 128))
    torch.testing.assert_close(rig.kv.balance, twin.kv.balance, rtol=1e-4, atol=0)
    assert_same_codes(rig, twin)


@pytest.mark.parametrize("width", [64, 80])
def test_queries_feed_the_moment_and_the_balance(width):
    keys, values = torch.randn(2, 2, 134, width)
    queries = torch.randn(4, 134, width) * torch.logspace(-1.5, 0, width)
    queries[1, 20, 3] = torch.nan
    rig = Rig(GuardedKernels, "pack4", 2, width, 134, dtype=torch.float16)
    twin = store_in_both(rig, keys, values, queries, cuts=(2, 131, 132, 133))
    torch.testing.assert_close(rig.kv.moment, twin.kv.moment, rtol=1e-4, atol=1e-3)
    torch.testing.assert_close(rig.kv.balance, twin.kv.balance, rtol=1e-4, atol=0)


@pytest.mark.parametrize("name", [*PACK_FORMATS, "int8", "nvfp4"])
def test_a_page_that_is_cut_back_keeps_its_codes(name):
    rig, length = filled(name, [200]), 101
    rig.cut(length)
    kept, new = rig.stored(), torch.randn(1, 100, 64)
    twin = store_in_both(rig, new, new)
    for got, wanted, before in zip(rig.stored(), twin.stored(), kept, strict=True):
        torch.testing.assert_close(got[:, :length], before, rtol=1e-5, atol=1e-5)
        error, wanted_error = (relative_error(rows[:, length:128], new[:, : 128 - length]) for rows in (got, wanted))
        assert error == pytest.approx(wanted_error, rel=0.01)
