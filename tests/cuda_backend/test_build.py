"""The kernel as NVIDIA's compiler builds it, its instructions against CUTLASS's, and the calls of the driver."""

import ctypes
import json
import os
import re
import subprocess
import sys
from collections import Counter
from importlib import import_module
from itertools import takewhile
from pathlib import Path

import pytest
import torch
import triton
from support.cutlass_layouts import INSTRUCTIONS, header, layout, require_tools

from kvpack.backends.cuda import driver, nvrtc, program
from kvpack.backends.cuda.program import BY_HEAD, Format, Variant
from kvpack.backends.faults import CudaFault, is_cuda_fault

SCRIPTS = Path(__file__).parents[2] / "scripts"


def test_every_target_is_within_its_budget():
    require_tools()
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run([sys.executable, SCRIPTS / "gpu_budget.py"], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-4000:]
    counts = json.loads(done.stdout.splitlines()[-1])
    # No kernel can take fewer than the 128 masks that unpack a page, and its products.
    assert {"sm_70", "sm_120", "gfx942"} < counts.keys() and min(counts.values()) > 128 + 32
    # Nor can a thread seal in fewer cycles than two rows take of feedback within 8 blocks of 16 channels.
    assert 2 * 8 * 120 < counts["sealing_sm_90"] < 40_000


def test_keys_are_loaded_before_any_shuffle_and_the_next_page_is_prefetched(monkeypatch):
    require_tools()
    monkeypatch.syspath_prepend(SCRIPTS)
    disassembly, pack4 = import_module("disassembly"), Format(128, 4, True)
    listing = disassembly.read_cubin(program.compiled(Variant(pack4, pack4, torch.bfloat16, 90)).cubin)
    loops = ([listing.code[at].name for at in loop] for loop in disassembly.loops_of(listing))
    names = min((names for names in loops if any("IMMA" in name for name in names)), key=len)
    early = takewhile(lambda name: not name.startswith("SHFL"), names)
    # Each load has 512 bytes for a warp: 8 of key codes, 2 of the mean, and the scales of both sides.
    assert sum(name.startswith("LDG.E.128") for name in early) >= 12
    assert sum(name.startswith("CCTL.E.PF2") for name in names) == 6


def test_cycles_are_counted_for_each_turn_of_a_loop(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    module = import_module("disassembly")
    code = [module.Instruction("FADD", False, None, stall) for stall in (1, 10, 50, 50)]
    code += [module.Instruction("BRA", True, name, 0, f"for {name} in") for name in ("inner", "outer")]
    listing = module.Listing(code, {"outer": 1, "inner": 2})
    assert module.warp_cost(listing, range(6), {"inner": 3, "outer": 2}) == (1 + 2 * (2 + 3 * 3), 621)
    with pytest.raises(ValueError, match="for outer"):
        module.warp_cost(listing, range(6), {"inner": 3})


def test_a_turn_leaves_out_only_what_is_seldom_run(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    disassembly, budget = import_module("disassembly"), import_module("gpu_budget")
    lines = "S2R R0|.L_x_1:|@P0 BRA `(.L_x_2)|LDG.E R1|.L_x_2:|@P1 BRA `(.L_x_3)|MUFU.EX2 R2|"
    lines += ".L_x_3:|IMMA R3|@P2 BRA `(.L_x_1)"
    text = "\n".join(line if line.endswith(":") else f"  /*0010*/ {line} ;" for line in lines.split("|"))
    assert disassembly.page_loop(disassembly.read_sass(text)) == {"BRA": 3, "LDG.E": 1, "IMMA": 1}
    assert len(budget.faults_of("sm_90", budget.Count("CUDA", Counter(LOP3=601), 168, 8))) == 2


@pytest.mark.parametrize(
    ("keys", "values", "capability"),
    [
        (Format(128, BY_HEAD, True), Format(128, BY_HEAD, True), 90),
        (Format(64, BY_HEAD, True), Format(64, BY_HEAD, True), 75),
        (Format(256, 5, True), Format(256, 3, True), 120),
        (Format(128, 8, False), Format(128, 8, False), 70),
    ],
)
def test_other_formats_compile_within_their_registers(keys, values, capability):
    log = program.compiled(Variant(keys, values, torch.float16, capability)).log
    # The kernel for mixes may put a few numbers aside, which costs less than a third of its warps would.
    assert int(re.search(r"(\d+) bytes stack frame", log)[1]) <= (32 if keys.bits == BY_HEAD else 0)
    assert "smem" not in log


def test_a_compile_error_carries_the_compilers_words():
    with pytest.raises(nvrtc.CompileError, match="undefined_name"):
        nvrtc.compile_cubin({"a.cuh": "int x = undefined_name;"}, "a.cuh", ["--gpu-architecture=sm_80"])


@pytest.mark.parametrize("shape", INSTRUCTIONS, ids=str)
def test_fragments_lie_as_cutlass_says(shape):
    """The emulator multiplies by CUTLASS's tables. Here they meet the rules of products.cuh directly."""
    m, n, _ = shape
    for thread, (a, b, c) in enumerate(zip(*(layout(shape, operand) for operand in "ABC"), strict=True)):
        row, column = divmod(thread, 4)
        # A's registers take turns between two lanes, and each pair of them meets one register of B.
        lanes = m // 8
        assert [place % m for place in a] == [row + 8 * (byte // 4 % lanes) for byte in range(len(a))]
        assert [place // m for place in a] == [b[byte // (4 * lanes) * 4 + byte % 4] // n for byte in range(len(a))]
        assert {place % n for place in b} == {row}
        assert [divmod(place, m) for place in c] == [(2 * column + i % 2, row + 8 * (i // 2)) for i in range(len(c))]


@pytest.mark.parametrize(("shape", "ours"), [((16, 8, 32), "c0 c1 c2 c3 a0 a1 a2 a3 b0 b1"), ((8, 8, 16), "c0 c1 a b")])
def test_instructions_take_their_operands_as_in_cutlass(shape, ours):
    """The emulator replaces these very lines."""

    def operands(text):
        """The instruction's name, and the variables in each of its groups of registers."""
        text = re.search(r'"(mma\.sync\.aligned\.m{}n{}k{}\..*?\))\)'.format(*shape), text, re.DOTALL)[1]
        names = [re.sub(r"\W", "", name) for name in re.findall(r'"[=+]?r"\((.*?)\)', text)]
        groups = [[names[int(index)] for index in re.findall(r"\d+", each)] for each in re.findall("{(.*?)}", text)]
        return re.sub(r"[su]8", "8", re.sub(r'" sign[\s\\]*"', "s", text).split()[0].rstrip('"')), groups

    name, (d, *inputs) = operands(program.sources()["ptx.cuh"])
    wanted_name, (_, *wanted) = operands(header(f"mma_sm{INSTRUCTIONS[shape][0]}.hpp"))
    assert name == wanted_name and d == inputs[2] and " ".join(d + inputs[0] + inputs[1]) == ours
    assert [[each.rstrip("0") for each in group] for group in inputs] == [
        [each.rstrip("0") for each in group] for group in wanted
    ]


FAKE_DRIVER = """
#include <cuda.h>
#include <string.h>
long long seen[12];
static CUcontext current;
CUresult cuInit(unsigned flags) { return flags; }
CUresult cuDriverGetVersion(int* version) { *version = 12080; return 0; }
CUresult cuDeviceGet(CUdevice* device, int index) { *device = index; return 0; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* to, CUdevice device) { *to = (CUcontext)(1ll << 40 | device); return 0; }
CUresult cuCtxSetCurrent(CUcontext context) { current = context; return 0; }
CUresult cuGetErrorString(CUresult status, const char** words) { *words = "planted"; return 0; }
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  *module = (CUmodule)(1ll << 41);
  return current && !memcmp(image, "\\177ELF", 4) ? 0 : CUDA_ERROR_INVALID_IMAGE;
}
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  *function = (CUfunction)((long long)module + strlen(name));
  return 0;
}
CUresult cuLaunchKernel(CUfunction f, unsigned x, unsigned y, unsigned z, unsigned bx, unsigned by, unsigned bz,
                        unsigned shared, CUstream stream, void** arguments, void** extra) {
  long long all[] = {(long long)current, (long long)f, x, y, z, bx, by, bz, shared, (long long)stream,
                     *(long long*)arguments[0], (long long)extra};
  memcpy(seen, all, sizeof all);
  return x ? 0 : CUDA_ERROR_ILLEGAL_ADDRESS;
}
"""


def test_the_driver_is_called_as_its_header_declares(tmp_path, monkeypatch):
    (tmp_path / "fake.c").write_text(FAKE_DRIVER)
    include = Path(triton.__file__).parent / "backends/nvidia/include"
    subprocess.run(["gcc", "-shared", "-fPIC", f"-I{include}", "fake.c", "-o", "fake.so"], cwd=tmp_path, check=True)
    fake = ctypes.CDLL(tmp_path / "fake.so")
    monkeypatch.setattr(ctypes, "CDLL", lambda name: fake)
    monkeypatch.setattr(driver, "_library", driver._library.__wrapped__)
    argument = ctypes.c_int64(7)
    function, pointers = driver.Function(b"\x7fELF\0", "abc", 1), (ctypes.c_void_p * 1)(ctypes.addressof(argument))
    function.launch((2, 3, 4), 64, 2**42, pointers)
    assert list((ctypes.c_int64 * 12).in_dll(fake, "seen")) == [2**40 + 1, 2**41 + 3, 2, 3, 4, 64, 1, 1, 0, 2**42, 7, 0]
    assert driver.version().endswith("CUDA 12.8")
    with pytest.raises(CudaFault, match="700 in cuLaunchKernel: planted"):
        function.launch((0, 1, 1), 32, 0, pointers)
    with pytest.raises(RuntimeError, match="cuModuleLoadData") as refusal:
        driver.Function(b"text", "abc", 0)
    assert not is_cuda_fault(refusal.value)
