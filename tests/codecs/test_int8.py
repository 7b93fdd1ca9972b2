"""int8 against Python's decimal rounding, and its bytes against the documented order."""

from decimal import ROUND_HALF_UP, Decimal

import numpy as np
import pytest
from support.codec_pages import as_rows, blocks_led_by, decode, encode, with_neighbours

WIDTH = 32
SIDES = ["keys", "values"]


def expected_fields(rows):
    scales = np.maximum(np.abs(rows).max(1) / np.float32(127), np.float32(1e-6))
    scaled = rows * (np.float32(1) / scales)[:, None]
    levels = [[int(Decimal(float(x)).to_integral_value(ROUND_HALF_UP)) for x in row] for row in scaled]
    return np.clip(levels, -128, 127), scales


def byte_of(token, channel, side):
    depth, lane, lanes = (channel, token, 64) if side == "keys" else (token, channel, WIDTH)
    return (depth // 4 * lanes + lane) * 4 + depth % 4


def as_pages(levels, scales, side):
    pages = np.zeros((len(levels) // 64, 64 * WIDTH + 64 * 4), np.uint8)
    for (token, channel), level in np.ndenumerate(levels):
        pages[token // 64, byte_of(token % 64, channel, side)] = level + 128
    pages[:, 64 * WIDTH :] = scales.astype("<f4").view(np.uint8).reshape(len(pages), -1)
    return pages


@pytest.mark.parametrize("side", SIDES)
def test_every_code_decodes(side):
    levels = np.resize(np.r_[-128:128, 5], (64, WIDTH))
    scales = np.linspace(0.01, 3, 64, dtype=np.float32)
    rows = decode("int8", as_pages(levels, scales, side), WIDTH, side)
    np.testing.assert_array_equal(rows, levels.astype(np.float32) * scales[:, None])


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("scale", [1, 2**-7, 0.37])
def test_every_value_and_every_tie_rounds_half_away_from_zero(side, scale):
    numbers = np.r_[-127:128, with_neighbours(np.arange(-126.5, 127))]
    rows = as_rows(blocks_led_by(127, numbers, WIDTH) * np.float32(scale), WIDTH)
    np.testing.assert_array_equal(encode("int8", rows, side), as_pages(*expected_fields(rows), side))


def test_ties_are_not_rounded_to_even():
    stored = decode("int8", encode("int8", as_rows([127, 0.5, 2.5, -0.5, -2.5, 0.49999997], WIDTH)), WIDTH)
    assert stored[0, :6].tolist() == [127, 1, 3, -1, -3, 0]


@pytest.mark.parametrize("side", SIDES)
def test_rows_of_any_magnitude_and_the_smallest_scale(side):
    rows = as_rows(np.random.default_rng(0).normal(size=(64, WIDTH)) * np.logspace(-9, 9, 64)[:, None], WIDTH)
    levels, scales = expected_fields(rows)
    assert scales.min() == np.float32(1e-6)
    np.testing.assert_array_equal(encode("int8", rows, side), as_pages(levels, scales, side))
