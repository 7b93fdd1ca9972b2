"""The check on first use. Without a card, the kernels that it judges are interpreted and emulated."""

import json
import os
import threading
from contextlib import suppress
from dataclasses import replace

import pytest
import torch
from support.cuda_rig import pretend_card
from support.paged import relative_error
from support.triton_mode import DEVICE

from kvpack import LayerCache
from kvpack.backends import reference
from kvpack.backends.cuda import program, sweep
from kvpack.backends.faults import CudaFault, is_cuda_fault
from kvpack.backends.triton import choosing
from kvpack.backends.triton.prepared import PreparedKernels
from kvpack.backends.trust import checks, verdicts
from kvpack.backends.trust.checks import CPU, Check, Mismatch
from kvpack.backends.trust.trial import PROMPT, Subject
from kvpack.methods import LayerFormat
from kvpack.plumbing.notices import warn_once

SUBJECT = Subject(LayerFormat.parse("pack4"), 32, 32, torch.float16, group=2)
MACHINE = {"card": "T4", "driver": "570.1"}


@pytest.fixture(autouse=True)
def fresh_records(tmp_path, monkeypatch):
    monkeypatch.setenv("KVPACK_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(verdicts, "seconds_per_call", lambda bind, *_: 2 if bind in (Planted, PreparedKernels) else 1)


class Planted(reference.ReferenceKernels):
    """Counts its uses."""

    steps = 0

    def step(self, *arguments):
        Planted.steps += 1
        super().step(*arguments)


class IgnoresWindows(Planted):
    def attend(self, q, out, lse, options, ahead):
        super().attend(q, out, lse, options._replace(window=None), ahead)


class LeavesNaN(Planted):
    def step(self, q, k, v, out, options):
        super().step(q, k, v, out, options)
        out[-1, -1, 0, 3] = torch.nan


class LosesLateSplits(Planted):
    def step(self, q, k, v, out, options):
        super().step(q, k, v, out, options._replace(window=8 * 256))


class MisreadsRaggedLists(Planted):
    def step(self, q, k, v, out, options):
        super().step(q, k, v, out, options)
        if len(q) < len(self.kv.sequences):
            out[:, :, -1] = 0


class SealsNothing(Planted):
    def store(self, k, v, q):
        before = self.kv.values.pages.clone()
        super().store(k, v, q)
        self.kv.values.pages.copy_(before)


def unshaped(kv):
    return reference.bind(replace(kv, moment=None))


def never_when_full(kv):
    return reference.bind(replace(kv, encodes_when_full=False))


def faulting(kv):
    raise RuntimeError("CUDA error: an illegal memory access was encountered")


def trusted(candidates, machine=MACHINE):
    return verdicts.trusted(SUBJECT, candidates, CPU, machine)


@pytest.mark.parametrize(
    ("bind", "words"),
    [(IgnoresWindows, "window"), (LeavesNaN, "step is off by nan"), (SealsNothing, "values"), (unshaped, "keys")],
)
def test_a_wrong_kernel_is_caught(bind, words):
    with pytest.raises(Mismatch, match=words):
        Check(SUBJECT, served=False).error_of(bind, CPU)


@pytest.mark.parametrize("tokens", [range(1, 3), PROMPT], ids=["steps", "prompts"])
@pytest.mark.parametrize("bind", [LosesLateSplits, MisreadsRaggedLists, never_when_full])
def test_a_kernel_that_is_wrong_only_under_a_server_is_caught(bind, tokens):
    subject = SUBJECT._replace(statistics="frozen", tokens=tokens)
    assert Check(subject, served=False).error_of(bind, CPU) == 0
    assert verdicts.examine(subject, {"ours": bind}, CPU)["ours"].failure.count(" off by ") == 1


@pytest.mark.parametrize(
    "change",
    [{"latent": True, "value_dim": 16, "statistics": "frozen"}, {"group": 0, "tokens": PROMPT}, {"tokens": PROMPT}],
    ids=["latent", "writes", "prompts"],
)
def test_the_real_kernels_pass_and_idle_ones_fail(change, monkeypatch):
    monkeypatch.setattr(checks, "SERVED_END", 320)  # spares the interpreter
    check = Check(SUBJECT._replace(**change), served=True)
    assert check.error_of(PreparedKernels, DEVICE) < 0.005
    monkeypatch.setattr(PreparedKernels, "_call", lambda *arguments: None)
    with pytest.raises(Mismatch):
        check.error_of(PreparedKernels, DEVICE)


def test_the_fastest_that_passes_is_used_and_remembered(caplog):
    candidates = {"slow": Planted, "fast": reference.bind, "wrong": IgnoresWindows}
    state = torch.get_rng_state()
    assert trusted(candidates) == "fast" and torch.equal(state, torch.get_rng_state())
    steps = Planted.steps
    warn_once.cache_clear()
    assert trusted(candidates) == "fast" and Planted.steps == steps
    assert (
        caplog.text.count("The wrong kernels failed their check for pack4") == 2 and "the fast kernels" in caplog.text
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda record: record | {"version": 0},
        lambda record: record | {"machine": MACHINE | {"driver": "535.1"}},
        lambda record: record | {"subject": "pack2"},
        lambda record: record | {"outcomes": {"ours": {}}},
        lambda record: record | {"outcomes": {"ours": {"error": "small"}}},
        lambda record: [record],
    ],
    ids=["version", "driver", "subject", "no result", "damaged", "no object"],
)
def test_a_stale_record_vouches_for_nothing(change):
    verdicts.write_record(SUBJECT, MACHINE, {"ours": verdicts.Outcome(error=0.0)})
    assert trusted({"ours": IgnoresWindows}) == "ours"
    path = verdicts.record_path(SUBJECT, MACHINE)
    path.write_text(json.dumps(change(json.loads(path.read_text()))))
    assert trusted({"ours": IgnoresWindows}) is None


def test_another_driver_or_source_is_checked_anew(monkeypatch):
    verdicts.write_record(SUBJECT, MACHINE, {"ours": verdicts.Outcome(error=0.0)})
    assert trusted({"ours": IgnoresWindows}, MACHINE | {"driver": "580.1"}) is None
    digest = choosing.source_digest()
    monkeypatch.setattr(choosing.Path, "read_bytes", lambda path: path.read_text().replace("65520", "65521").encode())
    assert choosing.source_digest() != digest


def test_a_fault_is_reported_as_one_and_avoided_at_the_next_start():
    candidates = {"faulty": faulting, "sound": Planted}
    with pytest.raises(CudaFault, match=r"The faulty kernels faulted .* illegal memory access"):
        trusted(candidates)
    assert trusted(candidates) == "sound"
    assert not is_cuda_fault(RuntimeError("CUDA out of memory")) and not is_cuda_fault(ValueError("misaligned address"))


@pytest.mark.parametrize(
    "mishap",
    [OSError(28, "No space left on device"), RuntimeError("Failed to find C compiler"), KeyboardInterrupt()],
    ids=repr,
)
@pytest.mark.parametrize("binds_before", [0, 1], ids=["compiling", "running"])
def test_a_mishap_is_not_held_against_the_kernels(mishap, binds_before):
    binds = [Planted] * binds_before

    def unlucky(kv):
        if not binds:
            raise mishap
        return binds.pop()(kv)

    with suppress(KeyboardInterrupt):
        assert trusted({"ours": unlucky}) is None
    assert trusted({"ours": Planted}) == "ours"


def test_kernels_that_cannot_be_timed_are_still_used(monkeypatch):
    monkeypatch.setattr(verdicts, "seconds_per_call", lambda *arguments: 1 / 0)
    assert trusted({"one": Planted, "other": Planted}) == "one" and not verdicts.read_record(SUBJECT, MACHINE)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.skipif(DEVICE.type != "cpu", reason="a process that holds a card cannot fork")
@pytest.mark.parametrize(("dies_at", "used"), [("compiling", "ours"), ("running", None)])
def test_a_death_counts_only_while_the_kernels_run(dies_at, used):
    def deadly(kv):
        if bool(kv.sequences.any()) == (dies_at == "running"):
            os._exit(1)
        return Planted(kv)

    if not (child := os.fork()):
        try:
            torch.set_num_threads(1)
            trusted({"ours": deadly})
        finally:
            os._exit(0)
    assert os.waitpid(child, 0)[1] and trusted({"ours": Planted}) == used
    verdicts.forget(MACHINE)
    assert trusted({"ours": Planted}) == "ours"


def test_a_rank_does_not_take_anothers_check_for_a_death():
    chosen = []
    other = threading.Thread(target=lambda: chosen.append(trusted({"ours": faulting})))

    def slow(kv):
        if kv.sequences.any() and not other.ident:
            other.start()
            other.join(0.2)
        return Planted(kv)

    assert trusted({"ours": slow}) == "ours"
    other.join()
    assert chosen == ["ours"]


@pytest.mark.parametrize(("setting", "steps"), [("", ["triton", "cuda"]), ("triton", ["triton"]), ("CUDA", ["cuda"])])
def test_a_setting_overrules_the_timing(setting, steps, monkeypatch):
    pretend_card(monkeypatch, 90)
    monkeypatch.setenv("KVPACK_GPU_KERNELS", setting)
    subject = SUBJECT._replace(key_dim=64, value_dim=64)
    assert list(choosing.candidates(subject, DEVICE)) == steps
    assert list(choosing.candidates(subject._replace(tokens=PROMPT), DEVICE)) == ["triton"]
    monkeypatch.setenv("KVPACK_GPU_KERNELS", "fast")
    with pytest.raises(ValueError, match=r"'fast'. Use auto, triton or cuda"):
        choosing.candidates(subject, DEVICE)


def test_a_folder_that_cannot_be_written_only_costs_time(tmp_path, caplog):
    (tmp_path / "kernel-checks").touch()
    assert trusted({"ours": Planted}) == "ours" and "KVPACK_CACHE_DIR" in caplog.text


@pytest.mark.parametrize(
    ("planted", "used", "words"),
    [
        (None, "cuda", ""),
        ("wrong source", "triton", "cuda kernels failed their check for int8"),
        ("no C++", "triton", "CompileError"),
        ("both", "torch", "the slow torch backend"),
    ],
)
def test_a_cache_decodes_rightly_whatever_is_planted(planted, used, words, monkeypatch, caplog):
    pretend_card(monkeypatch, 90)
    sources, load, ran = program.sources(), getattr(sweep.load, "__wrapped__", sweep.load), []
    monkeypatch.setattr(sweep, "load", load)  # no cache may hold a planted kernel
    if planted == "wrong source":
        sources["stages.cuh"] = sources["stages.cuh"].replace("/ 2.f : 128", "/ 2.f : 127")
    elif planted:
        sources["sweep.cuh"] += "no C++"
        monkeypatch.setattr(sweep, "load", lambda variant, device: program.compiled(variant) and load(variant, device))
    if planted == "both":
        monkeypatch.setattr(PreparedKernels, "attend", lambda *arguments: None)
    for module, name in ((choosing, "choice"), (program, "compiled"), (sweep, "compiled")):
        monkeypatch.setattr(module, name, getattr(module, name).__wrapped__)
    monkeypatch.setattr(program, "sources", lambda: sources)
    monkeypatch.setattr(choosing, "needs_checks", lambda: True)
    monkeypatch.setattr(choosing, "describe_card", lambda device: MACHINE)
    monkeypatch.setattr(checks, "SERVED_END", 192)  # spares the interpreter
    monkeypatch.setattr(checks, "END", 192)

    ours, wanted = (LayerCache("int8", 1, 64, torch.float16, backend=name) for name in ("triton", "torch"))
    chunk = torch.randn(3, 1, 1, 1, 64, device=DEVICE).half()
    ours.step(*chunk), wanted.step(*chunk)
    for owner, name in ((sweep.Sweep, "__call__"), (PreparedKernels, "step")):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, owner=owner, run=method: ran.append(owner) or run(*given))
    assert relative_error(ours.step(*-chunk), wanted.step(*-chunk)) < 0.002
    assert ("cuda" if sweep.Sweep in ran else "triton" if ran else "torch") == used
    assert words in caplog.text and bool(planted) == ("failed" in caplog.text)
