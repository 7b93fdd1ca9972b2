"""The OpenMP runtime that torch runs on."""

import ctypes
from typing import Any

import torch

_PAUSE_SOFT = 1


def openmp_function(name: str) -> Any | None:
    """As torch's own calls resolve it: a preloaded runtime wins over the one that it links."""
    for library in (None, torch._C.__file__):  # the global scope, and then torch with the libraries that it needs
        try:
            return getattr(ctypes.CDLL(library), name)
        except (AttributeError, OSError):
            continue
    return None


def dismiss_workers() -> None:
    """For a thread that hands the model to another. Its workers come back when it next computes.

    Each thread that has computed keeps a team of them. While all teams together outnumber the cores, GNU's runtime lets
    none spin, so each of a step's hundreds of operations has to wake its workers.
    """
    if pause := openmp_function("omp_pause_resource_all"):
        pause(_PAUSE_SOFT)
