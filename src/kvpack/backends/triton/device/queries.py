"""Which queries a program serves and which tokens they see.

A sequence's queries for one KV head are rows in the order (token, head of the group), cut into tiles. So a decode step
reads each page once for the whole group, and a longer chunk once for each tile.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from kvpack.backends.triton.device.arguments import SINKS, SPAN_FIELDS, TOKENS_FIELD, Pool, Sequence

SEQUENCES_AT_ONCE = tl.constexpr(128)


class Reach(NamedTuple):
    """How far back queries see."""

    after_stored: tl.tensor  # 1 if they follow the stored tokens, and 0 if they are the last of those
    window: tl.tensor
    chunk: tl.tensor


class QueryTile(NamedTuple):
    head: tl.tensor  # [rows], among the query heads
    token: tl.tensor  # [rows], within the sequence's chunk
    real: tl.tensor  # [rows]: false for the rows that only fill the tile
    lowest: tl.tensor  # [rows]: each row sees the positions from this one to its own
    position: tl.tensor
    first: tl.tensor  # some row sees the positions in [first, last)
    last: tl.tensor


@triton.jit
def find_tile(
    spans: tl.tensor, sequences: tl.tensor, tiles_each: tl.tensor, group: tl.tensor, rows: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """This program's sequence, and its first row there, which may lie past the sequence's last.

    `tiles_each` is zero for a ragged list. Its grid covers the total, and each program counts its way to its own tile.
    """
    tile = tl.program_id(0)
    if tiles_each > 0:
        index = tile // tiles_each
        before = index * tiles_each
    else:
        index, before, counted = tile * 0, tile * 0, tile * 0
        for begin in range(0, sequences - 1, SEQUENCES_AT_ONCE):
            earlier = begin + tl.arange(0, SEQUENCES_AT_ONCE)
            listed = earlier < sequences - 1
            tiles = (tl.load(spans + earlier * SPAN_FIELDS + TOKENS_FIELD, listed, 0) * group + rows - 1) // rows
            passed = listed & (counted + tl.cumsum(tiles, 0) <= tile)
            index += tl.sum(passed.to(tl.int32))
            before += tl.sum(tl.where(passed, tiles, 0))
            counted += tl.sum(tiles)
    return index, (tile - before) * rows


@triton.jit
def query_tile(
    sequence: Sequence, first_row: tl.tensor, group: tl.tensor, reach: Reach, rows: tl.constexpr
) -> QueryTile:
    row = first_row + tl.arange(0, rows)
    origin, token = _first_position(sequence, reach), row // group
    first = tl.maximum(_lowest(reach, origin + first_row // group), sequence.start)
    last = origin + tl.minimum((first_row + rows - 1) // group + 1, sequence.tokens)
    head, position = sequence.head * group + row % group, origin + token
    return QueryTile(head, token, token < sequence.tokens, _lowest(reach, position), position, first, last)


@triton.jit
def paged_range(
    keys: Pool, values: Pool, sequence: Sequence, reach: Reach, splits: tl.tensor, least: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The positions in pages, keys and values both, that any of a sequence's queries sees, and how splits share them.

    Returns first, last and share: split i has the `share` positions from first // least * least + i * share on. A share
    is a multiple of `least`, so a short context leaves the later splits idle. The CUDA kernel has this rule too.
    """
    first = tl.maximum(_lowest(reach, _first_position(sequence, reach)), sequence.start)
    if keys.format.family == "pack" or values.format.family == "pack":
        first, last = tl.maximum(first, SINKS), sequence.sealed
    else:
        last = sequence.length
    return first, last, (tl.maximum(last - first // least * least - 1, 0) // least // splits + 1) * least


@triton.jit
def _first_position(sequence: Sequence, reach: Reach) -> tl.tensor:
    return sequence.length - (1 - reach.after_stored) * sequence.tokens


@triton.jit
def _lowest(reach: Reach, position: tl.tensor) -> tl.tensor:
    return tl.maximum(position - reach.window + 1, position // reach.chunk * reach.chunk)
