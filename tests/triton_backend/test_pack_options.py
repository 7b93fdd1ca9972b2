"""Widths by head, shaped rounding, frozen statistics and early encoding, against the unpatched torch backend."""

from dataclasses import replace

import pytest
import torch
from support.paged import Rig, relative_error
from support.triton_mode import DEVICE
from support.triton_rig import (
    EVERY_WIDTH,
    GuardedKernels,
    assert_close,
    assert_same_codes,
    check_attend,
    filled,
    store_in_both,
)

from kvpack.backends import reference
from kvpack.backends.call import FrozenStatistics
from kvpack.backends.triton import bind
from kvpack.codecs.statistics import HeadStatistics, freeze


def activations(kv_heads, tokens, width):
    """Queries, keys and values. Queries lie near a few directions, which is what shaping profits from."""
    directions = torch.randn(kv_heads, 1, 8, width)
    queries = torch.randn(kv_heads, 2, tokens, 8) @ directions + torch.randn(kv_heads, 2, tokens, width) / 2
    keys, values = torch.randn(2, kv_heads, tokens, width)
    keys = keys * torch.logspace(-0.5, 0.5, width) + 3 * torch.randn(width)
    return queries.flatten(0, 1) / 4, (keys * 256).round() / 256, values  # exact sums, so that means round one way


def with_frozen(rig, queries, keys, **fields):
    seen = HeadStatistics()
    seen.add(queries, keys)
    frozen = FrozenStatistics(*freeze(seen.balance(), seen.query_moment()))
    rig.kv = replace(rig.kv, balance=None, moment=None, frozen=frozen, **fields)
    return rig


def attention_kl(rig, queries, keys):
    """Of the attention weights over the sealed keys."""
    sealed = rig.spans[0].sealed
    exact, got = (
        (queries.unflatten(0, (len(keys), -1)) @ rows[:, None, :sealed].mT * keys.shape[-1] ** -0.5).log_softmax(-1)
        for rows in (keys, rig.stored()[0])
    )
    return float((exact.exp() * (exact - got)).sum(-1).mean())


@pytest.mark.parametrize(("name", "width"), [("pack5", 64), ("pack5", 48), ("pack6", 80), (EVERY_WIDTH, 48)])
def test_new_widths_are_stored_and_read(name, width):
    heads = 6 if name == EVERY_WIDTH else 1
    queries, keys, values = activations(heads, 195, width)
    rig = Rig(GuardedKernels, name, heads, width, 195)
    assert_same_codes(rig, store_in_both(rig, keys, values))
    check_attend(rig, [queries[:, -2:]])


@pytest.mark.parametrize(
    ("name", "width", "frozen"), [("pack4", 64, False), ("pack3", 48, False), ("pack2", 128, True), ("pack8", 32, True)]
)
def test_shaped_keys_are_as_faithful_as_the_codecs(name, width, frozen):
    queries, keys, values = activations(1, 200, width)
    rig, unshaped = (Rig(bind_to, name, 1, width, 200) for bind_to in (GuardedKernels, reference.bind))
    twin = store_in_both(with_frozen(rig, queries, keys) if frozen else rig, keys, values, queries, cuts=(150,))
    unshaped.store([keys], [values])
    ours, wanted, plain = (attention_kl(each, queries, keys) for each in (rig, twin, unshaped))
    assert ours == pytest.approx(wanted, rel=0.05) and ours < plain / 2
    # One flipped tie changes the rest of its row, so only most rows are the same.
    differences = (rig.stored()[0] - twin.stored()[0]).norm(dim=-1) / (twin.stored()[0] - keys).norm(dim=-1).max()
    assert (differences > 0.2).float().mean() < 0.05


def test_a_head_without_factors_is_rounded_plainly():
    queries, keys, values = activations(2, 130, 32)
    rig = with_frozen(Rig(GuardedKernels, "pack4+3", 2, 32, 130), queries, keys)
    rig.kv.frozen.shaping[1] = torch.nan
    rig.kv.frozen.shaping[1, 0, 0] = 0
    assert_same_codes(rig, store_in_both(rig, keys, values))


def test_a_balance_without_a_moment_comes_from_the_keys_alone():
    queries, keys, values = activations(1, 130, 32)
    rig = Rig(GuardedKernels, "pack4", 1, 32, 130)
    rig.kv = replace(rig.kv, moment=None)
    twin = store_in_both(rig, keys, values, queries)
    torch.testing.assert_close(rig.kv.balance, twin.kv.balance, rtol=1e-4, atol=0)
    assert_same_codes(rig, twin)


@pytest.mark.parametrize("mode", ["running", "frozen", "when full"])
def test_decode_steps_seal_pages_as_the_reference_does(mode):
    queries, keys, values = activations(2, 195, 32)
    rig = Rig(reference.bind, "pack5+2/pack4", 2, 32, 195)
    if mode != "running":
        with_frozen(rig, queries, keys, encodes_when_full=mode == "when full")
    rig.store([keys[:, :188]], [values[:, :188]], [queries[:, :188]])
    twin, rig.bind = rig.with_reference(), GuardedKernels
    for first, last in ((188, 189), (189, 190), (190, 195)):
        chunk = [[x[:, first:last]] for x in (queries, keys, values)]
        assert_close(rig, rig.step(*chunk), twin.step(*chunk))
    torch.testing.assert_close(rig.kv.moment, twin.kv.moment, rtol=1e-4, atol=1e-3)
    assert_same_codes(rig, twin)
    for side, memory in rig.memory.items():  # also the page that is encoded but still read from the exact rows
        assert (memory != twin.memory[side]).float().mean() < 0.01


def test_exact_rows_may_lie_apart():
    rig = filled("pack4", [140, 70], kv_heads=2)
    apart = [torch.stack([pool.exact, pool.exact * torch.nan], 1)[:, 0] for pool in (rig.kv.keys, rig.kv.values)]
    rig.kv = replace(rig.kv, keys=replace(rig.kv.keys, exact=apart[0]), values=replace(rig.kv.values, exact=apart[1]))
    twin, chunk = rig.with_reference(), [[torch.randn(2, 1, 64)] * 2] * 3
    for _ in range(2):
        assert_close(rig, rig.step(*chunk), twin.step(*chunk))


@pytest.mark.parametrize(
    ("name", "width"), [("pack4/pack3", 64), (EVERY_WIDTH, 48), ("int8/fp8_e4m3", 80), ("mxfp4/nvfp4", 64)]
)
def test_unpacked_rows_are_what_the_codecs_read(name, width):
    rig = filled(name, [10, 230], 6 if name == EVERY_WIDTH else 2, width, dtype=torch.float32)
    rig.describe([torch.empty(1, 0)] * 2, writing=False)
    kernels = bind(GuardedKernels(rig.kv).move(rig.kv))
    for first, last in ((0, 230), (70, 131)):
        for rows, wanted in zip(kernels.unpack(1, first, last, torch.float32), rig.stored(1), strict=True):
            assert rows.device.type == DEVICE.type and relative_error(rows.cpu(), wanted[:, first:last]) < 1e-5
