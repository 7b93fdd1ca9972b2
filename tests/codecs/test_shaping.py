"""What shaped rounding and its balance gain, as the error of the scores of queries that the encoder has not seen."""

import pytest
import torch

from kvpack.codecs import statistics
from kvpack.codecs.base import PageContext
from kvpack.codecs.pack import PackCodec
from kvpack.codecs.statistics import channel_balance

HEADS, PAGES, WIDTH = 2, 4, 64


def channel_sizes(decades):
    return (10 ** (decades * torch.rand(HEADS, 1, WIDTH // 2))).repeat(1, 1, 2)


@pytest.fixture
def rows():
    """Keys and queries with channels of unrelated sizes."""
    torch.manual_seed(0)
    return torch.randn(HEADS, PAGES * 64, WIDTH) * channel_sizes(1), torch.randn(HEADS, 600, WIDTH) * channel_sizes(1.5)


def stored(keys, balance, moment):
    positions = 64 + torch.arange(64 * PAGES).view(PAGES, 64)
    context = PageContext(0, "keys", WIDTH, positions, torch.ones(HEADS, 1, 1, 1), balance[:, None, None], moment)
    codec = PackCodec(4)
    return codec.decode(codec.encode(keys.unflatten(1, (PAGES, 64)), context), context).flatten(1, 2)


def score_error(keys, queries, seen=300, balanced_to_shape=True, shaped=True):
    moment = queries[:, :seen].mT @ queries[:, :seen]
    balance = channel_balance(keys[:, :128], moment, balanced_to_shape)
    return float((queries[:, 300:] @ (stored(keys, balance, moment if shaped else None) - keys).mT).square().mean())


def test_each_way_of_rounding_does_best_with_its_own_balance(rows):
    plain = score_error(*rows, balanced_to_shape=False, shaped=False)
    assert plain < 0.9 * score_error(*rows, shaped=False)
    assert score_error(*rows) < 0.9 * score_error(*rows, balanced_to_shape=False)
    assert score_error(*rows) < 0.7 * plain


def test_a_few_queries_do_not_mislead_the_shaping(rows, monkeypatch):
    damped = score_error(*rows, seen=24)
    assert damped < score_error(*rows, seen=24, balanced_to_shape=False, shaped=False)
    monkeypatch.setattr(statistics, "CHANNEL_DAMPING", 0)
    assert damped < 0.7 * score_error(*rows, seen=24)


def test_a_head_without_queries_gets_the_plain_balance(rows):
    keys, queries = rows
    moment = queries.mT @ queries
    moment[1] = 0
    shaped, plain = (channel_balance(keys[:, :128], moment, shaped) for shaped in (True, False))
    assert torch.equal(shaped[1], plain[1]) and not torch.allclose(shaped[0], plain[0], rtol=0.1)


@pytest.mark.parametrize("factor", [2.0**-40, 2.0**80])
def test_the_moments_scale_changes_nothing(rows, factor):
    keys, queries = rows
    moment = queries.mT @ queries
    balance = channel_balance(keys[:, :128], moment)
    assert torch.equal(channel_balance(keys[:, :128], moment * factor), balance)
    assert torch.equal(stored(keys, balance, moment * factor), stored(keys, balance, moment))
