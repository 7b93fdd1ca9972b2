"""The sweeps of MLA's absorbed attention. A tile is decoded once, and serves as keys and values.

`keys` holds the latents and `values` the rotary parts. The reader has the queries' latent part, and `rotary` the rest.
"""

import triton
import triton.language as tl

from kvpack.backends.triton.device.arguments import SINKS, Pool, Rows, Statistics, load_balance, page_address
from kvpack.backends.triton.device.decode import load_mean
from kvpack.backends.triton.device.rotation import rotate, unrotate
from kvpack.backends.triton.device.seal import unencoded_rows
from kvpack.backends.triton.device.softmax import (
    Partial,
    Running,
    accumulate,
    as_operands,
    begin,
    normalize,
    score,
)
from kvpack.backends.triton.device.sweep import Reader, restrict
from kvpack.backends.triton.device.unpack import coded_rows


@triton.jit
def sweep_latent_pages(
    reader: Reader,
    rotary: tl.tensor,
    keys: Pool,
    values: Pool,
    statistics: Statistics,
    first: tl.tensor,
    last: tl.tensor,
    tile: tl.constexpr,
) -> Partial:
    sequence, q = reader.sequence, reader.q
    if keys.format.family == "pack":
        balance = load_balance(statistics, sequence, keys.format)
        q = rotate(q * balance, keys.format)
    if values.format.family == "pack":
        rotary = rotate(rotary, values.format)
    operands = as_operands(q, reader.scale, keys.exact_format), as_operands(rotary, reader.scale, values.exact_format)
    running = begin(q.shape[0], tile, keys.exact_format)
    for index in range(first // tile, (last + tile - 1) // tile):
        origin = tl.cast(index * tile, tl.int32)
        positions = origin + tl.arange(0, tile)
        wanted = (positions >= first) & (positions < last)
        latents = coded_rows(keys, sequence, reader.blocks, origin, wanted)
        if keys.format.family == "pack":
            mean = load_mean(page_address(keys, reader.blocks, sequence, origin), keys.format, 1)
            latents += rotate(mean.to(tl.float32) / balance, keys.format)
        parts = coded_rows(values, sequence, reader.blocks, origin, wanted)
        running = _add_rows(running, reader, operands, keys, values, latents, parts, positions, wanted)
    result = normalize(running, 1.0, keys.exact_format)
    if keys.format.family == "pack":
        result = Partial(unrotate(result.out, keys.format) * balance, result.lse)
    return result


@triton.jit
def sweep_latent_rest(
    reader: Reader, rotary: tl.tensor, keys: Pool, values: Pool, k: Rows, v: Rows, end: tl.tensor, tile: tl.constexpr
) -> Partial:
    """The sinks, the unsealed tokens and the chunk, as far as `end`."""
    sequence, first, last = reader.sequence, reader.queries.first, tl.minimum(reader.queries.last, end)
    exact: tl.constexpr = keys.format.family == "pack" or values.format.family == "pack"
    paged_from, paged_to = SINKS if exact else 0, sequence.sealed if exact else sequence.length
    q = reader.q
    operands = as_operands(q, reader.scale, keys.exact_format), as_operands(rotary, reader.scale, values.exact_format)
    running = begin(q.shape[0], tile, keys.exact_format)
    begin_at = tl.maximum(first, paged_to) // tile
    # Sinks that lie before the first of those tiles take one more turn of the loop.
    extra = ((first < paged_from) & (begin_at > 0)).to(tl.int32)
    for turn in range(begin_at - extra, tl.maximum((last + tile - 1) // tile, begin_at)):
        origin = tl.where(turn < begin_at, 0, turn * tile)
        positions = origin + tl.arange(0, tile)
        wanted = (positions >= first) & (positions < last) & ((positions < paged_from) | (positions >= paged_to))
        latents = _recent_rows(reader, keys, k, origin, wanted, exact)
        parts = _recent_rows(reader, values, v, origin, wanted, exact)
        running = _add_rows(running, reader, operands, keys, values, latents, parts, positions, wanted)
    return normalize(running, 1.0, keys.exact_format)


@triton.jit
def _recent_rows(
    reader: Reader, pool: Pool, chunk: Rows, origin: tl.tensor, wanted: tl.tensor, exact: tl.constexpr
) -> tl.tensor:
    """In a mixed pair, the side without exact rows reads those tokens from its pages."""
    sequence, positions = reader.sequence, origin + tl.arange(0, wanted.shape[0])
    rows = tl.where(wanted[:, None], unencoded_rows(pool, chunk, sequence, positions), 0.0)
    if exact and pool.format.family != "pack":  # noqa: SIM102  (the outer test is made at compile time)
        if origin < sequence.length:
            rows += coded_rows(pool, sequence, reader.blocks, origin, wanted & (positions < sequence.length))
    return rows


@triton.jit
def _add_rows(
    running: Running,
    reader: Reader,
    operands: tl.tuple,
    keys: Pool,
    values: Pool,
    latents: tl.tensor,
    parts: tl.tensor,
    positions: tl.tensor,
    wanted: tl.tensor,
) -> Running:
    tile = latents.to(keys.exact_format.operand)
    scores = score(operands[0], tile, None, keys.exact_format)
    scores += score(operands[1], parts.to(values.exact_format.operand), None, values.exact_format)
    return accumulate(running, restrict(reader, scores, positions, wanted), tl.trans(tile), None, keys.exact_format)
