"""The parts of `make test-gpu` that need no GPU."""

import math
import sys
from argparse import Namespace
from importlib import import_module
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from kvpack.bench import gpu
from kvpack.bench.attention import Case, CaseResult, Timing
from kvpack.cli.timing.bench_tables import print_break_even


def result(context, ms):
    peers = [Timing(name, "", 1, peer_ms, 1, 16, 1, 1, 0) for name, peer_ms in (("slow", 9), ("fast", 1))]
    return CaseResult(Case(32, 8, 128, context, 16, 1), "fast", 1, peers, [Timing("pack4", "", 1, ms, 1, 4, 1, 1, 0)])


@pytest.mark.parametrize(
    ("times", "printed"),
    [
        ((2, 1.3, 0.9), "3,500"),
        ((0.9, 1.5, 0.5), "3,000"),
        ((1, 0.9, 0.5), "1,000 or fewer"),
        ((0.5, 0.5, 2), "not reached"),
    ],
)
def test_break_even_is_where_a_format_stays_ahead_of_the_fastest_peer(times, printed, capsys):
    results = [result(context, ms) for context, ms in zip((1000, 2000, 4000), times, strict=True)]
    print_break_even(gpu.break_even(results[::-1]))
    assert capsys.readouterr().out.strip().endswith(f" {printed}")
    assert gpu.break_even(results[:1]) == []


class PagedDecode:
    """FlashInfer's wrapper, as its manual describes it for the layout "HND"."""

    def __init__(self, workspace, layout, use_tensor_cores):
        assert layout == "HND"

    def plan(self, indptr, indices, last_page, query_heads, kv_heads, head_dim, page_size, **dtypes):
        self.pages = indices.tensor_split(indptr[1:-1].tolist())
        self.lengths = (indptr.diff() - 1) * page_size + last_page

    def run(self, q, cache):
        outs = []
        for query, pages, length in zip(q, self.pages, self.lengths, strict=True):
            k, v = (pool[pages].transpose(0, 1).flatten(1, 2)[None, :, :length] for pool in cache)
            outs.append(scaled_dot_product_attention(query[None, :, None], k, v, enable_gqa=True)[0, :, 0])
        return torch.stack(outs)


@pytest.mark.parametrize("wrapper", [PagedDecode, None])
def test_the_peers_compute_attention_or_are_left_out(wrapper, monkeypatch, caplog):
    flashinfer = ModuleType("flashinfer")
    flashinfer.__spec__, flashinfer.BatchDecodeWithPagedKVCacheWrapper = ModuleSpec("flashinfer", None), wrapper
    monkeypatch.setitem(sys.modules, "flashinfer", flashinfer)
    monkeypatch.setattr(gpu, "layer_count", lambda *_: 2)
    peers = gpu.gpu_peers(torch.randn(2, 4, 1, 32), *torch.randn(2, 2, 2, 100, 32))
    assert [peer.name for peer in peers] == ["flash float16", "flashinfer float16"][: 2 if wrapper else 1]
    assert all(peer.error < 0.002 for peer in peers)
    assert ("'flashinfer' is left out" in caplog.text) == (wrapper is None)
    if wrapper:
        torch.testing.assert_close(peers[1].layers[1](), peers[0].layers[1]()[:, :, 0], atol=2e-3, rtol=0)


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    return import_module("gpu_report")


def test_the_report_holds_each_outcome_and_no_path_of_the_owner(script, tmp_path):
    programs = {"Tests": "import os; print(os.getcwd() + '/x')", "Benchmark": "raise SystemExit('no room')"}
    jobs = [script.Job(title, ["-c", program], tmp_path) for title, program in programs.items()]
    script.watch(jobs, math.inf, lambda: None)
    text = script.report({"Card": "T4"}, jobs)
    assert all(
        part in text for part in ("version 1", "- Card: T4", "Tests: passed", "\n./x\n", "Benchmark: failed", "no room")
    )


def test_output_is_saved_as_it_comes_and_a_program_that_hangs_is_stopped(script, tmp_path, monkeypatch):
    program = "import signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN); print('first fact'); time.sleep(3600)"
    job, saved = script.Job("Checks", ["-c", program], tmp_path), []

    def save():
        saved.append(script.report({}, [job]))
        if "first fact" in saved[-1] and job.is_running():
            raise KeyboardInterrupt

    monkeypatch.setattr(script, "GRACE_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        script.watch([job], math.inf, save)
    assert "Checks: running" in saved[-2] and "Checks: ran out of time" in saved[-1] and "first fact" in saved[-1]


def test_nothing_is_installed_unless_it_is_missing(script, monkeypatch, tmp_path):
    commands = []
    monkeypatch.setattr(script, "PACKAGES", tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(script.subprocess, "run", lambda words: commands.append(words) or Namespace(returncode=1))
    script.install_missing()
    assert not commands
    monkeypatch.setitem(script.NEEDED, "an_absent_module", "its-package")
    script.install_missing()
    assert commands[0][-2:] == [str(tmp_path), "its-package"]
