"""The float formats against ml_dtypes, which shares no code with torch."""

import ml_dtypes
import numpy as np
import pytest
import torch
from support.codec_pages import as_rows, decode, encode, with_neighbours

TYPES = {
    "fp8_e4m3": ml_dtypes.float8_e4m3fn,
    "fp8_e5m2": ml_dtypes.float8_e5m2,
    "float16": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
}
FP8 = ["fp8_e4m3", "fp8_e5m2"]


def every_number(name):
    size = np.dtype(TYPES[name]).itemsize
    return np.arange(256**size, dtype=f"<u{size}").view(TYPES[name])


@pytest.mark.parametrize("name", TYPES)
def test_every_code_decodes(name):
    numbers = np.resize(every_number(name), 2**16)
    pages = numbers.view(np.uint8).reshape(-1, 64 * 16 * numbers.itemsize)
    np.testing.assert_array_equal(decode(name, pages, 16).ravel(), numbers.astype(np.float32))


@pytest.mark.parametrize("name", TYPES)
def test_every_value_and_every_tie_rounds_to_nearest_even(name):
    numbers = every_number(name).astype(np.float32)
    values = np.unique(numbers[np.isfinite(numbers)]).astype(np.float64)
    ties = (values[1:] + values[:-1]) / 2
    rows = as_rows(np.r_[values, with_neighbours(ties), -0.0], 16)
    assert encode(name, rows).tobytes() == rows.astype(TYPES[name]).tobytes()


@pytest.mark.parametrize(("name", "largest"), [("fp8_e4m3", 448), ("fp8_e5m2", 57344), ("float16", 65504)])
def test_overflow_saturates_and_nan_stays(name, largest):
    numbers = [largest * 1.01, largest * 1.2, 3e38, np.inf, -largest * 1.2, -np.inf, np.nan]
    stored = decode(name, encode(name, as_rows(numbers, 16)), 16).ravel()
    np.testing.assert_array_equal(stored[:7], [largest] * 4 + [-largest] * 2 + [np.nan])


@pytest.mark.parametrize("name", FP8)
@pytest.mark.parametrize("scale", [0.0123, 3.0])
def test_the_static_scale_divides_on_write_and_multiplies_on_read(name, scale):
    rows = as_rows(np.random.default_rng(0).normal(size=2048), 16)
    codes = (rows / np.float32(scale)).astype(TYPES[name])
    pages = encode(name, rows, scale=scale)
    assert pages.tobytes() == codes.tobytes()
    np.testing.assert_array_equal(decode(name, pages, 16, scale=scale), codes.astype(np.float32) * np.float32(scale))


def test_unquantized_formats_ignore_the_static_scale():
    rows = as_rows(np.random.default_rng(0).normal(size=1024), 16)
    assert encode("float32", rows, scale=0.5).tobytes() == rows.tobytes()
    assert encode("float16", rows, scale=0.5).tobytes() == rows.astype(np.float16).tobytes()


def test_fp8_is_what_compressed_tensors_rounds_to():
    quantization = pytest.importorskip("compressed_tensors.quantization")
    rows, scale = as_rows(np.random.default_rng(1).normal(size=4096) * 4, 16), torch.tensor([0.0123])  # some saturate
    scheme = quantization.QuantizationArgs(num_bits=8, type="float", strategy="tensor")
    expected = quantization.fake_quantize(torch.from_numpy(rows), scale, None, scheme)
    np.testing.assert_array_equal(decode("fp8", encode("fp8", rows, scale=0.0123), 16, scale=0.0123), expected)
