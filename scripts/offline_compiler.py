"""Compiles the triton backend's own launches for a card that is not there, and reads what the code needs."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
from disassembly import read_cubin, run_on_cubin
from triton.backends.compiler import GPUTarget

from kvpack.backends.call import AttentionOptions, PagedKV
from kvpack.backends.triton.launches import Attention, Card, Launch, Tensors, unpack_launch
from kvpack.backends.triton.tuning import architecture_named
from kvpack.backends.trust.trial import Subject, empty_cache
from kvpack.methods import LayerFormat

BATCH, CONTEXT, KV_HEADS, ROTARY_DIM = 16, 32768, 8, 64


class Case(NamedTuple):
    target: str
    format: str
    head_dim: int
    dtype: str
    group: int = 4
    tokens: int = 1
    statistics: str = "running"
    latent: bool = False

    def __str__(self) -> str:
        shape = f"{'latent' if self.latent else 'head'} {self.head_dim} {self.dtype}"
        return f"{self.target} {self.format} {shape} group {self.group} tokens {self.tokens} {self.statistics}"


@dataclass(frozen=True)
class Resources:
    kernel: str
    registers: int
    spilled_bytes: int
    shared_bytes: int
    wide_loads: int  # instructions that read 8 or 16 bytes of global memory for each thread
    narrow_tiles: tuple[str, ...]  # those that are loaded in smaller pieces than they could be
    narrow_strides: tuple[str, ...]  # those that are multiplied in 32 bits
    matrix_instructions: int
    fp8_conversions: tuple[str, ...]  # the hardware's, by name


class AbsentDriver:
    """As much of a driver as Triton asks for in order to specialize and compile a launch."""

    def __init__(self, target: str) -> None:
        self.target = target

    def get_current_device(self) -> str:
        return self.target

    def get_current_stream(self, device: str) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        if self.target.startswith("gfx"):
            return GPUTarget("hip", self.target, 64 if self.target.startswith("gfx9") else 32)
        return GPUTarget("cuda", int(self.target.removeprefix("sm_")), 32)


def step_of(case: Case) -> tuple[PagedKV, Tensors]:
    """A cache and the arguments of one step, as tensors that have a shape and no memory."""
    widths, dtype = (case.head_dim, ROTARY_DIM if case.latent else case.head_dim), getattr(torch, case.dtype)
    subject = Subject(LayerFormat.parse(case.format), *widths, dtype, statistics=case.statistics, latent=case.latent)
    kv = empty_cache(subject, BATCH, CONTEXT, torch.device("meta"), 1 if case.latent else KV_HEADS)
    q, k, v, out = (
        torch.empty(BATCH, kv.keys.kv_heads * group, case.tokens, width, dtype=dtype, device="meta")
        for group, width in zip((case.group, 1, 1, case.group), subject.widths, strict=True)
    )
    scratch, shaped = torch.empty(16, device="meta"), subject.format.keys.statistics and not case.latent
    return kv, Tensors(q, k, v, out, workspace=scratch, shaping=scratch if shaped else None)


def launches_of(case: Case) -> list[Launch]:
    """Those of one step, and for a prompt also the one that unpacks its past."""
    (kv, tensors), card = step_of(case), Card(architecture_named(case.target), processors=100)
    attention = Attention(card, kv, tensors, AttentionOptions(), after_stored=True)
    splits = attention.own_splits()
    launches = [attention.attend_pages(splits), *attention.rest_of_step(splits)]
    unpacks = not (attention.is_decode or case.latent)
    return [*launches, unpack_launch(card, kv, tensors.q.dtype, 0, 0, 1000)] if unpacks else launches


def compile_launch(launch: Launch, case: Case) -> Any:
    triton.runtime.driver.set_active(AbsentDriver(case.target))
    return launch.kernel.warmup(*launch.arguments(step_of(case)[1]), grid=launch.grid, **launch.options)


def resources_of(compiled: Any) -> Resources:
    if "amdgcn" in compiled.asm:
        code = compiled.asm["amdgcn"]
        registers, spilled = (
            _number(r"\.vgpr_count:\s+(\d+)", code),
            _number(r"\.private_segment_fixed_size:\s+(\d+)", code),
        )
        wide, matrix, fp8 = (
            r"(?:global|buffer)_load_(?:dwordx[24]|b64|b128)",
            r"v_mfma|v_wmma",
            r"v_cvt\w*_(?:fp8|bf8)\w*",
        )
    else:
        # Instructions are counted in the PTX, because the disassembler that Triton ships cannot read sm_70.
        code, usage = compiled.asm["ptx"], _resource_usage(compiled.asm["cubin"])
        registers, spilled = _number(r"REG:(\d+)", usage), _number(r"STACK:(\d+)", usage)
        if spilled and not _may_use_stack(compiled.asm["cubin"]):
            spilled = 0
        wide = r"ld\.global\S*\.(?:v[24]\.b32|b64)|cp\.async\.cg"
        matrix, fp8 = r"mma\.sync|wgmma\.mma_async|tcgen05\.mma", r"cvt\S*\.e[45]m[23]x2\S*"
    return Resources(
        kernel=compiled.name,
        registers=registers,
        spilled_bytes=spilled,
        shared_bytes=compiled.metadata.shared,
        wide_loads=len(re.findall(wide, code)),
        narrow_tiles=_narrow_tiles(compiled),
        narrow_strides=narrow_strides(compiled.asm["ttir"]),
        matrix_instructions=len(re.findall(matrix, code)),
        fp8_conversions=tuple(sorted(set(re.findall(fp8, code)))),
    )


def _narrow_tiles(compiled: Any) -> tuple[str, ...]:
    """A thread should load at least 8 bytes at once, or its whole share of a tile if that is less."""
    source, threads = compiled.asm["ttgir"], compiled.metadata.num_warps * compiled.metadata.target.warp_size
    layouts = re.findall(r"(#blocked\d*) = #ttg.blocked<{sizePerThread = \[(\d+), (\d+)\]", source)
    runs = {name: max(int(rows), int(columns)) for name, rows, columns in layouts}
    loads = r"(?:tt\.load|async_copy_global_to_local) [^\n]*: tensor<(\d+)x(\d+)x!tt\.ptr<[a-z]+(\d+)>, ([#\w]+)"
    return tuple(
        f"{rows}x{columns} of {bits} bits"
        for rows, columns, bits, layout in sorted(set(re.findall(loads, source)))
        if runs.get(layout, 1) < min(64 // int(bits), int(rows) * int(columns) // threads)
    )


def narrow_strides(source: str) -> tuple[str, ...]:
    """Every offset that grows with a pool or a batch is a multiple of a stride, so strides may only be widened."""
    header, _, body = source[source.index("tt.func public") :].partition("\n")
    # The fields of a tuple have its name and a number, and all the integers in these tuples are strides.
    strides = re.findall(r"(%table_stride|%(?:q|k|v|out|keys|values)_\d+): i32", header)
    if not strides:
        raise ValueError(f"This version of Triton names arguments in another way: {header}")
    return tuple(name for name in strides if re.search(rf"(?<!arith\.extsi ){re.escape(name)}(?![\w.])", body))


def _resource_usage(cubin: bytes) -> str:
    return run_on_cubin([triton.knobs.nvidia.cuobjdump.path, "-res-usage"], cubin)


def _may_use_stack(cubin: bytes) -> bool:
    """ptxas sometimes reserves a frame that no instruction touches."""
    return any(re.match(r"(STL|LDL)\b", instruction.name) for instruction in read_cubin(cubin).code)


def _number(pattern: str, text: str) -> int:
    (found,) = re.findall(pattern, text)
    return int(found)
