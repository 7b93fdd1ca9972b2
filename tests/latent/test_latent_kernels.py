"""The torch and C++ kernels of latent and sparse attention."""

from functools import partial

import pytest
import torch
from support.latent import OPTIONS, LatentRig, random_selection
from support.paged import CANARY, FORMATS, PLAIN, allowed_error
from support.replay import REPLAYED, ReplayKernels

from kvpack.backends import cpu, reference
from kvpack.backends.isa import runnable_instruction_sets
from kvpack.bench.timing import using_threads

MIXED = ["pack4/bfloat16", "pack3/int8", "int8/pack2", "fp8_e4m3/pack4", "pack4/pack8", "pack8/nvfp4"]


def binder(name, monkeypatch):
    if name in REPLAYED:
        return partial(ReplayKernels, name)
    if name == "torch":
        return reference.bind
    monkeypatch.setenv("KVPACK_CPU_ISA", name)
    return cpu.bind


@pytest.fixture(params=["torch", *runnable_instruction_sets()])
def bind(request, monkeypatch):
    return binder(request.param, monkeypatch)


@pytest.fixture(params=["torch", *runnable_instruction_sets(), *REPLAYED])
def bind_any_build(request, monkeypatch):
    return binder(request.param, monkeypatch)


@pytest.mark.parametrize("name", FORMATS + MIXED)
def test_every_format_in_a_ragged_batch(bind_any_build, name):
    rig = LatentRig(bind_any_build, name, [250, 2, 0], widths=(96, 32))
    rig.check_step(rig.queries(6, [12, 3, 1]), allowed_error(name))
    rig.check_step(rig.queries(3, [2, 1, 1]), 1e-5, selected=random_selection([262, 5, 1], [2, 1, 1], 100))


def test_a_chunk_of_several_tiles_and_pages(bind):
    rig = LatentRig(bind, "pack4", [333, 0])
    rig.check_step(rig.queries(5, [70, 140]), allowed_error("pack4"))
    rig.check_attend(rig.queries(70, [2, 1]), 1e-5, selected=random_selection([400, 140], [2, 1], 100))


@pytest.mark.parametrize("name", ["pack3", "pack5"])
@pytest.mark.parametrize("widths", [(16, 16), (80, 48)])
def test_widths_that_leave_half_a_group(bind_any_build, name, widths):
    rig = LatentRig(bind_any_build, name, [200], widths)
    rig.check_attend(rig.queries(4, [1]), allowed_error(name))
    rig.check_attend(rig.queries(4, [1]), 1e-5, selected=random_selection([200], [1], 150))


def test_deepseeks_shape_over_a_split_context(bind):
    rig = LatentRig(bind, "pack4", [1100], (512, 64), dtype=torch.bfloat16)
    with using_threads(2):
        for heads, spread in ((16, 1), (16, 3), (16, 10), (128, 2)):
            rig.check_step(rig.queries(heads, [1], spread), allowed_error("pack4"))


def test_the_widest_sums_do_not_overflow(bind_any_build):
    """Rows and queries of one sign and size make every product the largest."""
    rig = LatentRig(reference.bind, "int8", [0], (512, 128))
    rig.store([torch.ones(1, 70, 512)], [torch.ones(1, 70, 128)])
    rig.bind = bind_any_build
    rig.check_attend([torch.full((2, 1, 640), 0.01)], allowed_error("int8"))


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("name", ["pack4", "float16"])
def test_options(bind, name, option):
    rig = LatentRig(bind, name, [400, 90], dtype=torch.float16)
    rig.check_step(rig.queries(20, [9, 1]), allowed_error(name), OPTIONS[option])
    rig.check_attend(rig.queries(20, [2, 2]), allowed_error(name), OPTIONS[option], ahead=True)
    rig.check_attend(rig.queries(20, [2, 2]), 1e-5, OPTIONS[option], random_selection([400, 90], [2, 2], 200))


def test_a_page_that_was_cut_and_a_start_within_a_page(bind):
    rig = LatentRig(bind, "pack4", [400])
    rig.cut(230)
    rig.spans[0] = rig.spans[0]._replace(start=70)
    for _ in range(2):
        rig.check_step(rig.queries(4, [90]), allowed_error("pack4"))


def test_the_first_seal_sets_a_balance_from_the_latent_alone(bind):
    rig, twin = (LatentRig(each, "pack4", [0]) for each in (bind, reference.bind))
    rows = rig.rows([200])
    rig.store(*rows, rig.queries(4, [200]))
    twin.store(*rows)
    torch.testing.assert_close(rig.kv.balance, twin.kv.balance)
    assert rig.kv.balance.std() > 0.05


def test_a_query_that_selects_nothing_gets_zeros(bind):
    rig = LatentRig(bind, "pack4", [200])
    rig.check_attend(rig.queries(4, [1]), 1e-5, selected=[torch.full((1, 8), -1, dtype=torch.int32)])


@pytest.mark.parametrize("name", ["pack4", "pack3/fp8_e4m3", "int8"])
def test_a_selection_among_ordinary_keys_and_values(bind, name):
    lengths, counts = [1400, 40], [2, 1]
    rig = LatentRig(bind, name, lengths, (64, 32), kv_heads=2)
    with using_threads(2):
        rig.check_step(rig.queries(6, counts), 1e-5, selected=random_selection(lengths, counts, 1100))


def test_tokens_that_are_not_selected_are_not_read():
    rig = LatentRig(cpu.bind, "pack4", [400])
    queries, selected = rig.queries(4, [1]), [torch.arange(64, 128, dtype=torch.int32)[None]]
    rig.check_attend(queries, 1e-5, selected=selected)
    rig.kv.keys.pages[rig.kv.block_table[0, 2:].long()] = CANARY
    out = torch.empty(1, 4, 1, 64)
    cpu.bind(rig.kv).attend(queries[0][None], out, None, PLAIN, False, selected[0][None])
    assert out.isfinite().all()
    cpu.bind(rig.kv).attend(queries[0][None], out, None, PLAIN, False)
    assert out.isnan().all()


@pytest.mark.parametrize(
    ("q_width", "out_width", "selected", "words"),
    [
        (64, 64, None, "q of width 80 and out of width 64, not 64 and 64"),
        (80, 16, None, "not 80 and 16"),
        (80, 64, torch.zeros(1, 2, 4, dtype=torch.int32), r"\[batch, tokens, count\]"),
        (80, 64, torch.zeros(1, 1, 4, dtype=torch.int64), "int32"),
    ],
)
def test_a_call_of_the_wrong_shape_is_refused(q_width, out_width, selected, words):
    rig = LatentRig(cpu.bind, "pack4", [10])
    kernels = rig.describe(rig.queries(4, [1]), writing=False)
    with pytest.raises(ValueError, match=words):
        kernels.attend(torch.zeros(1, 4, 1, q_width), torch.zeros(1, 4, 1, out_width), None, PLAIN, False, selected)
