"""Prints what each target's kernels spend on reading a page and on sealing one, from their machine code.

A page is 64 pack4 keys and values of a head of 128, for a group of 4 queries. The last line is JSON: by target, the
instructions of the CUDA kernel, or on AMD cards Triton's, and then the cycles. The exit code is 1 if a kernel that
reads pages spills, or any is over its budget.
"""

import argparse
import json
import math
import re
import sys
from collections import Counter
from typing import NamedTuple

from disassembly import Listing, loops_of, page_loop, read_amdgcn, read_cubin, warp_cost
from offline_compiler import Case, compile_launch, launches_of, resources_of, step_of

from kvpack.backends.cuda.program import Variant, compiled
from kvpack.backends.triton.device import entries
from kvpack.backends.triton.runner import INTERPRETED
from kvpack.backends.triton.tuning import ARCHITECTURES
from kvpack.cli.console.output import print_table
from kvpack.methods.pages import PAGE_TOKENS

#: The Triton kernel is the fallback on NVIDIA cards, and is counted on one of them.
TRITON_ON_HOPPER = "triton_sm_90"
BUDGETS = {name: 600 for name in ARCHITECTURES if name.startswith("sm_")}
BUDGETS |= {"sm_70": 1500, "sm_75": 700, TRITON_ON_HOPPER: 1200}
SEALING_BUDGETS = {"sm_90": 40_000}
WIDTH, SCHEDULERS = 128, 4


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


def case_for(target: str) -> Case:
    return Case(target, "pack4", WIDTH, "float16" if target in ("sm_70", "sm_75") else "bfloat16")


def cycles(listing: Listing, part: range, turns: dict[str, float], warps: int) -> int:
    """At the least: a warp sits out its stalls, and a scheduler issues one instruction a cycle. Waits come on top."""
    instructions, stalls = warp_cost(listing, part, turns)
    return max(stalls, instructions * warps // SCHEDULERS)


def sealing_cycles(target: str) -> int:
    """Of the program that seals a page of keys in a server's decode step."""
    case = case_for(target)._replace(statistics="frozen")
    launch = launches_of(case)[-1]
    tile = dict(zip(launch.kernel.arg_names, launch.arguments(step_of(case)[1]), strict=True))["key_tile"]
    listing = read_cubin(compile_launch(launch, case).asm["cubin"])
    loops = {loop: listing.code[loop[-1]].source for loop in loops_of(listing)}
    (shaping,) = (loop for loop, source in loops.items() if "fmt.width, BLOCK" in source)
    (tiles,) = (loop for loop, source in loops.items() if "start, stop, tile" in source and shaping[0] in loop)
    # Only a page's first tile takes the mean, and the loop over candidates is the unshaped rounding.
    turns = {"fmt.width, BLOCK": WIDTH / 16, "PAGE, tile": 1, "range(CANDIDATES)": 0}
    return cycles(listing, tiles, turns, launch.options["num_warps"]) * PAGE_TOKENS // tile


def factoring_cycles(target: str) -> int:
    """What running statistics add to that, once their balance is set."""
    case, blocks = case_for(target)._replace(tokens=PAGE_TOKENS), WIDTH / 16
    (launch,) = (each for each in launches_of(case) if each.kernel is entries.prepare_sealing)
    listing = read_cubin(compile_launch(launch, case).asm["cubin"])
    turns = {"(0, fmt.width, BLOCK": blocks, "for turn": blocks, "for done": (blocks - 1) / 2, "for count": 16}
    return cycles(listing, range(len(listing.code)), turns | {"RING": 0, "PAGE, tile": 0}, launch.options["num_warps"])


def count(name: str) -> Count:
    case = case_for(name.removeprefix("triton_"))
    return count_cuda(case) if name.startswith("sm_") else count_triton(case)


def faults_of(name: str, counted: Count) -> list[str]:
    total, budget = counted.instructions.total(), BUDGETS.get(name)
    over = [f"{name} takes {total} instructions, of {budget}"] if budget and total > budget else []
    return over + ([f"{name} spills {counted.spilled_bytes} bytes"] if counted.spilled_bytes else [])


def main() -> int:
    names = [*ARCHITECTURES, TRITON_ON_HOPPER]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", nargs="*", choices=names, default=names, help="where to count reading")
    nvidia = [name for name in ARCHITECTURES if name.startswith("sm_")]
    parser.add_argument("--sealing", nargs="*", choices=nvidia, default=list(SEALING_BUDGETS), help="default: sm_90")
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
    sealing = {target: sealing_cycles(target) for target in args.sealing}
    for target, spent in sealing.items():
        print(
            f"{target} seals a page of keys in {spent:,} cycles. Running statistics add {factoring_cycles(target):,}."
        )
        if spent >= SEALING_BUDGETS.get(target, math.inf):
            faults.append(f"{target} takes {spent} cycles to seal, of {SEALING_BUDGETS[target]}")
    for fault in faults:
        print(f"FAULT: {fault}", file=sys.stderr)
    totals = {name: each.instructions.total() for name, each in counts.items()}
    print(json.dumps(totals | {f"sealing_{target}": spent for target, spent in sealing.items()}))
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
