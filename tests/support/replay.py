"""Kernels that run in another process, built from the same sources: see tests/native/replay.cpp."""

import atexit
import hashlib
import os
import shutil
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest
import torch

from kvpack.backends.call import AttentionOptions
from kvpack.backends.cpu import describe_pool
from kvpack.backends.isa import runnable_instruction_sets

ROOT = Path(__file__).resolve().parents[2]
SOURCES = [f"csrc/{name}.cpp" for name in ("attend", "pool_layout", "run", "store", "kernels/kernels")]
SOURCES += ["csrc/latent/run.cpp", "csrc/latent/kernels.cpp", "tests/native/replay.cpp"]
DTYPES = [torch.float32, torch.float16, torch.bfloat16]  # as Dtype in csrc/formats.h numbers them
FLAGS = "-std=c++17 -Wall -Wextra -Werror -Wno-psabi -ffp-contract=off -fno-math-errno -Icsrc -Itests/native"
SANITIZERS = "-Og -DKVPACK_UNROLL= -Wl,--no-as-needed -lgomp -fsanitize=address,undefined -fno-sanitize-recover=all"
AVX2 = "-mavx2 -mfma -mf16c"


@dataclass(frozen=True)
class Build:
    isa: str
    flags: str
    compiler: str = "g++"
    emulator: tuple = ()
    needs: tuple = ()  # files

    def missing(self):
        tools = [tool for tool in (self.compiler, *self.emulator[:1]) if not shutil.which(tool)]
        return tools + [path for path in self.needs if not Path(path).exists()]


BUILDS = {
    "neon-emulated": Build(
        "neon", "-O2 -static -march=armv8.2-a+dotprod", "aarch64-linux-gnu-g++", ("qemu-aarch64", "-cpu", "max")
    ),
    "avx512-emulated": Build(
        "avx512", f"-Og {AVX2} -DKVPACK_AVX512_INTRINSICS=<emulated_avx512.h>", needs=("/usr/include/simde",)
    ),
    "avx2-sanitized": Build("avx2", f"{SANITIZERS} {AVX2}"),
    "portable-sanitized": Build("portable", SANITIZERS),
}
# The x86 builds need AVX2 themselves.
ON_X86 = ["avx2-sanitized", "avx512-emulated", "neon-emulated"]
REPLAYED = ON_X86 if "avx2" in runnable_instruction_sets() else ["portable-sanitized"]


def executable(name):
    """Built once for each state of the sources."""
    build = BUILDS[name]
    if missing := build.missing():
        give_up = pytest.fail if os.environ.get("KVPACK_REQUIRE_EMULATORS") else pytest.skip
        give_up(f"{name} needs {', '.join(missing)}: see docs/development.md")
    command = [build.compiler, *FLAGS.split(), *build.flags.split(), *SOURCES]
    command += [f"-DKVPACK_ISA={build.isa}", f'-DKVPACK_VECTOR_HEADER="kernels/vector/{build.isa}.h"']
    files = sorted(path for folder in ("csrc", "tests/native") for path in (ROOT / folder).rglob("*") if path.is_file())
    digest = hashlib.sha256(repr(command).encode() + b"".join(path.read_bytes() for path in files)).hexdigest()
    target = ROOT / "build" / "replay" / f"{name}-{digest[:12]}"
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        unfinished = target.with_suffix(f".{os.getpid()}")
        subprocess.run([*command, "-o", unfinished], cwd=ROOT, check=True)
        unfinished.replace(target)
    return target


@cache
def server(name):
    command = [*BUILDS[name].emulator, executable(name)]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    atexit.register(process.communicate)
    return process


class Message:
    """The fields of a `Call` in csrc/call.h, in order, and the memory that they point into."""

    def __init__(self):
        self.buffers, self.fields = {}, b""

    def numbers(self, *numbers):
        self.fields += b"".join(struct.pack("d" if isinstance(n, float) else "q", n) for n in numbers)

    def pointer(self, tensor):
        if tensor is None:
            return self.numbers(-1, 0)
        storage = tensor.untyped_storage()
        self.buffers.setdefault(storage.data_ptr(), torch.empty(0, dtype=torch.uint8).set_(storage).numpy())
        return self.numbers(list(self.buffers).index(storage.data_ptr()), tensor.data_ptr() - storage.data_ptr())

    def tensor(self, tensor):
        self.pointer(tensor)
        if tensor is None:
            return self.numbers(*[0] * 8)
        strides = [stride * tensor.itemsize for stride in tensor.stride()[:3]]
        return self.numbers(DTYPES.index(tensor.dtype), *tensor.shape, *strides)

    def pool(self, pool):
        family, kernel_format, scale_block, head_bits, width, pages, _, _ = describe_pool(pool)
        for text in (family, kernel_format):
            self.numbers(len(text))
            self.fields += text.encode()
        self.numbers(scale_block, len(head_bits), *head_bits, width, pages.shape[1], pages.stride(1), pages.shape[2])
        self.pointer(pages)
        self.numbers(len(pages), pages.stride(0))
        self.pointer(pool.scale)
        self.tensor(pool.exact)

    def exchange(self, process):
        process.stdin.write(struct.pack("q", len(self.buffers)))
        for buffer in self.buffers.values():
            process.stdin.write(struct.pack("q", len(buffer)) + buffer.tobytes())
        process.stdin.write(self.fields)
        process.stdin.flush()
        refusal = process.stdout.readline()
        if not refusal:
            server.cache_clear()
            pytest.fail(f"the kernels died with exit code {process.wait()}")
        for buffer in self.buffers.values():
            process.stdout.readinto(buffer)
        if refusal.strip():
            raise ValueError(refusal.decode().strip())


class ReplayKernels:
    def __init__(self, name, kv):
        self.name, self.kv = name, kv

    def attend(self, q, out, lse, options, ahead, selected=None):
        self._run(q, None, None, out, lse, options, ahead, selected)

    def store(self, k, v, q):
        self._run(None if self.kv.latent else q, k, v, None, None, AttentionOptions(), True)

    def step(self, q, k, v, out, options, selected=None):
        self._run(q, k, v, out, None, options, True, selected)

    def _run(self, q, k, v, out, lse, options, ahead, selected=None):
        kv, message = self.kv, Message()
        message.pool(kv.keys)
        message.pool(kv.values)
        message.numbers(kv.keys.kv_heads, *kv.block_table.shape)
        for tensor in (kv.block_table, kv.sequences, kv.balance, kv.moment, *(kv.frozen or (None, None))):
            message.pointer(tensor)
        message.numbers(int(kv.encodes_when_full))
        for tensor in (q, k, v, out):
            message.tensor(tensor)
        message.pointer(lse)
        message.numbers(
            float(options.scale_for(kv.keys.width + kv.latent * kv.values.width)), float(options.softcap or 0)
        )
        message.numbers(options.window or 0, options.chunk or 0)
        message.pointer(options.sinks)
        message.numbers(int(ahead), int(kv.latent and out is not None), int(selected is not None))
        message.pointer(selected)
        message.numbers(*((0, 0, 0) if selected is None else (selected.shape[2], *selected.stride()[:2])))
        message.exchange(server(self.name))


if __name__ == "__main__":
    # Building ahead keeps parallel test workers from each doing the same.
    with ThreadPoolExecutor() as pool:
        list(pool.map(executable, [name for name in REPLAYED if not BUILDS[name].missing()]))
