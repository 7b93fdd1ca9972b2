"""The FP4 formats against ml_dtypes' E2M1, E4M3 and E8M0, and against compressed-tensors."""

import math

import numpy as np
import pytest
import torch
from ml_dtypes import float4_e2m1fn, float8_e4m3fn, float8_e8m0fnu
from support.codec_pages import as_rows, blocks_led_by, decode, encode, with_neighbours

WIDTH = 128
BLOCKS = {"nvfp4": 16, "fp4_mx_block16": 16, "mxfp4": 32}
E2M1 = np.arange(16, dtype=np.uint8).view(float4_e2m1fn).astype(np.float32)
TIES = (E2M1[:7] + E2M1[1:8]) / 2


def scale_byte(name, amax, g):
    if name == "nvfp4":
        return np.minimum(amax / (np.float32(6) * np.float32(g)), np.float32(448)).astype(float8_e4m3fn).view(np.uint8)
    if name == "fp4_mx_block16":
        return math.ceil(math.log2(max(amax / np.float32(6), 1e-10))) + 127
    return max(math.floor(math.log2(amax)) - 2 + 127, 0) if amax else 0


def scale_values(name, scale_bytes, g):
    if name == "nvfp4":
        return scale_bytes.view(float8_e4m3fn).astype(np.float32) * np.float32(g)
    return scale_bytes.view(float8_e8m0fnu).astype(np.float32)


def as_pages(codes, scale_bytes, side="keys"):
    """The documented layout, written out by index."""
    codes = codes.reshape(-1, 64, WIDTH).astype(np.uint8)
    data = np.zeros((len(codes), 64 * WIDTH // 2), np.uint8)
    for token, channel in np.ndindex(64, WIDTH):
        depth, lane, lanes = (channel, token, 64) if side == "keys" else (token, channel, WIDTH)
        data[:, (depth // 8 * lanes + lane) * 4 + depth % 4] |= codes[:, token, channel] << (depth % 8 // 4 * 4)
    return np.c_[data, scale_bytes.reshape(len(data), 64, -1).transpose(0, 2, 1).reshape(len(data), -1)]


def expected_pages(name, rows, g=1.0, side="keys"):
    blocks = rows.reshape(-1, BLOCKS[name])
    scale_bytes = np.array([scale_byte(name, amax, g) for amax in np.abs(blocks).max(1)], np.uint8)
    scales = scale_values(name, scale_bytes, g)[:, None]
    scaled = np.divide(blocks, scales, out=np.zeros_like(blocks), where=scales > 0).clip(-6, 6)
    if name == "fp4_mx_block16":
        scaled = np.where(np.isin(np.abs(scaled), TIES), scaled * np.float32(1.01), scaled)
    return as_pages(scaled.astype(float4_e2m1fn).view(np.uint8), scale_bytes, side)


@pytest.mark.parametrize(("name", "g"), [("nvfp4", 1.0), ("nvfp4", 0.0123), ("fp4_mx_block16", 1.0), ("mxfp4", 1.0)])
def test_every_code_decodes_under_every_scale(name, g):
    scale_bytes = np.arange(512).astype(np.uint8)
    codes = np.resize(np.arange(16), (512, BLOCKS[name]))
    with np.errstate(over="ignore"):
        expected = E2M1[codes] * scale_values(name, scale_bytes, g)[:, None]
    np.testing.assert_array_equal(decode(name, as_pages(codes, scale_bytes), WIDTH, scale=g).ravel(), expected.ravel())


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.parametrize("side", ["keys", "values"])
def test_every_value_and_every_tie_under_many_scales(name, side):
    blocks = blocks_led_by(6, np.r_[E2M1, with_neighbours(np.r_[TIES, -TIES])], BLOCKS[name])
    if name == "nvfp4":
        scales = np.arange(1, 127, dtype=np.uint8).view(float8_e4m3fn).astype(np.float32)
    else:
        scales = np.exp2(np.arange(-30, 125), dtype=np.float32)
    rows = as_rows(blocks * scales[:, None, None], WIDTH)
    np.testing.assert_array_equal(encode(name, rows, side), expected_pages(name, rows, side=side))


@pytest.mark.parametrize(
    ("name", "rounded"),
    [
        ("nvfp4", [0, 1, 1, 2, 2, 4, 4]),
        ("mxfp4", [0, 1, 1, 2, 2, 4, 4]),
        ("fp4_mx_block16", [0.5, 1, 1.5, 2, 3, 4, 6]),
    ],
)
def test_where_the_ties_go(name, rounded):
    stored = decode(name, encode(name, as_rows(np.r_[6, TIES, -TIES], WIDTH)), WIDTH)
    assert stored[0, 1:15].tolist() == rounded + [-x for x in rounded]


@pytest.mark.parametrize("name", BLOCKS)
def test_the_scale_at_each_of_its_boundaries(name):
    e4m3 = np.arange(127, dtype=np.uint8).view(float8_e4m3fn).astype(np.float32)
    powers = np.exp2(np.arange(-135, 125.0))
    peaks = with_neighbours(np.r_[3 * (e4m3[1:] + e4m3[:-1]), powers, 6 * powers, 0, 3000])
    rows = as_rows(peaks[:, None] * np.linspace(-1, 0.9, BLOCKS[name], dtype=np.float32), WIDTH)
    np.testing.assert_array_equal(encode(name, rows), expected_pages(name, rows))


@pytest.mark.parametrize("name", BLOCKS)
def test_random_rows_where_only_nvfp4_takes_the_static_scale(name):
    rows = as_rows(np.random.default_rng(0).normal(size=(128, WIDTH)) * np.logspace(-6, 3, 128)[:, None], WIDTH)
    np.testing.assert_array_equal(encode(name, rows, scale=0.0123), expected_pages(name, rows, 0.0123))


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.parametrize("broken", [np.nan, np.inf])
def test_a_broken_number_stays_visible_in_its_own_block(name, broken):
    rows = np.ones((64, WIDTH), np.float32)
    rows[0, 1] = broken
    is_nan = np.isnan(decode(name, encode(name, rows), WIDTH))
    assert np.flatnonzero(is_nan).tolist() == list(range(BLOCKS[name]))


def test_nvfp4_has_the_codes_and_scales_of_compressed_tensors():
    quantization = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8
    from compressed_tensors.quantization.utils import calculate_qparams

    rows = torch.randn(64, WIDTH, generator=torch.Generator().manual_seed(0)) * 3
    scheme = quantization.preset_name_to_scheme("NVFP4", ["Linear"]).weights
    reciprocal = torch.tensor([32.0])  # its global scale divides, and the engines' multiplies
    blocks = rows.view(64, -1, 16)
    scales, zeros = calculate_qparams(blocks.amin(-1), blocks.amax(-1), scheme, reciprocal)
    levels = quantization.quantize(rows, scales, zeros, scheme, global_scale=reciprocal)
    pairs = pack_fp4_to_uint8(levels).numpy()
    expected = as_pages(
        np.stack([pairs & 15, pairs >> 4], -1), scales.to(torch.float8_e4m3fn).view(torch.uint8).numpy()
    )
    np.testing.assert_array_equal(encode("nvfp4", rows.numpy(), scale=1 / 32), expected)
