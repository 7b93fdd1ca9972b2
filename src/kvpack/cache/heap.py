"""When glibc gives a prompt's freed activations back to the system. With another C library, nothing happens here."""

import ctypes
import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager

# The next layer has to fault its activations in again, which is too slow to do at every layer.
TRIM_EVERY = 6
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # the options of mallopt
# In bytes. Left to itself, glibc raises its thresholds as far as these once large blocks have been freed.
MMAP_THRESHOLD, TRIM_THRESHOLD = 2**25, 2**26
PROMPT_TRIM_THRESHOLD = 2**28
USERS_OWN_SETTINGS = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "GLIBC_TUNABLES")

_libc = ctypes.CDLL(None)
_is_glibc = hasattr(_libc, "malloc_trim")
_trim_requests = itertools.count(1)


def release_heap_holes() -> None:
    """Give the C heap's free memory back to the system, at every few calls.

    A cache's small, lasting objects are made between a prompt's large activations. glibc may then be unable to
    reuse the activations' holes for aligned blocks of the same size, so a process would grow with each layer.
    """
    if next(_trim_requests) % TRIM_EVERY == 0 and _is_glibc:
        _libc.malloc_trim(ctypes.c_size_t(0))


@contextmanager
def reusing_heap() -> Iterator[None]:
    """Keep what one layer frees for the next. Faulting it in again takes a tenth of a small model's time."""
    if not _is_glibc or any(name in os.environ for name in USERS_OWN_SETTINGS):
        yield
        return
    _libc.mallopt(M_MMAP_THRESHOLD, MMAP_THRESHOLD)
    _libc.mallopt(M_TRIM_THRESHOLD, PROMPT_TRIM_THRESHOLD)
    try:
        yield
    finally:
        _libc.mallopt(M_TRIM_THRESHOLD, TRIM_THRESHOLD)
        _libc.malloc_trim(ctypes.c_size_t(0))
