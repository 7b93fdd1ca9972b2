"""Counts the machine instructions that a decode kernel spends on each turn of its loop over pages."""

import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from gpu_tools import nvdisasm

_MULTIPLIES = re.compile(r"[HI]G?MMA|IDP|FFMA|v_mfma")
_READS = re.compile(r"LDG|(global|buffer)_load")


class Instruction(NamedTuple):
    name: str
    conditional: bool
    target: str | None  # the label that it may jump to


class Listing(NamedTuple):
    code: list[Instruction]
    labels: dict[str, int]  # the index of the instruction that follows each


def run_on_cubin(command: list[str], cubin: bytes) -> str:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        return subprocess.check_output([*command, path], text=True)


def read_cubin(cubin: bytes) -> Listing:
    return read_sass(run_on_cubin([str(nvdisasm()), "--print-code"], cubin))


def read_sass(text: str) -> Listing:
    listing = Listing([], {})
    for line in text.splitlines():
        if label := re.match(r"(\.L\w+):", line):
            listing.labels[label[1]] = len(listing.code)
        elif found := re.match(r"\s+/\*[0-9a-f]+\*/\s+(@\S+\s+)?([A-Z][\w.]*)(.*);", line):
            jump = re.search(r"`\((\.L\w+)\)", found[3]) if found[2].startswith("BRA") else None
            conditional = bool(found[1]) or bool(jump and "," in found[3])
            listing.code.append(Instruction(found[2], conditional, jump and jump[1]))
    return listing


def read_amdgcn(text: str) -> Listing:
    listing = Listing([], {})
    for line in text.splitlines():
        if label := re.match(r"(\.LBB\w+):", line):
            listing.labels[label[1]] = len(listing.code)
        elif found := re.match(r"\s+((?:s|v|ds|global|buffer|flat|scratch)_\w+)\s*(\.LBB\w+)?", line):
            listing.code.append(Instruction(found[1], found[1].startswith("s_cbranch"), found[2]))
    return listing


def page_loop(listing: Listing) -> Counter[str]:
    """The instructions of an ordinary turn, by name.

    The loop is the shortest of those with about the most multiplications, because a kernel may have a second one for
    the pages at a context's edges. A turn leaves out what a forward branch skips, such as soft-capping, unless that
    multiplies or reads memory.
    """
    code = listing.code
    jumps = [(at, listing.labels[each.target]) for at, each in enumerate(code) if each.target in listing.labels]
    loops = [range(to, at + 1) for at, to in jumps if to <= at]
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
