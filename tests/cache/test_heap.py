"""What glibc does with a prompt's activations."""

import os
import platform
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other libraries are left alone")

LAYERS, LAYER_PAGES = 10, 8 * 2**24 // 4096
RUN_LAYERS = f"""
import ctypes, resource
from kvpack.cache.heap import reusing_heap
ctypes.CDLL(None).prctl(41, 1, 0, 0, 0)  # no huge pages, so that a fault is one page
def resident():
    return int(open("/proc/self/statm").read().split()[1])
before, faults = resident(), resource.getrusage(resource.RUSAGE_SELF).ru_minflt
with reusing_heap():
    for _ in range({LAYERS}):
        activations = [b"x" * 2**24 for _ in range(8)]
        del activations
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults, resident() - before)
"""


def faults_and_pages_kept(**settings):
    return map(int, subprocess.check_output([sys.executable, "-c", RUN_LAYERS], env=os.environ | settings).split())


def test_layers_reuse_one_heap_which_is_returned_in_the_end():
    faults, kept = faults_and_pages_kept()
    assert faults < 2 * LAYER_PAGES and kept < LAYER_PAGES / 20


@pytest.mark.skipif(os.sysconf("SC_PAGE_SIZE") != 4096, reason="counts pages of 4 KiB")
def test_the_users_own_setting_wins():
    faults, _ = faults_and_pages_kept(MALLOC_TRIM_THRESHOLD_="0")
    assert faults > (LAYERS - 1) * LAYER_PAGES
