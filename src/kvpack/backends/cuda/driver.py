"""The few calls of the CUDA driver that load and launch a kernel, in the context that torch uses."""

import ctypes
import re
import sys
from ctypes import byref, c_char_p, c_int, c_uint, c_void_p
from functools import cache
from pathlib import Path

from kvpack.backends.faults import FAULT_CODES, CudaFault


class Function:
    """A kernel on one card. It stays loaded for the life of the process, because a captured graph may hold it."""

    def __init__(self, cubin: bytes, name: str, device_index: int) -> None:
        device, module = c_int(), c_void_p()
        self._context, self._handle = c_void_p(), c_void_p()
        _call("cuInit", 0)
        _call("cuDeviceGet", byref(device), device_index)
        _call("cuDevicePrimaryCtxRetain", byref(self._context), device)
        self._enter()
        _call("cuModuleLoadData", byref(module), cubin)
        _call("cuModuleGetFunction", byref(self._handle), module, name.encode())

    def launch(self, grid: tuple[int, int, int], threads: int, stream: int, pointers: ctypes.Array) -> None:
        """The card must be torch's current device. The driver copies the arguments before this returns."""
        self._enter()
        _call("cuLaunchKernel", self._handle, *grid, threads, 1, 1, 0, stream, pointers, None)

    def _enter(self) -> None:
        # torch leaves a thread without a context until one of its own calls needs it.
        _call("cuCtxSetCurrent", self._context)


def version() -> str:
    """The newest CUDA that it supports and, where the library's file name has it, its own release."""
    number = c_int()
    _call("cuDriverGetVersion", byref(number))
    maps = Path("/proc/self/maps")
    release = re.search(r"libcuda\.so\.(\d+\.[\d.]+)", maps.read_text(errors="replace") if maps.exists() else "")
    return f"{release[1] + ', ' if release else ''}CUDA {number.value // 1000}.{number.value % 1000 // 10}"


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_library(), name)(*arguments):
        words = c_char_p()
        _library().cuGetErrorString(status, byref(words))
        kind = CudaFault if status in FAULT_CODES else RuntimeError
        raise kind(f"CUDA error {status} in {name}: {(words.value or b'unknown').decode()}")


@cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    library.cuLaunchKernel.argtypes = [c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p]
    return library
