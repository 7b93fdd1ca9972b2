"""Pack formats whose heads differ in bits: `pack5+4+3` names the widths, and `mix4` leaves them to a measurement."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn

from kvpack.methods.base import KVCacheQuantMethodBase
from kvpack.methods.builtin import PACK_METHODS, PackMethod
from kvpack.methods.pages import Side
from kvpack.methods.registry import register_name_pattern
from kvpack.plumbing.text import quoted

MAX_HEADS = 1024


class PackByHead(PackMethod):
    """A block is [1, bytes]: each head's ordinary page, end to end. `page_bytes` is only their mean, rounded up."""

    description = "The pack format, with a width for each KV head"
    head_bits: tuple[int, ...]

    def __init__(self, head_bits: Sequence[int]) -> None:
        self.head_bits = tuple(head_bits)
        self.bits = sum(head_bits) / len(head_bits)
        self.name = self.kernel_format = "pack" + "+".join(map(str, head_bits))

    def __hash__(self) -> int:
        return hash(self.head_bits)

    def block_shape(self, kv_heads: int, width: int, side: Side) -> tuple[int, int]:
        if kv_heads != len(self.head_bits):
            raise ValueError(
                f"{self.name} has widths for {len(self.head_bits)} KV heads, but the layer has {kv_heads}. "
                "Give one width for each head, or one for all, as in 'pack4'."
            )
        return 1, sum(PACK_METHODS[bits]().page_bytes(width, side) for bits in self.head_bits)

    def for_heads(self, heads: slice) -> KVCacheQuantMethodBase:
        return pack_method(self.head_bits[heads])


class Mix(PackMethod):
    """Has the page size of its bits, so that it can be planned. A measurement replaces it before a page is stored."""

    description = "This model's best pack width for each head, measured on first use"
    needs_measuring = True

    def __init__(self, bits: float) -> None:
        self.bits = bits
        self.name = self.kernel_format = f"mix{bits:g}"

    def codec(self) -> NoReturn:
        raise ValueError(
            f"{self.name} has no widths until a model has been measured. Call kvpack.enable(model, '{self.name}'), "
            "or name the widths, as in 'pack4' or 'pack5+4+3'."
        )


def pack_method(head_bits: Sequence[int]) -> PackMethod:
    """The plain format if all heads agree, so that the same bytes have one name."""
    return PACK_METHODS[head_bits[0]]() if len(set(head_bits)) == 1 else PackByHead(head_bits)


@register_name_pattern(r"pack[0-9]*\+.*")
def _parse_widths(name: str) -> PackMethod:
    widths = name.removeprefix("pack").split("+")
    if len(widths) > MAX_HEADS:
        raise ValueError(f"The format {quoted(name)} has {len(widths)} widths, past the limit of {MAX_HEADS} KV heads.")
    if unknown := [width for width in widths if width not in map(str, PACK_METHODS)]:
        raise ValueError(
            f"The format {quoted(name)} gives a head {quoted(unknown[0])} bits. "
            f"Each width must be one of {list(PACK_METHODS)}, as in 'pack5+4+3'."
        )
    return pack_method([int(width) for width in widths])


@register_name_pattern(r"mix_?[0-9]+(\.[0-9]+)?")
def _parse_mix(name: str) -> Mix:
    bits = float(name.removeprefix("mix").removeprefix("_"))
    if not min(PACK_METHODS) <= bits <= max(PACK_METHODS) or bits != round(bits, 3):
        raise ValueError(
            f"The format {quoted(name)} asks for {bits:.10g} bits per value. A mix has from {min(PACK_METHODS)} to "
            f"{max(PACK_METHODS)}, with up to three decimals, as in 'mix4' or 'mix3.5'."
        )
    return Mix(bits)
