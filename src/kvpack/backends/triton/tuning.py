"""Tile sizes by architecture. They are chosen to compile without spills and within shared memory, not by timing."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from kvpack.methods.pages import PAGE_TOKENS

KIB = 1024
RESIDENT_WARPS = 8  # at 255 registers each


@dataclass(frozen=True)
class Architecture:
    shared_bytes: int  # the most that one program may have
    rows: tuple[int, ...]  # the heights of a tile of queries
    stages: int  # of the loop over pages. The block table takes every other one, so 3 buffers one tile and 5 two.
    operands: tuple[str, ...] = ("float16", "bfloat16")  # the 16-bit types that its matrix cores take
    tf32: bool = True
    narrow_products: bool = True  # its matrix instruction is only 8 wide
    reads_fp8: bool = False  # it converts e4m3fn and e5m2 in hardware, exactly as the codecs do
    writes_fp8: bool = False
    # Without a limit, ptxas picks a lower one of its own and spills a few registers to meet it.
    register_limit: int | None = 255
    tile_bytes: int = 16 * KIB  # of keys or values, as operands
    write_elements: int = 2048  # tokens * channels that are encoded at once
    shaped_elements: int = 4096  # the same for pack keys, whose candidates' levels must fit shared memory
    write_warps: int = 8
    least_share: int = 256  # a split with fewer tokens would spend most of its time starting


# Triton uses no tensor cores below sm_80, so padding the queries to more rows would multiply the work.
_TURING = Architecture(64 * KIB, (4, 8), stages=1, operands=(), tf32=False, narrow_products=False, shaped_elements=1024)
_AMPERE = Architecture(99 * KIB, (8, 16, 32), stages=3)
_HOPPER = Architecture(227 * KIB, (8, 16, 32), stages=5, reads_fp8=True, writes_fp8=True)
# gfx942's FP8 is the "fnuz" variant, which has another bias, so AMD cards convert in software.
_CDNA = Architecture(
    64 * KIB,
    (16, 32),
    stages=1,
    tf32=False,
    narrow_products=False,
    register_limit=None,
    shaped_elements=2048,
    write_warps=4,
)

ARCHITECTURES = {
    "sm_70": replace(_TURING, shared_bytes=96 * KIB, write_elements=1024, shaped_elements=512),  # more would spill
    "sm_75": _TURING,
    "sm_80": replace(_AMPERE, shared_bytes=163 * KIB, stages=5),
    "sm_86": _AMPERE,
    "sm_89": replace(_AMPERE, reads_fp8=True),  # Triton would write by way of float16, and so round twice
    "sm_90": replace(_HOPPER, write_elements=4096),  # with half that, a decode step spills
    "sm_100": _HOPPER,
    "sm_120": replace(_AMPERE, reads_fp8=True, writes_fp8=True),
    "gfx90a": _CDNA,
    "gfx942": _CDNA,
}

# The interpreter's time goes by the number of tiles, whatever their size. It cannot multiply bfloat16.
INTERPRETER = Architecture(
    2**31, (16, 256), 1, ("float16",), tf32=False, tile_bytes=256 * KIB, write_elements=2**15, least_share=128
)


class Tiling(NamedTuple):
    tile: int  # tokens
    stages: int
    warps: int = 4
    transposed: bool = False


def architecture_named(name: str) -> Architecture:
    """A card that is not in the table gets the most modest entry of its kind."""
    if name in ARCHITECTURES:
        return ARCHITECTURES[name]
    if name.startswith("gfx10"):  # no matrix cores
        return replace(_TURING, register_limit=None)
    if name.startswith("gfx"):
        return _CDNA
    capability = int(name.removeprefix("sm_"))
    return ARCHITECTURES["sm_75" if capability < 80 else "sm_86" if capability < 90 else "sm_120"]


def query_rows(architecture: Architecture, queries: int, padded: int, float32: bool) -> int:
    """The lowest tile that holds all of a KV head's queries, or else the highest that fits the registers."""
    budget = architecture.tile_bytes // (8 if float32 else 2)
    heights = [rows for rows in architecture.rows if rows * padded <= budget] or [architecture.rows[0]]
    return next((rows for rows in heights if rows >= queries), heights[-1])


def tiling(architecture: Architecture, rows: int, padded: int, float32: bool) -> Tiling:
    row_bytes = padded * (4 if float32 else 2)
    tile = min(max(architecture.tile_bytes // row_bytes, 16), PAGE_TOKENS)
    if tile * row_bytes > architecture.tile_bytes:
        return Tiling(tile, 1)
    return Tiling(tile, min(architecture.stages, 3) if rows > 16 else architecture.stages)


def code_tiling(architecture: Architecture, rows: int, padded: int, crowded: bool) -> Tiling:
    """For pages of integer or FP4 codes, where the instructions that a page takes matter as much as its bytes.

    NVIDIA's matrix instruction is 16 high and 8 wide, so a few queries waste least as its columns. And a warp that has
    a page to itself needs no other warp for its softmax. Together these halve the instructions.
    A page is `crowded` if block scales or a second query operand leave one warp too few registers.
    """
    plain = tiling(architecture, rows, padded, float32=False)
    if not architecture.narrow_products or rows > 16 or rows * padded > 2048:
        return plain
    alone = rows == 8 and padded <= 128 and not crowded
    return plain._replace(warps=1 if alone else 2, transposed=True)


def resident_programs(architecture: Architecture, chosen: Tiling, page_bytes: int) -> int:
    """About how many programs a processor holds at once. `page_bytes` counts keys and values."""
    buffers = max(chosen.stages // 2, 1) * page_bytes * chosen.tile // PAGE_TOKENS
    return max(min(RESIDENT_WARPS // chosen.warps, architecture.shared_bytes // (buffers + 4 * KIB)), 1)
