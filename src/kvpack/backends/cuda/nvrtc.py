"""NVIDIA's run-time compiler, which every CUDA build of torch brings along. It needs no card and no toolkit."""

import ctypes
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch


class CompileError(RuntimeError):
    pass


class Binary(NamedTuple):
    cubin: bytes
    log: str


def version() -> str | None:
    """None if there is no NVRTC here."""
    if (library := _library()) is None:
        return None
    major, minor = ctypes.c_int(), ctypes.c_int()
    library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return f"{major.value}.{minor.value}"


def compile_cubin(sources: Mapping[str, str], main: str, options: Sequence[str]) -> Binary:
    """`sources` maps the names of files to their text."""
    if (library := _library()) is None:
        raise CompileError("NVRTC is not installed. It comes with torch for CUDA, or as nvidia-cuda-nvrtc-cu12.")
    program, text = ctypes.c_void_p(), sources[main].encode()
    headers = (len(sources), _strings(list(sources.values())), _strings(list(sources)))
    if status := library.nvrtcCreateProgram(ctypes.byref(program), text, b"kernel.cu", *headers):
        raise CompileError(f"NVRTC failed with status {status}.")

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(library, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(library, f"nvrtcGet{what}")(program, buffer)
        return buffer.raw

    try:
        status = library.nvrtcCompileProgram(program, len(options), _strings(options))
        log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise CompileError(f"NVRTC {version()} failed with status {status}: {log.strip()}")
        return Binary(fetch("CUBIN"), log)
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))


def _strings(texts: Sequence[str]) -> ctypes.Array:
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))


@cache
def _library() -> ctypes.CDLL | None:
    for path in _candidates():
        with suppress(OSError):
            library = ctypes.CDLL(str(path))
            # NVRTC opens this one by its bare name, which finds it in a wheel only if it is loaded already.
            for builtins in path.parent.glob("libnvrtc-builtins.so.*") if path.is_absolute() else ():
                ctypes.CDLL(str(builtins))
            return library
    return None


def _candidates() -> Iterator[Path]:
    """Only torch's own major version, for which the driver is known to be new enough."""
    spec = find_spec("nvidia")
    for major in [torch.version.cuda.split(".")[0]] if torch.version.cuda else ["12", "13"]:
        name = f"libnvrtc.so.{major}"
        for folder in (spec and spec.submodule_search_locations) or ():
            yield from Path(folder).glob(f"*/lib/{name}")
        yield Path(name)
