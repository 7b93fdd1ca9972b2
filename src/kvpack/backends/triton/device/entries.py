"""The kernels. The second axis of every grid is the KV head.

No two programs write the same address, and none reads what another program of its launch writes.
"""

import triton
import triton.language as tl

from kvpack.backends.triton.device.arguments import Format, Pool, Rows, Statistics, load_sequence
from kvpack.backends.triton.device.attention import Task, attend_split, finish_tile
from kvpack.backends.triton.device.queries import Reach, find_tile
from kvpack.backends.triton.device.statistics import observe, prepare_keys
from kvpack.backends.triton.device.unpack import unpack_tile
from kvpack.backends.triton.device.write import sealing, write_side

# Triton would compile again whenever one of these became 1 or a multiple of 16, be it a number or an address.
SIZES = [
    *("spans", "table", "sinks", "lse"),
    *("table_stride", "sequences", "row_tokens", "group", "tiles_each", "splits", "after_stored", "window", "chunk"),
    *("has_chunk", "has_sinks", "has_lse", "when_full", "index", "first", "last"),
]


@triton.jit
def _shaping_of(shaping: tl.tensor, statistics: Statistics, fmt: Format) -> tl.tensor:
    """Running factors are scratch memory, [sequences, KV heads, width, width]."""
    head = tl.program_id(1).to(tl.int64)
    if not statistics.frozen:
        head += tl.program_id(0).to(tl.int64) * tl.num_programs(1)
    return shaping + head * (fmt.width * fmt.width)


@triton.jit(do_not_specialize=SIZES)
def attend_pages(
    q: Rows,
    workspace: tl.tensor,
    keys: Pool,
    values: Pool,
    statistics: Statistics,
    spans: tl.tensor,
    table: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    table_stride: tl.tensor,
    row_tokens: tl.tensor,
    group: tl.tensor,
    splits: tl.tensor,
    after_stored: tl.tensor,
    window: tl.tensor,
    chunk: tl.tensor,
    sequences: tl.tensor,
    tiles_each: tl.tensor,
    rows: tl.constexpr,
    tile: tl.constexpr,
    least_share: tl.constexpr,
    stages: tl.constexpr,
) -> None:
    """The grid is (query tiles, KV heads, splits)."""
    index, first_row = find_tile(spans, sequences, tiles_each, group, rows)
    sequence, blocks = load_sequence(spans, index, row_tokens), table + index.to(tl.int64) * table_stride
    reach = Reach(after_stored, window, chunk)
    task = Task(q, sequence, blocks, workspace, scale, softcap, row_tokens, group, splits, reach)
    if first_row < sequence.tokens * group:
        attend_split(task, keys, values, statistics, first_row, tl.program_id(2), rows, tile, least_share, stages)


@triton.jit(do_not_specialize=SIZES)
def finish_attention(
    q: Rows,
    k: Rows,
    v: Rows,
    out: Rows,
    workspace: tl.tensor,
    sinks: tl.tensor,
    lse: tl.tensor,
    keys: Pool,
    values: Pool,
    spans: tl.tensor,
    table: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    table_stride: tl.tensor,
    row_tokens: tl.tensor,
    group: tl.tensor,
    splits: tl.tensor,
    after_stored: tl.tensor,
    window: tl.tensor,
    chunk: tl.tensor,
    sequences: tl.tensor,
    tiles_each: tl.tensor,
    has_chunk: tl.tensor,
    has_sinks: tl.tensor,
    has_lse: tl.tensor,
    rows: tl.constexpr,
    tile: tl.constexpr,
    least_share: tl.constexpr,
) -> None:
    """The grid is (query tiles, KV heads)."""
    index, first_row = find_tile(spans, sequences, tiles_each, group, rows)
    sequence, blocks = load_sequence(spans, index, row_tokens), table + index.to(tl.int64) * table_stride
    reach = Reach(after_stored, window, chunk)
    task = Task(q, sequence, blocks, workspace, scale, softcap, row_tokens, group, splits, reach)
    if first_row < sequence.tokens * group:
        queries, sums = finish_tile(
            task, keys, values, k, v, out, sinks, has_chunk, has_sinks, first_row, rows, tile, least_share
        )
        head_row = sequence.batch_row * tl.num_programs(1) * group + queries.head
        place = head_row * row_tokens + sequence.first_token + queries.token
        tl.store(lse + place, sums, queries.real & (has_lse != 0))


@triton.jit(do_not_specialize=SIZES)
def finish_step(
    q: Rows,
    k: Rows,
    v: Rows,
    out: Rows,
    workspace: tl.tensor,
    sinks: tl.tensor,
    shaping: tl.tensor,
    keys: Pool,
    values: Pool,
    statistics: Statistics,
    spans: tl.tensor,
    table: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    table_stride: tl.tensor,
    row_tokens: tl.tensor,
    group: tl.tensor,
    splits: tl.tensor,
    after_stored: tl.tensor,
    window: tl.tensor,
    chunk: tl.tensor,
    has_sinks: tl.tensor,
    when_full: tl.tensor,
    rows: tl.constexpr,
    tile: tl.constexpr,
    least_share: tl.constexpr,
    key_tile: tl.constexpr,
    value_tile: tl.constexpr,
    square: tl.constexpr,
) -> None:
    """All that the other kernels do after `attend_pages`, for a few tokens. The grid is (sequences, KV heads)."""
    index = tl.program_id(0)
    sequence, blocks = load_sequence(spans, index, row_tokens), table + index.to(tl.int64) * table_stride
    reach = Reach(after_stored, window, chunk)
    task = Task(q, sequence, blocks, workspace, scale, softcap, row_tokens, group, splits, reach)
    if sequence.tokens > 0:
        for first_row in range(0, sequence.tokens * group, rows):
            finish_tile(task, keys, values, k, v, out, sinks, True, has_sinks, first_row, rows, tile, least_share)
        if shaping is not None:
            shaping = _shaping_of(shaping, statistics, keys.format)
        if statistics.moment is not None:
            for part in range(((keys.format.width + square - 1) // square) ** 2):
                observe(q, keys, statistics.moment, sequence, group, part, square)
        tl.debug_barrier()
        # Each part reads the span again. Otherwise addresses that the parts share would be kept, and spilled.
        sequence = load_sequence(spans, index, row_tokens)
        if statistics.balance is not None and not statistics.frozen:
            first, last = sealing(sequence, when_full)
            if last > first:
                prepare_keys(keys, k, statistics, shaping, sequence, key_tile)
            tl.debug_barrier()
        # The keys come last, because sealing them has no registers to spare for what would follow.
        write_side(values, v, statistics, None, sequence, blocks, when_full, 0, 1, value_tile)
        sequence = load_sequence(spans, index, row_tokens)
        write_side(keys, k, statistics, shaping, sequence, blocks, when_full, 0, 1, key_tile)


@triton.jit(do_not_specialize=SIZES)
def observe_queries(
    q: Rows,
    keys: Pool,
    moment: tl.tensor,
    spans: tl.tensor,
    row_tokens: tl.tensor,
    group: tl.tensor,
    square: tl.constexpr,
) -> None:
    """The grid is (sequences, KV heads, squares of the moment)."""
    observe(q, keys, moment, load_sequence(spans, tl.program_id(0), row_tokens), group, tl.program_id(2), square)


@triton.jit(do_not_specialize=SIZES)
def prepare_sealing(
    k: Rows,
    shaping: tl.tensor,
    keys: Pool,
    statistics: Statistics,
    spans: tl.tensor,
    row_tokens: tl.tensor,
    when_full: tl.tensor,
    tile: tl.constexpr,
) -> None:
    """For running statistics. The grid is (sequences, KV heads)."""
    sequence = load_sequence(spans, tl.program_id(0), row_tokens)
    if shaping is not None:
        shaping = _shaping_of(shaping, statistics, keys.format)
    first, last = sealing(sequence, when_full)
    if (sequence.tokens > 0) & (last > first):
        prepare_keys(keys, k, statistics, shaping, sequence, tile)


@triton.jit(do_not_specialize=SIZES)
def write_chunk(
    k: Rows,
    v: Rows,
    shaping: tl.tensor,
    keys: Pool,
    values: Pool,
    statistics: Statistics,
    spans: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    row_tokens: tl.tensor,
    when_full: tl.tensor,
    key_tile: tl.constexpr,
    value_tile: tl.constexpr,
) -> None:
    """The grid is (sequences, KV heads, 2 * writers): even programs have the keys."""
    sequence = load_sequence(spans, tl.program_id(0), row_tokens)
    blocks = table + tl.program_id(0).to(tl.int64) * table_stride
    writer, writers = tl.program_id(2) // 2, tl.num_programs(2) // 2
    if shaping is not None:
        shaping = _shaping_of(shaping, statistics, keys.format)
    if sequence.tokens > 0:
        if tl.program_id(2) % 2 == 0:
            write_side(keys, k, statistics, shaping, sequence, blocks, when_full, writer, writers, key_tile)
        else:
            write_side(values, v, statistics, None, sequence, blocks, when_full, writer, writers, value_tile)


@triton.jit(do_not_specialize=SIZES)
def unpack_rows(
    k: tl.tensor,
    v: tl.tensor,
    keys: Pool,
    values: Pool,
    statistics: Statistics,
    spans: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    index: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    tile: tl.constexpr,
) -> None:
    """One sequence's tokens in [first, last) into dense [KV heads, tokens, width]. The grid is (tiles, KV heads)."""
    sequence, blocks = load_sequence(spans, index, 1), table + index.to(tl.int64) * table_stride
    origin = (first // tile + tl.program_id(0)) * tile
    unpack_tile(keys, statistics, sequence, blocks, k, origin, first, last, tile)
    unpack_tile(values, statistics, sequence, blocks, v, origin, first, last, tile)
