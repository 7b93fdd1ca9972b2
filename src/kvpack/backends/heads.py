"""Where each head's page lies in a block whose heads differ in bits, as both kinds of GPU kernel read it."""

from functools import cache
from itertools import accumulate

import torch
from torch import Tensor

from kvpack.backends.call import Pool
from kvpack.methods.builtin import PACK_METHODS
from kvpack.methods.pages import Side


def head_table(pool: Pool, side: Side) -> Tensor | None:
    """int32 [kv_heads, 2]: each page's offset / 16, and its bits. None if all heads are alike."""
    bits = pool.method.head_bits
    return None if bits is None else _table(bits, pool.width, side, pool.pages.device)


@cache
def _table(head_bits: tuple[int, ...], width: int, side: Side, device: torch.device) -> Tensor:
    sizes = [PACK_METHODS[bits]().page_bytes(width, side) // 16 for bits in head_bits]
    rows = zip(accumulate(sizes, initial=0), head_bits, strict=False)
    return torch.tensor(list(rows), dtype=torch.int32, device=device)
