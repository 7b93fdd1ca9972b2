"""From pages and exact rows back to plain rows in the model's dtype, for torch's attention."""

import triton
import triton.language as tl

from kvpack.backends.triton.device.arguments import (
    PAGE,
    SINKS,
    Pool,
    Sequence,
    Statistics,
    exact_addresses,
    load_balance,
    load_rows,
    page_address,
    store_rows,
)
from kvpack.backends.triton.device.decode import decode_tile, head_gain, load_mean
from kvpack.backends.triton.device.lanes import in_natural_order
from kvpack.backends.triton.device.numbers import narrow, widen
from kvpack.backends.triton.device.rotation import unrotate


@triton.jit
def coded_rows(pool: Pool, sequence: Sequence, blocks: tl.tensor, origin: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """float32 [tokens, padded], and zero where not wanted. Pack rows are in the basis of the codes, less the mean."""
    tile: tl.constexpr = wanted.shape[0]
    page = page_address(pool, blocks, sequence, origin)
    levels, scales = decode_tile(page, origin % PAGE // tile * tile, wanted, pool.format)
    levels = in_natural_order(widen(levels), pool.format)
    rows = levels if pool.format.side == "keys" else tl.trans(levels)
    return tl.where(wanted[:, None], rows * head_gain(pool, sequence) * scales[:, None], 0.0)


@triton.jit
def unpack_tile(
    pool: Pool,
    statistics: Statistics,
    sequence: Sequence,
    blocks: tl.tensor,
    out: tl.tensor,
    origin: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    tile: tl.constexpr,
) -> None:
    positions = origin + tl.arange(0, tile)
    wanted = (positions >= first) & (positions < last)
    rows = tl.full((tile, pool.format.padded), 0.0, tl.float32)
    if origin < (sequence.sealed if pool.format.family == "pack" else last):
        rows = coded_rows(pool, sequence, blocks, origin, wanted)
        if pool.format.family == "pack":
            rows = unrotate(rows, pool.format)
            if pool.format.side == "keys":
                mean = load_mean(page_address(pool, blocks, sequence, origin), pool.format, 1)
                rows = rows * load_balance(statistics, sequence, pool.format) + mean
    if pool.format.family == "pack":
        exact = wanted & ((positions < SINKS) | (positions >= sequence.sealed))
        held = load_rows(exact_addresses(pool, sequence, positions), exact, pool.format)
        rows = tl.where(exact[:, None], widen(held), rows)
    addresses = out + (sequence.head * (last - first) + positions - first) * pool.format.width
    store_rows(addresses, narrow(rows, out.dtype.element_ty), wanted, pool.format)
