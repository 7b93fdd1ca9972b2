"""Shared pages under a scheduler of a few lines, which reaches more lengths and drafts than an engine's tests can."""

import random

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from kvpack.backends.call import AttentionOptions
from kvpack.backends.selection import BACKENDS
from kvpack.cache.config import LayerCalibration, LayerConfig
from kvpack.cache.shared_pages import heads_of_rank, replace_statistics, shared_spans, shared_store
from kvpack.cache.store import Step
from kvpack.codecs.statistics import HeadStatistics
from kvpack.methods import LayerFormat

HEADS, WIDTH, PAGES = 2, 48, 8


def numbers(*values):
    return torch.tensor(values, dtype=torch.int32)


class Engine:
    """One request. As under a CUDA graph, the kernels get the same padded tables every time."""

    def __init__(self, name, backend="cpu", drafts=0):
        config = LayerConfig(LayerFormat.parse(name), HEADS, WIDTH, WIDTH, torch.float32, 0, None, LayerCalibration())
        self.store = shared_store(config, BACKENDS[backend], torch.device("cpu"), 2)
        self.store.pages = tuple(torch.full((PAGES, *shape), 255, dtype=torch.uint8) for shape in config.block_shapes)
        for rows in self.store.slots.values():
            rows.fill_(torch.nan)
        self.step = Step(numbers(*range(PAGES)).repeat(2, 1), torch.zeros(2, 7, dtype=torch.int32))
        self.rows = torch.randn(3, 1, HEADS, PAGES * 64, WIDTH)
        self.drafts, self.slot, self.first_exact = drafts, 0, 0

    def hit(self, tokens):
        """Another request takes over, which has only the pages and the sinks."""
        self.slot, self.first_exact = 1, tokens
        for rows in self.store.slots.values():
            rows[1, :, :4] = rows[0, :, :4]

    def error_of_step(self, length, end):
        columns = (numbers(self.slot), numbers(self.first_exact), numbers(length), numbers(0, end - length))
        self.step.spans[:1] = shared_spans(*columns, self.drafts)
        out = self.store.run(self.step, *self.rows[..., length:end, :], AttentionOptions())
        exact = scaled_dot_product_attention(*self.rows[..., :end, :].double(), is_causal=True)[:, :, length:]
        return ((out - exact).norm() / exact.norm()).item()


@pytest.mark.parametrize(("backend", "drafts"), [("cpu", 1), ("cpu", 16), ("torch", 16)])
def test_rejected_drafts_leave_no_trace(backend, drafts):
    engine, choose = Engine("pack8", backend, drafts), random.Random(0).randint
    engine.error_of_step(0, length := 50)
    while length < 330:
        accepted = choose(0, drafts)
        kept, rejected = length + 1 + accepted, drafts - accepted
        engine.rows[2, :, :, kept : kept + rejected] += 1000
        engine.error_of_step(length, kept + rejected)
        engine.rows[..., kept:, :].normal_()
        assert engine.error_of_step(kept, kept + 1) < 0.02
        length = kept + 1
    engine.hit(320)
    assert engine.error_of_step(320, 325) < 0.02


@pytest.mark.parametrize("name", ["pack8", "pack4", "pack3+5"])
def test_a_full_page_is_never_written_again(name):
    engine = Engine(name)
    engine.error_of_step(0, 128)
    for pages in engine.store.pages:
        assert (pages[:2] != 255).any(-1).all()
        pages[:2] = 0
    for length, end in ((128, 191), (191, 192), (192, 400)):
        engine.error_of_step(length, end)
    assert not any(pages[:2].any() for pages in engine.store.pages)


def test_measured_statistics_tame_outlier_channels():
    engine, seen, outliers = Engine("pack4"), HeadStatistics(), torch.ones(WIDTH)
    outliers[[3, 3 + WIDTH // 2]] = 30
    engine.rows[0] /= outliers
    engine.rows[1] *= outliers
    seen.add(torch.randn(HEADS, 256, WIDTH) / outliers, torch.randn(HEADS, 256, WIDTH) * outliers)
    errors = []
    for _ in ("neutral", "measured"):
        engine.error_of_step(0, 448)
        errors.append(engine.error_of_step(448, 500))
        replace_statistics(engine.store, seen.balance(), seen.query_moment())
    assert errors[1] < 0.15 < errors[0] / 2


@pytest.mark.parametrize(
    ("ranks", "heads"), [(1, [[0, 1, 2, 3]]), (2, [[0, 1], [2, 3]]), (8, [[0], [0], [1], [1], [2], [2], [3], [3]])]
)
def test_ranks_split_or_copy_the_heads(ranks, heads):
    assert [[0, 1, 2, 3][heads_of_rank(4, rank, ranks)] for rank in range(ranks)] == heads
