"""The kernels run on the OpenMP runtime that torch's own calls reach."""

import os
import shutil
import subprocess
import sys
import time

import psutil
import pytest
import torch

from kvpack.backends.openmp import dismiss_workers

PROBE = """
import ctypes, os
from kvpack.backends.cpu import find_openmp
print(find_openmp() == ctypes.cast(ctypes.CDLL(os.environ["LD_PRELOAD"]).GOMP_parallel, ctypes.c_void_p).value)
"""


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs LD_PRELOAD and a C compiler")
def test_a_preloaded_runtime_wins(tmp_path):
    source = "void GOMP_parallel(void (*work)(void*), void* data, unsigned threads, unsigned flags) { work(data); }"
    library = str(tmp_path / "libpreloaded.so")
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=source, text=True, check=True)
    environment = os.environ | {"LD_PRELOAD": library}
    assert subprocess.check_output([sys.executable, "-c", PROBE], env=environment, text=True).strip() == "True"


@pytest.mark.skipif(sys.platform != "linux", reason="only GNU's runtime ends its workers")
def test_dismissed_workers_end_and_come_back():
    def alive():
        return {thread.id for thread in psutil.Process().threads()}

    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert torch.ones(2**20).sum() == 2**20
        before, deadline = alive(), time.monotonic() + 30
        dismiss_workers()
        while len(before - alive()) < 2:
            assert time.monotonic() < deadline
        assert torch.ones(2**20).sum() == 2**20 and len(alive() - before) == 2
    finally:
        torch.set_num_threads(threads)
