"""Runs the CUDA kernel's own source on a CPU, as warps of fibers under AddressSanitizer, in place of the driver."""

import ctypes
import hashlib
import os
import struct
import subprocess
from pathlib import Path

import torch

from kvpack.backends.cuda import program, sweep
from support.cutlass_layouts import TOOLS, fragments_header

EMULATOR = Path(__file__).parents[1] / "cuda_backend" / "emulator"
SANITIZERS = ["-fsanitize=address,signed-integer-overflow,integer-divide-by-zero,bounds", "-fno-sanitize-recover=all"]


class EmulatedFault(Exception):
    pass


def executable(variant):
    files = program.sources() | {path.name: path.read_text() for path in sorted(EMULATOR.iterdir())}
    files["fragments.h"] = fragments_header()
    # Optimizing would move and merge the calls whose addresses show whether a warp's threads are in step.
    options = ["-std=c++20", "-O0", *SANITIZERS, f"-DKVPACK_ARCHITECTURE={variant.capability}", *variant.macros()]
    folder = TOOLS.parent / "cuda-emulator" / hashlib.sha256(repr((files, options)).encode()).hexdigest()[:16]
    if not (folder / "run").exists():
        own = folder / str(os.getpid())
        own.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (own / name).write_text(text)
        subprocess.run(["g++", *options, "main.cpp", "-o", "run"], cwd=own, check=True)
        (own / "run").replace(folder / "run")
    return folder / "run"


class EmulatedFunction:
    """For `kvpack.backends.cuda.driver.Function`. It gets the same bytes, and finds the tensors they point at."""

    def __init__(self, variant, tensors):
        self.variant, self.tensors = variant, tensors

    def launch(self, grid, threads, stream, pointers):
        arguments = sweep.Arguments.from_address(pointers[0])
        storages = [tensor.untyped_storage() for tensor in self.tensors if tensor is not None]
        found = {place: address for place in pointer_places() if (address := _pointer(arguments, place))}
        parts = [_numbers(*grid, threads, ctypes.sizeof(arguments)), bytes(arguments), _numbers(len(found))]
        for place, address in found.items():
            storage = next(each for each in storages if 0 <= address - each.data_ptr() < each.nbytes())
            begin, size = storage.data_ptr(), storage.nbytes()
            parts += [_numbers(place, size), ctypes.string_at(begin, size), _numbers(address - begin)]
        environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}
        done = subprocess.run([executable(self.variant)], input=b"".join(parts), capture_output=True, env=environment)
        if done.returncode:
            raise EmulatedFault(done.stderr.decode()[:3000])
        ctypes.memmove(arguments.workspace, done.stdout, len(done.stdout))


def pointer_places(structure=sweep.Arguments, origin=0):
    for name, kind in structure._fields_:
        place = origin + getattr(structure, name).offset
        if kind is ctypes.c_void_p:
            yield place
        elif issubclass(kind, ctypes.Structure):
            yield from pointer_places(kind, place)


def emulate_launches(monkeypatch):
    """A tensor is known to the emulator once the product has asked for its address."""
    tensors, data_ptr = [], torch.Tensor.data_ptr
    monkeypatch.setattr(torch.Tensor, "data_ptr", lambda tensor: tensors.append(tensor) or data_ptr(tensor))
    monkeypatch.setattr(sweep, "load", lambda variant, device: EmulatedFunction(variant, tensors))
    monkeypatch.setattr(sweep, "current_stream", lambda device: 0)


def _pointer(arguments, place):
    return struct.unpack_from("Q", bytes(arguments), place)[0]


def _numbers(*numbers):
    return struct.pack(f"{len(numbers)}Q", *numbers)
