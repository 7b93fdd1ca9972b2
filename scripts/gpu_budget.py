"""Prints the warp instructions that each target's decode kernel spends on a page, read from its machine code.

A page is 64 pack4 keys and values of a head of 128, for a group of 4 queries. The last line is JSON: by target, the
count of the CUDA kernel, or on AMD cards Triton's. The exit code is 1 if a kernel spills or is over its budget.
"""

import argparse
import json
import re
import sys
from collections import Counter
from typing import NamedTuple

from disassembly import page_loop, read_amdgcn, read_cubin
from offline_compiler import Case, compile_launch, launches_of, resources_of, step_of

from kvpack.backends.cuda.program import Variant, compiled
from kvpack.backends.triton.runner import INTERPRETED
from kvpack.backends.triton.tuning import ARCHITECTURES
from kvpack.cli.console.output import print_table
from kvpack.methods.pages import PAGE_TOKENS

#: The Triton kernel is the fallback on NVIDIA cards, and is counted on one of them.
TRITON_ON_HOPPER = "triton_sm_90"
BUDGETS = {name: 600 for name in ARCHITECTURES if name.startswith("sm_")}
BUDGETS |= {"sm_70": 1500, "sm_75": 700, TRITON_ON_HOPPER: 1200}


class Count(NamedTuple):
    kernel: str
    instructions: Counter[str]
    registers: int
    spilled_bytes: int

    def of(self, pattern: str) -> int:
        return sum(count for name, count in self.instructions.items() if re.match(pattern, name))


def count_cuda(case: Case) -> Count:
    kv, tensors = step_of(case)
    binary = compiled(Variant.of(kv, tensors.q.dtype, int(case.target.removeprefix("sm_"))))
    registers, stack = (int(re.findall(rf"(\d+) {words}", binary.log)[0]) for words in ("registers", "bytes stack"))
    return Count("CUDA", page_loop(read_cubin(binary.cubin)), registers, stack)


def count_triton(case: Case) -> Count:
    launch = launches_of(case)[0]
    kernel = compile_launch(launch, case)
    listing = read_amdgcn(kernel.asm["amdgcn"]) if "amdgcn" in kernel.asm else read_cubin(kernel.asm["cubin"])
    arguments = dict(zip(launch.kernel.arg_names, launch.arguments(step_of(case)[1]), strict=True))
    turns, used = kernel.metadata.num_warps * PAGE_TOKENS // arguments["tile"], resources_of(kernel)
    instructions = Counter({name: count * turns for name, count in page_loop(listing).items()})
    return Count("Triton", instructions, used.registers, used.spilled_bytes)


def count(name: str) -> Count:
    target = name.removeprefix("triton_")
    case = Case(target, "pack4", 128, "float16" if target in ("sm_70", "sm_75") else "bfloat16")
    return count_cuda(case) if name.startswith("sm_") else count_triton(case)


def faults_of(name: str, counted: Count) -> list[str]:
    total, budget = counted.instructions.total(), BUDGETS.get(name)
    over = [f"{name} takes {total} instructions, of {budget}"] if budget and total > budget else []
    return over + ([f"{name} spills {counted.spilled_bytes} bytes"] if counted.spilled_bytes else [])


def main() -> int:
    names = [*ARCHITECTURES, TRITON_ON_HOPPER]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", nargs="+", choices=names, default=names)
    args = parser.parse_args()
    if INTERPRETED:
        parser.error("TRITON_INTERPRET must not be set.")
    counts = {name: count(name) for name in args.target}
    rows = []
    for name, each in counts.items():
        products, loads = each.of(r"[HI]G?MMA|IDP|v_mfma"), each.of(r"LDG(?!DEP)|(global|buffer)_load")
        numbers = (
            each.instructions.total(),
            BUDGETS.get(name, ""),
            products,
            loads,
            each.registers,
            each.spilled_bytes,
        )
        rows.append([name.removeprefix("triton_"), each.kernel, *map(str, numbers)])
    print_table(["target", "kernel", "page", "budget", "products", "loads", "registers", "spilled"], rows, left=(0, 1))
    faults = [fault for name, each in counts.items() for fault in faults_of(name, each)]
    for fault in faults:
        print(f"FAULT: {fault}", file=sys.stderr)
    print(json.dumps({name: each.instructions.total() for name, each in counts.items()}))
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
