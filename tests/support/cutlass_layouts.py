"""Where the matrix instructions keep each number, read from CUTLASS's headers (`make gpu-tools`)."""

import os
import re
from pathlib import Path

import pytest

TOOLS = Path(__file__).parents[2] / "build" / "gpu-tools"
#: The shape -> the architecture, and the instruction's traits. Those for unsigned operands inherit from them.
INSTRUCTIONS = {(16, 8, 32): (80, "SM80_16x8x32_S32S8S8S32_TN"), (8, 8, 16): (75, "SM75_8x8x16_S32S8S8S32_TN")}


def require_tools():
    if not (TOOLS / "mma_traits_sm80.hpp").exists():
        (pytest.fail if os.environ.get("KVPACK_REQUIRE_EMULATORS") else pytest.skip)("run `make gpu-tools` first")


def header(name):
    require_tools()
    return (TOOLS / name).read_text()


def layout(shape, operand):
    """[thread][value] -> the place in the column-major matrix."""
    architecture, traits = INSTRUCTIONS[shape]
    text = header(f"mma_traits_sm{architecture}.hpp")
    definition = re.search(rf"struct MMA_Traits<{traits}>.*?using {operand}Layout = (.*?);", text, re.DOTALL)[1]
    if not definition.startswith("Layout"):
        definition = re.search(rf"using {definition} *= (.*?);", text, re.DOTALL)[1]
    numbers = [int(number) for number in re.findall(r"_(\d+)", definition)]
    places = [0]
    # The first size counts fastest, and the threads come before the values.
    for size, stride in zip(numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :], strict=True):
        places = [place + step * stride for step in range(size) for place in places]
    return [places[thread::32] for thread in range(32)]


def fragments_header():
    lines = ["#pragma once"]
    for m, n, k in INSTRUCTIONS:
        lines += [f"struct Layout{m}x{n}x{k} {{", f"static constexpr int kM = {m}, kN = {n}, kK = {k};"]
        for operand in "ABC":
            table = layout((m, n, k), operand)
            numbers = str(table).replace("[", "{").replace("]", "}")
            lines.append(f"static constexpr int k{operand}[32][{len(table[0])}] = {numbers};")
        lines.append("};")
    return "\n".join(lines)
