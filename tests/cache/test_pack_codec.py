"""The torch definition of the pack formats: its bytes, spelled out again, and the properties that it rests on."""

import struct

import pytest
import torch
from support.paged import relative_error

from kvpack.codecs.base import PageContext
from kvpack.codecs.lanes import pack_codes, unpack_codes
from kvpack.codecs.pack import PackCodec
from kvpack.codecs.rotation import rotation_matrix
from kvpack.codecs.statistics import fold_moment, moment_size, unfold_moment

# The error of the best uniform quantizer of a Gaussian (Max, 1960), made unbiased.
GAUSSIAN_ERROR = {2: 0.367, 3: 0.197, 4: 0.108, 5: 0.0592, 6: 0.0323, 8: 0.0094}


def context(side, width, pages=1):
    positions = 64 + torch.arange(64 * pages).view(pages, 64)
    return PageContext(0, side, width, positions, torch.ones(1, 1, 1, 1), torch.ones(1, 1, 1, width))


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
@pytest.mark.parametrize("side", ["keys", "values"])
@pytest.mark.parametrize("width", [16, 64, 80])
def test_codes_survive_packing(bits, side, width):
    codes = torch.randint(2**bits, (2, 64, width), dtype=torch.uint8)
    packed = pack_codes(codes, bits, side)
    assert packed.shape == (2, 8 * width * bits)
    assert torch.equal(unpack_codes(packed, bits, side, width), codes)


def test_a_pack4_key_page_decodes_as_documented():
    codec, keys = PackCodec(4), torch.randn(1, 1, 64, 32) + 5
    page = codec.encode(keys, context("keys", 32))
    data, token = bytes(page.flatten().tolist()), 9
    levels = [(data[(c // 8 * 64 + token) * 4 + c % 4] >> (c & 4) & 15) - 7.5 for c in range(32)]
    (scale,) = struct.unpack("<f", struct.pack("<I", struct.unpack_from("<H", data, 1024 + 2 * token)[0] << 15))
    mean = torch.tensor(struct.unpack_from("<32e", data, 1024 + 128))
    hadamard = torch.tensor([[(-1) ** bin(i & j).count("1") for j in range(32)] for i in range(32)]) / 32**0.5
    signs = torch.tensor([(-1) ** (0x9E3779B97F4A7C15 >> c & 1) for c in range(32)])
    wanted = signs * (hadamard @ torch.tensor(levels)) * scale + mean
    torch.testing.assert_close(codec.decode(page, context("keys", 32))[0, 0, token], wanted)


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
@pytest.mark.parametrize("magnitude", [1e-20, 1.0, 1e20])
@pytest.mark.parametrize("offset", [0, 10])
def test_rows_of_any_size_keep_their_length_and_beat_a_fixed_quantizer(bits, magnitude, offset):
    codec, values = PackCodec(bits), (torch.randn(1, 4, 64, 128) + offset) * magnitude
    stored = codec.decode(codec.encode(values, context("values", 128, 4)), context("values", 128, 4)).double()
    along = (stored * values).sum(-1) / values.double().square().sum(-1)
    assert (along - 1).abs().max() < 2**-8
    assert relative_error(stored, values) < GAUSSIAN_ERROR[bits] * (1.1 if offset else 1)


@pytest.mark.parametrize("width", [16, 48, 80, 128, 384])
def test_the_rotation_is_orthogonal(width):
    rotation = rotation_matrix(width, torch.device("cpu"))
    torch.testing.assert_close(rotation @ rotation.T, torch.eye(width))


def test_a_folded_moment_loses_nothing():
    queries = torch.randn(3, 10, 48)
    moment = queries.mT @ queries
    assert fold_moment(moment).shape == (3, moment_size(48))
    torch.testing.assert_close(unfold_moment(fold_moment(moment), 48), moment)
