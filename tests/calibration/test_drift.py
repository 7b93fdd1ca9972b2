"""Keys that are unlike a sequence's first ones must be held, or be warned of."""

import pytest
import torch
from support.measuring import warnings_in
from support.paged import exact_attention, relative_error

import kvpack
from kvpack.backends.call import AttentionOptions
from kvpack.calibration import RuinCheck

TOKENS, WIDTH = 1024, 64


def growing_from(start, factor=60):
    """Two key channels of the first head grow, which their queries make up for."""
    torch.manual_seed(0)
    q, (k, v) = 1.5 * torch.randn(1, 4, TOKENS, WIDTH), torch.randn(2, 1, 2, TOKENS, WIDTH)
    k[:, 0, start:, [3, 21]] *= factor
    q[:, :2, :, [3, 21]] /= factor
    return q, k, v


def read_in_two(q, k, v, backend="auto"):
    cache, check = kvpack.LayerCache("pack4", 2, WIDTH, backend=backend), RuinCheck([0])
    for chunk in zip(*(x.chunk(2, 2) for x in (q, k, v)), strict=True):
        cache.step(*chunk)
        check.observe(cache, *chunk, AttentionOptions())
    return cache, relative_error(
        cache.attend(q[:, :, -8:])[0], exact_attention(q[0, :, -8:], k[0], v[0], TOKENS - 8)[0]
    )


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_keys_that_grow_within_the_first_chunk_are_held(caplog, backend):
    steady, steady_error = read_in_two(*growing_from(0), backend)
    late, late_error = read_in_two(*growing_from(140), backend)
    assert late_error < 1.3 * steady_error and not warnings_in(caplog)
    assert torch.equal(late.balance(0)[1], steady.balance(0)[1])


def test_keys_that_grow_later_are_warned_of_once(caplog):
    assert read_in_two(*growing_from(600))[1] > 0.5
    [warning] = warnings_in(caplog)
    assert "By token 1024, the keys in layer 0" in warning and "kvpack calibrate" in warning


def test_an_ordinary_opening_sets_the_balance_whatever_the_chunks():
    _, k, v = growing_from(0)
    whole, parts = (kvpack.LayerCache("pack4", 2, WIDTH) for _ in range(2))
    whole.append(k, v)
    for chunk in zip(k.split(100, 2), v.split(100, 2), strict=True):
        parts.append(*chunk)
    assert torch.equal(whole.balance(0), parts.balance(0))


def test_an_offset_that_a_page_cannot_hold_is_named(caplog):
    _, k, v = growing_from(0, 1)
    kvpack.LayerCache("pack8", 2, WIDTH).append(k + 3e5 * (torch.arange(WIDTH) == 7), v)
    assert "past the 65,504" in warnings_in(caplog)[0]
