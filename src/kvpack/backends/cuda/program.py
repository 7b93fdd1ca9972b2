"""Which kernel a cache needs, and its compilation."""

from functools import cache
from importlib.resources import files
from typing import NamedTuple

import torch

from kvpack.backends.call import PagedKV, Pool
from kvpack.backends.cuda import nvrtc
from kvpack.codecs.rotation import SIGN_BITS
from kvpack.methods import LayerFormat

KERNEL_NAME, MAIN_SOURCE = "sweep_pages", "sweep.cuh"
WIDTHS = (64, 128, 256)
BY_HEAD = 0
QUERIES_PER_WARP = 4
MAX_WARPS = 4


class Format(NamedTuple):
    width: int
    bits: int
    pack: bool  # or else int8

    @classmethod
    def of(cls, pool: Pool) -> "Format":
        method = pool.method
        return cls(pool.width, BY_HEAD if method.head_bits else int(method.bits), method.family == "pack")


class Variant(NamedTuple):
    """All that a kernel is compiled for."""

    keys: Format
    values: Format
    dtype: torch.dtype
    capability: int  # 90 for sm_90

    @classmethod
    def of(cls, kv: PagedKV, dtype: torch.dtype, capability: int) -> "Variant":
        return cls(Format.of(kv.keys), Format.of(kv.values), dtype, capability)

    @property
    def resident_warps(self) -> int:
        """For each processor: as many as fit without spills, since only other warps hide a wait for memory."""
        widest = max(self.keys.width, self.values.width)
        if widest == 256 or self.capability < 75:
            return 8
        return 16 if widest == 64 else 12

    def macros(self) -> list[str]:
        numbers = {
            **{f"KEY_{name.upper()}": int(value) for name, value in self.keys._asdict().items()},
            **{f"VALUE_{name.upper()}": int(value) for name, value in self.values._asdict().items()},
            "QUERY_BITS": 8 * self.dtype.itemsize,
            "QUERY_BFLOAT": int(self.dtype == torch.bfloat16),
            "MAX_WARPS": MAX_WARPS,
            "RESIDENT_WARPS": self.resident_warps,
            **{f"SIGNS_{word}": SIGN_BITS >> 64 * word & 2**64 - 1 for word in range(max(WIDTHS) // 64)},
        }
        return [f"-DKVPACK_{name}={value}{'ull' * name.startswith('SIGNS')}" for name, value in numbers.items()]


def why_not(layer: LayerFormat, key_dim: int, value_dim: int) -> str | None:
    """Why the kernel cannot read such a cache on any card; None if it can."""
    for method, width in ((layer.keys, key_dim), (layer.values, value_dim)):
        if method.family not in ("pack", "int8"):
            return f"it reads the pack formats and int8, not {method.name}"
        if width not in WIDTHS:
            return f"it takes heads of 64, 128 or 256, not {width}"
    return None


def is_aligned(kv: PagedKV) -> bool:
    """The kernel loads 16 bytes at a time."""
    pools = (kv.keys.pages, kv.values.pages)
    return not any(size % 16 for pages in pools for size in (pages.data_ptr(), *pages.stride()[:2]))


def sources() -> dict[str, str]:
    folder = files("kvpack.backends.cuda") / "source"
    return {path.name: path.read_text() for path in sorted(folder.iterdir(), key=lambda path: path.name)}


@cache
def compiled(variant: Variant) -> nvrtc.Binary:
    options = [f"--gpu-architecture=sm_{variant.capability}", "--std=c++17", "--ptxas-options=-v"]
    return nvrtc.compile_cubin(sources(), MAIN_SOURCE, [*options, "-default-device", *variant.macros()])
