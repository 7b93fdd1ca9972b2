"""Cards and installations that the Triton kernels cannot serve get the torch backend, and are told why."""

import pytest
from support.configs import LLAMA

import kvpack
from kvpack.backends import selection
from kvpack.methods import LayerFormat


@pytest.mark.parametrize(("card", "backend"), [("MI50", "torch"), ("gfx900", "torch"), ("MI100", "triton")])
def test_amd_cards_that_triton_cannot_compile_for(card, backend):
    plan = kvpack.plan(LLAMA, card, "pack4", log=False)
    assert plan.backend == backend
    assert any("cannot compile for gfx90" in warning for warning in plan.warnings) == (backend == "torch")


@pytest.mark.parametrize(("version", "backend"), [("3.2.0", "torch"), ("3.6.0", "triton"), ("3.10.0+git1", "triton")])
def test_an_old_triton(version, backend, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(selection, "_triton_version", lambda: version)
    chosen, reasons = selection.select_backend(selection.Request(LayerFormat.parse("int8"), 64, 64, "cuda", (8, 0)))
    assert chosen.name == backend
    assert any("triton 3.6 or newer, not 3.2.0" in reason for reason in reasons) == (backend == "torch")


def test_one_backend_serves_every_device_and_a_caller_may_rule_one_out():
    new, old = (
        selection.Request(LayerFormat.parse("int8"), 64, 64, "cuda", sm, present=False) for sm in ((8, 0), (6, 1))
    )
    assert selection.choose_backend([new]).fused
    mixed = selection.choose_backend([new, old])
    assert mixed.backend.name == "torch" and "sm_61" in mixed.rejected["triton"] and "cpu" not in mixed.passed_over
    none_left = selection.choose_backend([new], dict.fromkeys(selection.BACKENDS, "it failed its check"))
    assert (none_left.fused, none_left.rejected["triton"]) == (False, "it failed its check")
