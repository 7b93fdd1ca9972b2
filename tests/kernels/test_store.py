"""The bytes that the kernels write, against the torch codecs."""

from dataclasses import replace

import pytest
import torch
from support.paged import CANARY, STANDARD_FORMATS, Rig, allowed_error, exact_attention, relative_error

from kvpack.backends import cpu
from kvpack.backends.call import FrozenStatistics
from kvpack.backends.isa import runnable_instruction_sets
from kvpack.codecs.statistics import freeze, unevenness
from kvpack.methods.builtin import PACK_METHODS

PACK_FORMATS = [*(f"pack{bits}" for bits in PACK_METHODS), "pack5+2/pack3+6"]


def store_in_both(rig, keys, values, queries=None, cuts=()):
    twin = rig.with_reference()
    for each in (rig, twin):
        for first, last in zip((0, *cuts), (*cuts, None), strict=True):
            each.store([keys[:, first:last]], [values[:, first:last]], queries and [queries[0][:, first:last]])
    assert rig.canaries_are_whole()
    return twin


@pytest.mark.parametrize("isa", runnable_instruction_sets())
@pytest.mark.parametrize(("factor", "offset"), [(1, 0), (30, 100), (1, 5000)])
def test_a_pages_unevenness_is_the_references(monkeypatch, isa, factor, offset):
    monkeypatch.setenv("KVPACK_CPU_ISA", isa)
    rig, keys = Rig(cpu.bind, "pack4", 2, 48, 256), torch.randn(2, 255, 48)
    keys[1, 128:, 7] = keys[1, 128:, 7] * factor + offset
    rig.store([keys], [keys])
    kernels, slot = cpu.bind(rig.kv), rig.spans[0].slot
    assert kernels.unevenness(slot, 2) == pytest.approx(unevenness(keys[:, 128:192], rig.kv.balance[slot]), rel=1e-4)
    with pytest.raises(ValueError, match="The slot is 99"):
        kernels.unevenness(99, 2)


def rig_with_float16_rows(bind, rows=132):
    rig = Rig(bind, "pack4", 2, 48, 256)
    keys, values = (replace(pool, exact=pool.exact[:, :, :rows].half()) for pool in (rig.kv.keys, rig.kv.values))
    rig.kv = replace(rig.kv, keys=keys, values=values)
    return rig


def test_float32_chunks_are_stored_as_their_float16_rounding(bind):
    rows = torch.randn(2, 2, 250, 48) * torch.logspace(-9, 1, 48)
    rows[:, 0, 200, :3] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    wide, rounded = rig_with_float16_rows(bind), rig_with_float16_rows(bind)
    for first, last in ((0, 1), (1, 70), (70, 250)):
        wide.store(*([side[:, first:last]] for side in rows))
        rounded.store(*([side[:, first:last].half().float()] for side in rows))
    torch.testing.assert_close(wide.stored(0), rounded.stored(0), atol=0, rtol=0, equal_nan=True)
    torch.testing.assert_close(
        wide.stored(0)[0][:, 128:], rows[0, :, 128:].half().float(), atol=0, rtol=0, equal_nan=True
    )


def test_rows_that_do_not_fit_are_refused_before_any_is_stored(bind):
    rig, rows = rig_with_float16_rows(bind, 36), torch.ones(2, 33, 48)
    with pytest.raises(ValueError, match="number of exact rows is 36, but must be from 37"):
        rig.store([rows], [rows])
    with pytest.raises((OverflowError, ValueError), match="does not suit"):
        rig.store([rows[:, :9]], [rows[:, :9] * 1e5])
    assert not (rig.kv.keys.exact == 1).any()


@pytest.mark.parametrize("name", STANDARD_FORMATS)
def test_standard_formats_store_the_same_bytes(bind, name):
    rows = torch.randn(2, 2, 256, 96) * torch.logspace(-7, 5, 256)[:, None]
    rig = Rig(bind, name, 2, 96, 256)
    twin = store_in_both(rig, *rows, cuts=(1, 2, 61, 130))
    assert all(torch.equal(rig.memory[side], twin.memory[side]) for side in ("keys", "values"))


@pytest.mark.parametrize("name", STANDARD_FORMATS)
def test_ties_and_their_neighbours_round_the_same_way(bind, name):
    halves = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16).float().nan_to_num()
    quarters = torch.arange(-24, 25)[torch.randint(49, (1024, 16))] / 4
    quarters[:, 0] = 6
    integers = torch.randint(-254, 255, (256, 64)) / 2
    integers[:, 0] = 127
    ties = torch.cat([halves.view(-1, 64), quarters.view(-1, 64), integers])[None]
    rows = torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2)], 1)
    rig = Rig(bind, name, 1, 64, rows.shape[1])
    rig.kv.keys.scale[:] = 1
    twin = store_in_both(rig, rows, rows)
    assert all(torch.equal(rig.memory[side], twin.memory[side]) for side in ("keys", "values"))


@pytest.mark.parametrize("name", PACK_FORMATS)
@pytest.mark.parametrize("width", [16, 80, 128])
def test_unshaped_pack_rows_match_the_codec(bind, name, width):
    keys, values = torch.randn(2, 2, 330, width)
    keys = keys * torch.logspace(-1, 1, width) + 20 * torch.randn(width)
    rig = Rig(bind, name, 2, width, 330)
    twin = store_in_both(rig, keys, values, cuts=(3, 100, 127, 128, 129))
    torch.testing.assert_close(rig.kv.balance, twin.kv.balance, rtol=1e-4, atol=0)
    for got, wanted, exact in zip(rig.stored(), twin.stored(), (keys, values), strict=True):
        # A tie between two levels or two candidate steps may fall either way, in a few rows.
        apart = (got - wanted).norm(dim=-1) > 0.5 * (exact - wanted).norm(dim=-1)
        assert apart.float().mean() < 0.02
        assert relative_error(got, exact) == pytest.approx(relative_error(wanted, exact), rel=0.01)


@pytest.mark.parametrize("name", PACK_FORMATS)
def test_shaped_rounding_hides_errors_from_the_queries_as_the_codec_does(bind, name):
    keys, values = torch.randn(2, 2, 450, 64)
    queries = torch.randn(4, 450, 64) * torch.logspace(-1.5, 0, 64) @ torch.linalg.qr(torch.randn(64, 64)).Q
    rig, unshaped = Rig(bind, name, 2, 64, 450), Rig(bind, name, 2, 64, 450)
    twin = store_in_both(rig, keys, values, [queries], cuts=(2, 200, 201, 202, 203, 204, 205))
    unshaped.store([keys], [values])

    def score_error(each):
        return float((queries.view(2, -1, 64) @ (each.stored()[0] - keys).mT).norm())

    torch.testing.assert_close(rig.kv.moment, twin.kv.moment, rtol=1e-4, atol=1e-3)
    torch.testing.assert_close(rig.kv.balance, twin.kv.balance, rtol=1e-4, atol=0)
    assert score_error(rig) == pytest.approx(score_error(twin), rel=0.03)
    assert score_error(rig) < 0.8 * score_error(unshaped)


@pytest.mark.parametrize("name", [*PACK_FORMATS, "int8", "nvfp4"])
@pytest.mark.parametrize("length", [5, 77, 101])
def test_a_page_that_is_cut_back_keeps_its_codes(bind, name, length):
    first, second = torch.randn(2, 2, 300, 48) + 3
    rig = Rig(bind, name, 2, 48, 450)
    rig.store([first], [first])
    rig.cut(length)
    kept = rig.stored()
    twin = store_in_both(rig, second, second, cuts=(10,))
    for got, wanted, before in zip(rig.stored(), twin.stored(), kept, strict=True):
        torch.testing.assert_close(got[:, :length], before, rtol=1e-5, atol=1e-5)
        error, wanted_error = (relative_error(rows[:, length:128], second[:, : 128 - length]) for rows in (got, wanted))
        assert error == pytest.approx(wanted_error, rel=0.03)


def uneven_queries(tokens):
    return torch.randn(2, tokens, 32) * torch.logspace(-1.5, 0, 32) @ torch.linalg.qr(torch.randn(32, 32)).Q


def frozen_rig(bind, queries, **changes):
    """The second head is not shaped."""
    rig, moment = Rig(bind, "pack4", 2, 32, 450), queries.mT @ queries
    moment[1] = 0
    frozen = FrozenStatistics(*freeze(torch.rand(2, 32) + 0.5, moment))
    rig.kv = replace(rig.kv, balance=None, moment=None, frozen=frozen, **changes)
    return rig


def test_frozen_statistics_shape_the_keys_and_never_change(bind):
    (keys, values), queries = torch.randn(2, 2, 450, 32), uneven_queries(450)
    rig = frozen_rig(bind, queries)
    twin = store_in_both(rig, keys, values, [queries], cuts=(2, 200, 201))
    assert all(map(torch.equal, rig.kv.frozen, twin.kv.frozen))
    got, wanted = ((queries @ (each.stored()[0] - keys).mT).norm(dim=(1, 2)) for each in (rig, twin))
    torch.testing.assert_close(got, wanted, rtol=0.05, atol=0)
    assert got[0] < 0.8 * got[1]
    (out,), _ = rig.attend([queries[:, -1:]])
    assert relative_error(out, exact_attention(queries[:, -1:], *rig.stored(), 449)[0]) < allowed_error("pack4")


def test_a_page_is_encoded_once_by_the_write_that_fills_it(bind):
    keys, values = torch.randn(2, 2, 330, 32)
    rig = frozen_rig(bind, uneven_queries(100), encodes_when_full=True)
    twin, blocks = rig.with_reference(), rig.kv.block_table[0].long()
    for first, last in ((0, 63), (63, 64), (64, 65), (65, 128), (128, 129), (129, 330)):
        for each in (rig, twin):
            each.memory["keys"].fill_(CANARY), each.memory["values"].fill_(CANARY)
            each.store([keys[:, first:last]], [values[:, first:last]])
        for pool, wanted in ((rig.kv.keys, twin.kv.keys), (rig.kv.values, twin.kv.values)):
            written = (pool.pages[blocks] != CANARY).flatten(1).any(1).nonzero()[:, 0]
            assert written.tolist() == list(range(first // 64, last // 64))
            assert (pool.pages[blocks[written]] != wanted.pages[blocks[written]]).sum() <= 100 * len(written)


def test_without_a_moment_the_keys_alone_set_the_balance(bind):
    keys = torch.randn(2, 200, 32) * torch.logspace(-1, 1, 32)
    rig = Rig(bind, "pack4", 2, 32, 200)
    rig.kv = replace(rig.kv, moment=None)
    twin = store_in_both(rig, keys, keys, [uneven_queries(200)])
    torch.testing.assert_close(rig.kv.balance, twin.kv.balance, rtol=1e-4, atol=0)
