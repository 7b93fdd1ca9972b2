"""Widths by head, frozen statistics and early encoding, on the torch backend that judges the kernels."""

import pytest
import torch

from kvpack import get_kv_cache_quant_method
from kvpack.backends import reference
from kvpack.backends.call import FrozenStatistics, PagedKV, Pool, Span
from kvpack.backends.page_io import SequenceRows
from kvpack.codecs.lanes import pack_codes
from kvpack.codecs.statistics import (
    HeadStatistics,
    fold_moment,
    freeze,
)
from kvpack.methods import CacheSpec, LayerFormat
from kvpack.methods.pages import EXACT_ROWS, sealed_tokens

HEADS, WIDTH, TOKENS = 3, 48, 330


@pytest.fixture
def rows():
    torch.manual_seed(0)
    sizes = torch.logspace(-1, 1, WIDTH)
    queries, keys = torch.randn(2 * HEADS, TOKENS, WIDTH) * sizes.flip(0), torch.randn(HEADS, TOKENS, WIDTH) * sizes + 3
    seen = HeadStatistics()
    seen.add(queries, keys)
    return queries, keys, seen


def filled(name, keys, cuts=(), **fields):
    """One sequence, with `keys` as its values too. Returns the call and the last span."""
    method, span = get_kv_cache_quant_method(name), Span(0, 0, 0, 0, 0, 0, 0)

    def pool(side):
        pages = torch.zeros(6, *method.block_shape(HEADS, WIDTH, side), dtype=torch.uint8)
        return Pool(method, WIDTH, pages, torch.ones(HEADS), torch.zeros(1, HEADS, EXACT_ROWS, WIDTH))

    kv = PagedKV(pool("keys"), pool("values"), torch.arange(6).int()[None], torch.zeros(1, 7).int(), **fields)
    for chunk in keys[None].tensor_split(list(cuts), 2):
        end = span.length + chunk.shape[2]
        span = span._replace(tokens=chunk.shape[2], seal_to=sealed_tokens(end))
        kv.sequences[0] = torch.tensor(span)
        reference.bind(kv).store(chunk, chunk, None)
        span = span._replace(length=end, sealed=span.seal_to)
    return kv, span


def frozen(seen):
    return FrozenStatistics(*freeze(seen.balance(), seen.query_moment()))


def test_five_and_six_bit_codes_lie_where_the_layout_says():
    def first_bytes(bits, quads):
        codes = torch.zeros(64, 32, dtype=torch.uint8)
        codes[0, : 4 * len(quads) : 4] = torch.tensor(quads)
        return pack_codes(codes, bits, "keys")[::256].tolist()

    assert first_bytes(6, [1, 2, 63, 0b11_10_01])[:3] == [0b01_000001, 0b10_000010, 0b11_111111]
    words = [0b001_00001, 0b010_00010, 0b100_00011, 0b0_10_00100, 0b1_01_11111]
    assert first_bytes(5, [1, 2, 3, 4, 31, 0b10_001, 0b01_010, 0b10_100]) == words


def test_a_block_is_each_heads_ordinary_page(rows):
    _, keys, seen = rows
    mixed, span = filled("pack5+2+8", keys, frozen=frozen(seen))
    plain = [filled(f"pack{bits}", keys, frozen=frozen(seen))[0] for bits in (5, 2, 8)]
    for side in ("keys", "values"):
        pages = torch.cat([getattr(kv, side).pages[:, head] for head, kv in enumerate(plain)], -1)
        assert (getattr(mixed, side).pages[:, 0] != pages).float().mean() < 0.01  # batched sums may break a tie
        wanted = [SequenceRows(kv, 0, span, side).read(0, TOKENS)[head] for head, kv in enumerate(plain)]
        got = SequenceRows(mixed, 0, span, side).read(0, TOKENS)
        assert ((got - torch.stack(wanted)).norm(dim=-1) > 1e-3).float().mean() < 0.01


def test_frozen_statistics_store_what_the_same_running_ones_do(rows):
    _, keys, seen = rows
    running, _ = filled("pack4", keys, balance=seen.balance()[None], moment=fold_moment(seen.query_moment())[None])
    assert (filled("pack4", keys, frozen=frozen(seen))[0].keys.pages != running.keys.pages).float().mean() < 0.002
    plain = FrozenStatistics(seen.balance(), torch.zeros(HEADS, WIDTH, WIDTH))
    assert (filled("pack4", keys, frozen=plain)[0].keys.pages != running.keys.pages).float().mean() > 0.1


def test_pages_that_are_encoded_when_full_are_the_same_only_sooner(rows):
    _, keys, seen = rows
    cuts = (3, 63, 64, 65, 200)
    late, _ = filled("pack6+3+4", keys, cuts, frozen=frozen(seen))
    early, _ = filled("pack6+3+4", keys, cuts, frozen=frozen(seen), encodes_when_full=True)
    for sooner, later in ((early.keys.pages, late.keys.pages), (early.values.pages, late.values.pages)):
        assert (sooner[:4] != later[:4]).float().mean() < 0.002
        assert sooner[4].any() and not later[4].any() and not sooner[5].any()


def test_statistics_add_up_over_chunks(rows):
    queries, keys, whole = rows
    parts = HeadStatistics()
    for first, last in ((0, 64), (64, 256), (256, TOKENS)):
        parts.add(queries[:, first:last], keys[:, first:last], first)
    torch.testing.assert_close(parts.balance(), whole.balance())
    torch.testing.assert_close(parts.query_moment(), whole.query_moment(), rtol=1e-4, atol=1e-3)


def test_names():
    assert CacheSpec.parse("Pack5+4+3 / pack4+4+4, 1:MIX-3.50").name == "pack5+4+3/pack4,1:mix3.5"
    assert LayerFormat.parse("pack5+4+4/pack2").for_heads(slice(1, 3)).name == "pack4/pack2"
    sizes = {LayerFormat.parse(name).block_bytes(3, 64, 64) for name in ("mix4", "pack4", "pack5+4+3/pack2+2+8")}
    assert len(sizes) == 1


@pytest.mark.parametrize(
    ("name", "words"),
    [("pack4+7", "'7' bits"), ("pack4+", "'' bits"), ("mix1", "from 2 to 8"), ("mix8.5", "8.5"), ("pack4+3", "has 3")],
)
def test_bad_widths_are_refused(name, words):
    with pytest.raises(ValueError, match=words):
        CacheSpec.parse(name).check_shapes([(3, 64, 64)])
