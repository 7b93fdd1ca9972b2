"""The spans and the side pool under a scheduler of a few lines, for what vLLM cannot do on a CPU."""

import random

import pytest
import torch
from support import triton_mode
from torch.nn.functional import scaled_dot_product_attention

from kvpack.backends.call import AttentionOptions
from kvpack.backends.selection import BACKENDS
from kvpack.cache.config import LayerCalibration, LayerConfig
from kvpack.integrations.vllm.layer import ServedLayer, token_bytes
from kvpack.integrations.vllm.requests import Requests, SinkHome
from kvpack.integrations.vllm.spans import step_spans
from kvpack.integrations.vllm.statistics import Observer
from kvpack.methods import LayerFormat

HEADS, WIDTH, PAGES = 2, 48, 8
CPU = torch.device("cpu")


class Engine:
    """One request, whose sink block is 0. As under a CUDA graph, the kernels get the same padded tables every time."""

    def __init__(self, name, backend="cpu", drafts=0, dtype=torch.float32):
        layer_format, self.drafts = LayerFormat.parse(name), drafts
        config = LayerConfig(layer_format, HEADS, WIDTH, WIDTH, dtype, 0, None, LayerCalibration())
        self.layer = ServedLayer(config, BACKENDS[backend], 3, CPU)
        self.layer.fix_statistics(torch.rand(HEADS, WIDTH) + 0.5, torch.rand(HEADS, WIDTH).diag_embed())
        for side in ("keys", "values"):
            self.layer.slots.tensors[side].fill_(torch.nan)
        self.blocks = torch.full(
            (PAGES + 1, HEADS, 64, token_bytes(layer_format, WIDTH, WIDTH)), 255, dtype=torch.uint8
        )
        self.table = torch.arange(1, PAGES + 1, dtype=torch.int32).repeat(2, 1)
        self.spans = torch.zeros(2, 7, dtype=torch.int32)
        self.requests = Requests([self.layer], 3, CPU)
        self.requests.homes = [SinkHome(self.layer, self.blocks, 0)]
        self.rows = torch.randn(3, PAGES * 64, HEADS, WIDTH).to(dtype)

    def admit(self, request, slot, computed):
        self.request, self.slot = request, torch.tensor([slot], dtype=torch.int32)
        self.requests.admit(request, slot, computed, [[0]])

    def error_of_step(self, length, end):
        offsets, ends = torch.tensor([0, end - length], dtype=torch.int32), torch.tensor([end], dtype=torch.int32)
        self.spans[:1] = step_spans(self.slot, offsets, ends, self.requests.first_exact[self.slot], self.drafts)
        q, k, v = self.rows[:, length:end]
        out = torch.empty_like(q)
        self.layer.step(self.blocks, self.table, self.spans, (q, k, v, out), AttentionOptions())
        self.requests.advance({self.request: end})
        q, k, v = self.rows[:, :end].transpose(1, 2).double()
        exact = scaled_dot_product_attention(q, k, v, is_causal=True)[:, length:].transpose(0, 1)
        return ((out - exact).norm() / exact.norm()).item()


@pytest.mark.parametrize(("backend", "drafts"), [("cpu", 1), ("cpu", 16), ("torch", 16)])
def test_rejected_drafts_leave_no_trace(backend, drafts):
    engine, choose = Engine("pack8", backend, drafts), random.Random(0).randint
    engine.admit("a", 1, 0)
    engine.error_of_step(0, length := 50)
    while length < 330:
        accepted = choose(0, drafts)
        kept, rejected = length + 1 + accepted, drafts - accepted
        engine.rows[2, kept : kept + rejected] += 1000
        engine.error_of_step(length, kept + rejected)
        engine.rows[:, kept:] = torch.randn_like(engine.rows[:, kept:])
        assert engine.error_of_step(kept, kept + 1) < 0.02
        length = kept + 1
    engine.admit("b", 2, 320)
    assert engine.error_of_step(320, 325) < 0.02


@pytest.mark.parametrize("name", ["pack8", "pack4", "pack3", "pack2"])
def test_a_page_never_changes_once_it_is_full(name):
    engine = Engine(name)
    engine.admit("a", 0, 0)
    engine.error_of_step(0, 128)
    before = engine.blocks[:3].clone()
    engine.rows[0, 128:] *= torch.logspace(-2, 2, WIDTH)  # queries that a running moment would follow
    for length, end in ((128, 191), (191, 192), (192, 400)):
        engine.error_of_step(length, end)
    assert torch.equal(engine.blocks[:3], before)


@pytest.mark.skipif(not (triton_mode.INSTALLED and triton_mode.INTERPRETED), reason="needs Triton's interpreter")
def test_the_triton_kernels_follow_the_same_spans(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    engine = Engine("pack8", "triton")
    engine.admit("a", 1, 0)
    assert max(engine.error_of_step(0, 70), engine.error_of_step(70, 127)) < 1e-5
    first_page = engine.blocks[1].clone()
    assert engine.error_of_step(127, 128) < 1e-5 and torch.equal(engine.blocks[1], first_page)
    engine.admit("b", 2, 128)
    assert engine.error_of_step(128, 130) < 0.02


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_smallest_block_holds_the_sinks_exactly(dtype):
    engine = Engine("pack2", dtype=dtype)
    engine.admit("a", 0, 0)
    engine.error_of_step(0, 64)
    engine.admit("b", 2, 64)
    for side, rows in zip(("keys", "values"), engine.rows[1:], strict=True):
        assert torch.equal(engine.layer.slots.tensors[side][2, :, :4], rows[:4].transpose(0, 1))


def test_a_request_whose_input_goes_on_keeps_its_open_page():
    engine = Engine("pack8")
    engine.admit("a", 0, 0)
    engine.error_of_step(0, 150)
    engine.admit("a", 2, 150)
    assert engine.error_of_step(150, 200) < 0.02


def test_measured_statistics_tame_outlier_channels():
    engine, observer, outliers = Engine("pack4"), Observer(), torch.ones(WIDTH)
    outliers[[3, 3 + WIDTH // 2]] = 30
    engine.rows[0] /= outliers
    engine.rows[1] *= outliers
    observer.add(torch.randn(256, HEADS, WIDTH) / outliers, torch.randn(256, HEADS, WIDTH) * outliers)
    errors = []
    for statistics in ((torch.ones(HEADS, WIDTH), torch.zeros(HEADS, WIDTH, WIDTH)), observer.statistics()):
        engine.layer.fix_statistics(*statistics)
        engine.admit("a", 0, 0)
        engine.error_of_step(0, 448)
        errors.append(engine.error_of_step(448, 500))
    assert errors[1] < 0.15 < errors[0] / 2
