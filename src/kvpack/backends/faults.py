"""Telling a fault on a GPU from an ordinary error. After a fault, every later call on that card fails too."""

import re

#: The statuses of the CUDA driver and runtime that leave a context unusable.
FAULT_CODES = frozenset({214, 700, 702, 710, 714, 715, 716, 717, 718, 719})

_FAULT_WORDS = re.compile(
    "illegal (memory access|instruction)|misaligned address|unspecified launch failure|device-side assert"
    "|launch timed out|hardware stack error|invalid program counter|uncorrectable ECC|memory access fault"
    "|operation not supported on global/shared address space",
    re.IGNORECASE,
)


class CudaFault(RuntimeError):
    """A kernel faulted on a GPU. There is nothing to fall back on in this process."""


def is_cuda_fault(error: BaseException | None) -> bool:
    """Also for the errors of torch and Triton, which are plain `RuntimeError`s, and for errors raised from one."""
    while error is not None:
        if isinstance(error, CudaFault) or (isinstance(error, RuntimeError) and _FAULT_WORDS.search(str(error))):
            return True
        error = error.__cause__
    return False
