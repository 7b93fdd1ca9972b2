"""The audit that watches all other tests here does catch the faults that it is there for."""

import pytest
import torch
import triton
import triton.language as tl
from support.triton_mode import INTERPRETED

pytestmark = pytest.mark.skipif(not INTERPRETED, reason="only the interpreter is audited")


def copy_number(numbers, source, source_step, target, target_step):
    program = tl.program_id(0)
    tl.store(numbers + target + program * target_step, tl.load(numbers + source + program * source_step))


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
