"""The kernels run on the OpenMP runtime that torch's own calls reach."""

import os
import shutil
import subprocess
import sys

import pytest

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
