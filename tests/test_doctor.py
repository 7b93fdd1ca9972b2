"""`kvpack doctor` on this machine's processor."""

import json

import pytest
import torch

from kvpack.backends import cpu, reference
from kvpack.backends.call import spans_of
from kvpack.backends.trust.trial import Subject
from kvpack.bench import attention, doctor, machine, steps
from kvpack.cli.main import main
from kvpack.methods import LayerFormat

CHECKS = ["doctor", "--device", "cpu", "--checks-only"]


@pytest.fixture(autouse=True)
def small_heads(monkeypatch):
    monkeypatch.setattr(doctor, "HEAD_DIM", 32)


def test_the_report_has_checks_attention_and_a_whole_model(tmp_path, capsys, monkeypatch):
    for module in (attention, machine):
        monkeypatch.setattr(module, "cold_bytes", lambda device: 2**21)
    formats, path = ["--kv-cache-dtype", "pack4", "--kv-cache-dtype", "mix4"], tmp_path / "report.json"
    assert main([*CHECKS[:3], *formats, "--context", "200", "--json", "--output", str(path)]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report == json.loads(path.read_text()) and report["finished"] and not report["problems"]
    assert [(each["format"], each["call"], each["status"]) for each in report["checks"]] == [
        (name, host + call, "used")
        for name in ("pack4", "mix4")
        for call in ("decode", "write", "prompt")
        for host in ("served ", "")
    ]
    assert [(timing["kernels"], timing["context"]) for timing in report["steps"]] == [("cpu", 256)]
    assert [timing["name"] for timing in report["attention"][0]["formats"]] == ["pack4"]
    assert [timing["name"] for timing in report["model"]["caches"]] == ["stock", "pack4"]


def test_the_timed_steps_seal_as_often_as_they_say():
    sealed = []

    class Counting(reference.ReferenceKernels):
        def step(self, *arguments):
            sealed.append(sum((span.length + 1) % 64 == 0 for span in spans_of(self.kv)))

    subject = Subject(LayerFormat.parse("pack4"), 16, 16, torch.float32, statistics="frozen")
    steps.measure_steps(subject, {"ours": Counting}, 3, 128, 1, torch.device("cpu"))
    assert sealed[:66] == [0, 1] + [0] * 61 + [1] * 3


def test_a_wrong_kernel_is_a_problem(monkeypatch, capsys):
    class Idle(reference.ReferenceKernels):
        def attend(self, *arguments):
            pass

    monkeypatch.setattr(cpu, "bind", Idle)
    assert main([*CHECKS, "--kv-cache-dtype", "int8"]) == 1
    assert "int8, decode, cpu kernels: failed: its attention" in capsys.readouterr().out


def test_an_interruption_keeps_what_was_found(tmp_path, monkeypatch):
    def check_format(layer_format, *rest, real=doctor.check_format):
        if layer_format.name != "int8":
            raise KeyboardInterrupt
        return real(layer_format, *rest)

    monkeypatch.setattr(doctor, "check_format", check_format)
    path = tmp_path / "report.txt"
    assert main([*CHECKS, "--kv-cache-dtype", "int8", "--kv-cache-dtype", "pack4", "--output", str(path)]) == 130
    assert path.read_text().count("passed, used") == 3 and "No problem" not in path.read_text()


def test_another_kind_of_file_is_not_replaced(tmp_path):
    (path := tmp_path / "notes.txt").write_text("mine")
    assert main([*CHECKS, "--output", str(path)]) == 2 and path.read_text() == "mine"
