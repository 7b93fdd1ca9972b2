"""The tests here can fail: the audit catches the faults that it is there for, and no fallback hides a broken kernel."""

import pytest
import torch
import triton
import triton.language as tl
from support.triton_mode import INTERPRETED
from support.triton_rig import check_attend, filled

from kvpack.backends.triton import choosing, runner


def copy_number(numbers, source, source_step, target, target_step):
    program = tl.program_id(0)
    tl.store(numbers + target + program * target_step, tl.load(numbers + source + program * source_step))


@pytest.mark.skipif(not INTERPRETED, reason="only the interpreter is audited")
@pytest.mark.parametrize(
    ("places", "fault"),
    [
        ((0, 1, 3, 1), "a store lies outside"),
        ((-1, 1, 2, 1), "a load lies outside"),
        ((0, 1, 2, 0), "a store races"),
        ((0, 1, 1, 1), "a load races"),
    ],
)
def test_a_planted_fault_is_caught(places, fault):
    kernel = triton.jit(copy_number)
    kernel[(2,)](torch.zeros(4), 0, 1, 2, 1)
    with pytest.raises(Exception, match=fault):
        kernel[(2,)](torch.zeros(4), *places)


@pytest.mark.parametrize(
    ("launch", "failure"), [(lambda *given: None, AssertionError), (lambda *given: 1 / 0, ZeroDivisionError)]
)
def test_a_broken_kernel_fails_a_test_where_kernels_check_themselves(launch, failure, monkeypatch):
    monkeypatch.setattr(choosing, "needs_checks", lambda: True)
    monkeypatch.setattr(choosing, "describe_card", lambda device: {"card": "planted"})
    monkeypatch.setattr(runner.Launcher, "__call__", launch)
    with pytest.raises(failure):
        check_attend(filled("int8", [70]), [torch.randn(2, 1, 64)])
