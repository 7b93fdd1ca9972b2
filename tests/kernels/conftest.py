from functools import partial

import pytest
from support.replay import REPLAYED, ReplayKernels

from kvpack.backends import cpu
from kvpack.backends.isa import runnable_instruction_sets


@pytest.fixture(params=[*runnable_instruction_sets(), *REPLAYED])
def bind(request, monkeypatch):
    """Binds a PagedKV to the native kernels, once for each instruction set."""
    if request.param in REPLAYED:
        return partial(ReplayKernels, request.param)
    monkeypatch.setenv("KVPACK_CPU_ISA", request.param)
    return cpu.bind
