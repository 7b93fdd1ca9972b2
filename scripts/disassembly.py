"""Counts the machine instructions and the cycles that a kernel spends in its loops."""

import linecache
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from gpu_tools import nvdisasm

LONGEST_SPIN = 2  # instructions of a loop that only waits
_MULTIPLIES = re.compile(r"[HI]G?MMA|IDP|FFMA|v_mfma")
_READS = re.compile(r"LDG|(global|buffer)_load")


class Instruction(NamedTuple):
    name: str
    conditional: bool
    target: str | None  # the label that it may jump to
    stall: int = 0  # the cycles that its warp must wait before the next one, whatever memory does
    source: str = ""  # the line that it was compiled from


class Listing(NamedTuple):
    code: list[Instruction]
    labels: dict[str, int]  # the index of the instruction that follows each


def run_on_cubin(command: list[str], cubin: bytes) -> str:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        return subprocess.check_output([*command, path], text=True)


def read_cubin(cubin: bytes) -> Listing:
    return read_sass(run_on_cubin([str(nvdisasm()), "--print-code", "--print-line-info", "-hex"], cubin))


def read_sass(text: str) -> Listing:
    listing, source = Listing([], {}), ""
    for line in text.splitlines():
        if label := re.match(r"(\.L\w+):", line):
            listing.labels[label[1]] = len(listing.code)
        elif place := re.search(r'//## File "(.*?)", line (\d+)', line):
            source = linecache.getline(place[1], int(place[2])).strip()
        elif second_half := re.match(r"\s+/\* (0x[0-9a-f]{16}) \*/", line):
            listing.code[-1] = listing.code[-1]._replace(stall=int(second_half[1], 16) >> 41 & 15)
        elif found := re.match(r"\s+/\*[0-9a-f]+\*/\s+(@\S+\s+)?([A-Z][\w.]*)(.*);", line):
            jump = re.search(r"`\((\.L\w+)\)", found[3]) if found[2].startswith("BRA") else None
            conditional = bool(found[1]) or bool(jump and "," in found[3])
            listing.code.append(Instruction(found[2], conditional, jump and jump[1], source=source))
    return listing


def read_amdgcn(text: str) -> Listing:
    listing = Listing([], {})
    for line in text.splitlines():
        if label := re.match(r"(\.LBB\w+):", line):
            listing.labels[label[1]] = len(listing.code)
        elif found := re.match(r"\s+((?:s|v|ds|global|buffer|flat|scratch)_\w+)\s*(\.LBB\w+)?", line):
            listing.code.append(Instruction(found[1], found[1].startswith("s_cbranch"), found[2]))
    return listing


def loops_of(listing: Listing) -> list[range]:
    targets = ((at, listing.labels.get(each.target or "", at + 1)) for at, each in enumerate(listing.code))
    return [range(to, at + 1) for at, to in targets if to <= at]


def warp_cost(listing: Listing, part: range, turns: Mapping[str, float]) -> tuple[int, int]:
    """The instructions and the cycles of stalls of one warp that runs `part` once, on both sides of every branch.

    `turns` maps a piece of each inner `for` statement to how often it runs.
    """
    runs = dict.fromkeys(part, 1.0)
    for loop in loops_of(listing):
        source = listing.code[loop[-1]].source
        if loop != part and loop[0] in part and loop[-1] in part and len(loop) > LONGEST_SPIN:
            if len(counts := [count for piece, count in turns.items() if piece in source]) != 1:
                raise ValueError(f"It is not known how often this runs: {source}")
            runs.update({at: runs[at] * counts[0] for at in loop})
    return round(sum(runs.values())), round(sum(count * listing.code[at].stall for at, count in runs.items()))


def page_loop(listing: Listing) -> Counter[str]:
    """The instructions of an ordinary turn, by name.

    The loop is the shortest of those with about the most multiplications, because a kernel may have a second one for
    the pages at a context's edges. A turn leaves out what a forward branch skips, such as soft-capping, unless that
    multiplies or reads memory.
    """
    code = listing.code
    jumps = [(at, listing.labels[each.target]) for at, each in enumerate(code) if each.target in listing.labels]
    loops = loops_of(listing)
    tensor_cores = any(re.match(r"[HI]G?MMA|IDP|v_mfma", each.name) for each in code)

    def products(part: range) -> int:
        names = (code[at].name for at in part)
        return sum(bool(_MULTIPLIES.match(name)) and not (tensor_cores and name.startswith("FFMA")) for name in names)

    most = max(map(products, loops))
    loop = min((loop for loop in loops if products(loop) > 0.9 * most), key=len)
    skipped: set[int] = set()
    for at, to in jumps:
        if at in loop and to in loop and code[at].conditional:
            part = range(at + 1, to)
            if products(part) < 0.1 * most and not any(_READS.match(code[index].name) for index in part):
                skipped.update(part)
    return Counter(code[at].name for at in loop if at not in skipped)
