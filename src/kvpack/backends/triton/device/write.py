"""Stores a chunk's keys or values. Several programs, the writers, may share the work.

Each page belongs to one program. The first also has every page that draws on the ring, and refills the ring only after
it has sealed those, so no program reads what another writes.
"""

import triton
import triton.language as tl

from kvpack.backends.triton.device.arguments import (
    PAGE,
    RING,
    SINKS,
    Pool,
    Rows,
    Sequence,
    Statistics,
    exact_addresses,
    load_balance,
    load_rows,
    page_address,
    row_addresses,
    store_rows,
)
from kvpack.backends.triton.device.decode import after_codes, load_mean
from kvpack.backends.triton.device.encode import encode_tile
from kvpack.backends.triton.device.numbers import narrow
from kvpack.backends.triton.device.seal import page_mean, seal_tile, unencoded_rows


@triton.jit
def sealing(sequence: Sequence, when_full: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The positions that a pool with exact rows encodes in this write."""
    filled_from = tl.maximum(sequence.sealed, sequence.length // PAGE * PAGE)
    filled_to = (sequence.length + sequence.tokens) // PAGE * PAGE
    return tl.where(when_full != 0, filled_from, sequence.sealed), tl.where(when_full != 0, filled_to, sequence.seal_to)


@triton.jit
def write_side(
    pool: Pool,
    chunk: Rows,
    statistics: Statistics,
    shaping: tl.tensor,
    sequence: Sequence,
    blocks: tl.tensor,
    when_full: tl.tensor,
    writer: tl.tensor,
    writers: tl.tensor,
    tile: tl.constexpr,
) -> None:
    if pool.format.family == "pack":
        first, last = sealing(sequence, when_full)
    else:
        first, last = sequence.length, sequence.length + sequence.tokens
    first_page = first // PAGE
    end_page = tl.where(last > first, (last + PAGE - 1) // PAGE, first_page)
    pages_with_old_tokens = (sequence.length + PAGE - 1) // PAGE - first_page
    share = tl.maximum((end_page - first_page + writers - 1) // writers, pages_with_old_tokens)
    begin = first_page + writer * share
    start, stop = tl.maximum(begin * PAGE, first // tile * tile), tl.minimum(begin + share, end_page) * PAGE
    # Nothing is hoisted out of this loop: it would only be spilled.
    for origin in tl.range(start, stop, tile, disable_licm=True):
        _write_tile(pool, chunk, statistics, shaping, sequence, blocks, tl.cast(origin, tl.int32), first, tile)

    if pool.format.family == "pack":  # noqa: SIM102  (the outer test is made at compile time)
        if writer == 0:
            tl.debug_barrier()
            _refill_ring(pool, chunk, sequence, tile)


@triton.jit
def _write_tile(
    pool: Pool,
    chunk: Rows,
    statistics: Statistics,
    shaping: tl.tensor,
    sequence: Sequence,
    blocks: tl.tensor,
    origin: tl.tensor,
    first: tl.tensor,
    tile: tl.constexpr,
) -> None:
    """Tokens before `first` keep their bytes. Slots after the chunk are encoded as zeros, as the codecs do."""
    page, slot = page_address(pool, blocks, sequence, origin), (origin & PAGE - 1) // tile * tile
    if pool.format.family == "pack" and pool.format.side == "keys":
        channels = tl.arange(0, pool.format.padded)[None, :]
        if (slot == 0) & (origin >= first):
            mean = narrow(page_mean(pool, chunk, sequence, origin, tile), tl.float16)
            tl.store(after_codes(page, pool.format, tl.float16) + PAGE + channels, mean, channels < pool.format.width)
        tl.debug_barrier()  # each tile reads the mean back, since sealing has no registers to spare

    positions = origin + tl.arange(0, tile)
    rows = unencoded_rows(pool, chunk, sequence, positions)
    if pool.format.family == "pack":
        if pool.format.side == "keys":
            rows -= load_mean(page, pool.format, 1).to(tl.float32)
            rows /= load_balance(statistics, sequence, pool.format)
        rows = tl.where(positions[:, None] >= SINKS, rows, 0.0)
        seal_tile(page, slot, rows, positions >= first, shaping, pool.format)
    else:
        encode_tile(page, slot, rows, positions >= first, tl.load(pool.scale + sequence.head), pool.format)
    tl.debug_barrier()  # the next tile may share words with this one


@triton.jit
def _refill_ring(pool: Pool, chunk: Rows, sequence: Sequence, tile: tl.constexpr) -> None:
    first = tl.maximum(sequence.tokens - RING, 0)
    # New sinks that lie before the last 128 tokens take one more turn of the loop.
    extra = ((first > 0) & (sequence.length < SINKS)).to(tl.int32)
    for origin in range(first - extra * tile, sequence.tokens, tile):
        tokens = tl.where(origin < first, 0, origin) + tl.arange(0, tile)
        positions = sequence.length + tokens
        wanted = tl.where(origin < first, (positions < SINKS) & (tokens < first), tokens < sequence.tokens)
        rows = load_rows(row_addresses(chunk, sequence, sequence.head, tokens), wanted, pool.format)
        store_rows(exact_addresses(pool, sequence, positions), rows, wanted, pool.format)
