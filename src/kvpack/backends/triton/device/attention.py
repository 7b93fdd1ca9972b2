"""The two halves of attention for one tile of queries, and the workspace between them.

`attend_split` writes a partial result for one split of the pages. `finish_tile` merges those with the exact rows, the
new chunk and the sinks. The workspace is float32 [batch * tokens, query heads, splits, value width + 4]: an output in
the basis of the value codes, and then its log-sum-exp in bits. The CUDA kernel writes the same. For a latent, the
output is as wide as the latent, and in the model's basis.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from kvpack.backends.triton.device.arguments import (
    Format,
    Pool,
    Rows,
    Sequence,
    Statistics,
    load_rows,
    row_addresses,
    store_rows,
)
from kvpack.backends.triton.device.latent import sweep_latent_pages, sweep_latent_rest
from kvpack.backends.triton.device.numbers import narrow, widen
from kvpack.backends.triton.device.queries import QueryTile, Reach, paged_range, query_tile
from kvpack.backends.triton.device.rotation import unrotate
from kvpack.backends.triton.device.softmax import LOG2_E, Partial, merge, merge_all
from kvpack.backends.triton.device.sweep import Reader, sweep_chunk, sweep_exact_rows, sweep_pages

#: Numbers after each output in the workspace. One would do, but four keep the outputs aligned.
TRAILER = tl.constexpr(4)


class Task(NamedTuple):
    """Attention for one sequence and KV head. The pools stay outside, as a variable cannot hold their constants."""

    q: Rows
    sequence: Sequence
    blocks: tl.tensor
    workspace: tl.tensor
    scale: tl.tensor
    softcap: tl.tensor
    row_tokens: tl.tensor
    group: tl.tensor
    splits: tl.tensor
    reach: Reach


@triton.constexpr_function
def _splits_at_once(numbers: int) -> int:
    return min(max(8192 // numbers, 1), 8)


@triton.jit
def attend_split(
    task: Task,
    keys: Pool,
    values: Pool,
    statistics: Statistics,
    first_row: tl.tensor,
    split: tl.tensor,
    rows: tl.constexpr,
    tile: tl.constexpr,
    least_share: tl.constexpr,
    stages: tl.constexpr,
) -> None:
    first, last, share = paged_range(keys, values, task.sequence, task.reach, task.splits, least_share)
    if split < _used_splits(first, last, share, least_share):
        queries = query_tile(task.sequence, first_row, task.group, task.reach, rows)
        origin = first // least_share * least_share + split * share
        first = tl.maximum(tl.maximum(first, origin), queries.first)
        last = tl.minimum(origin + tl.minimum(last - origin, share), queries.last)
        last = tl.where(last > first, last, 0)
        reader = _reader(task, queries, keys.format)
        output: tl.constexpr = keys.format if keys.latent else values.format
        if keys.latent:
            rotary = _query_part(task, queries, keys.format.width, values.format)
            partial = sweep_latent_pages(reader, rotary, keys, values, statistics, first, last, tile)
        else:
            partial = sweep_pages(reader, keys, values, statistics, first, last, tile, stages)
        places = _partial_rows(task, queries, output) + split * (output.width + TRAILER)
        store_rows(places, partial.out, queries.real, output)
        tl.store(places + output.width, partial.lse, queries.real)


@triton.jit
def finish_tile(
    task: Task,
    keys: Pool,
    values: Pool,
    k: Rows,
    v: Rows,
    out: Rows,
    sinks: tl.tensor,
    has_chunk: tl.tensor,
    has_sinks: tl.tensor,
    first_row: tl.tensor,
    rows: tl.constexpr,
    tile: tl.constexpr,
    least_share: tl.constexpr,
) -> tuple[QueryTile, tl.tensor]:
    """Returns the queries and their natural log-sum-exps."""
    queries = query_tile(task.sequence, first_row, task.group, task.reach, rows)
    sink = tl.load(sinks + queries.head, queries.real & (has_sinks != 0), -float("inf"))
    output: tl.constexpr = keys.format if keys.latent else values.format
    result = Partial(tl.full((rows, output.padded), 0.0, tl.float32), sink * LOG2_E)

    first, last, share = paged_range(keys, values, task.sequence, task.reach, task.splits, least_share)
    used = _used_splits(first, last, share, least_share)
    result = _merge_splits(result, _partial_rows(task, queries, output), used, queries.real, output)
    if values.format.family == "pack" and not keys.latent:
        result = Partial(unrotate(result.out, values.format), result.lse)

    reader = _reader(task, queries, keys.format)
    if keys.latent:
        rotary = _query_part(task, queries, keys.format.width, values.format)
        end = task.sequence.length + has_chunk * task.sequence.tokens
        result = merge(result, sweep_latent_rest(reader, rotary, keys, values, k, v, end, tile))
    else:
        if keys.format.family == "pack" or values.format.family == "pack":
            result = merge(result, sweep_exact_rows(reader, keys, values, tile))
        if has_chunk:
            result = merge(result, sweep_chunk(reader, k, v, keys.exact_format, values.exact_format, tile))

    addresses = row_addresses(out, task.sequence, queries.head, queries.token)
    store_rows(addresses, narrow(result.out, out.data.dtype.element_ty), queries.real, output)
    return queries, result.lse / LOG2_E


@triton.jit
def _reader(task: Task, queries: QueryTile, fmt: Format) -> Reader:
    return Reader(task.sequence, task.blocks, queries, _query_part(task, queries, 0, fmt), task.scale, task.softcap)


@triton.jit
def _query_part(task: Task, queries: QueryTile, first: tl.constexpr, fmt: Format) -> tl.tensor:
    addresses = row_addresses(task.q, task.sequence, queries.head, queries.token)
    return widen(load_rows(addresses + first, queries.real, fmt))


@triton.jit
def _used_splits(first: tl.tensor, last: tl.tensor, share: tl.tensor, least: tl.constexpr) -> tl.tensor:
    return tl.where(last > first, (last - first // least * least - 1) // share + 1, 0)


@triton.jit
def _partial_rows(task: Task, queries: QueryTile, fmt: Format) -> tl.tensor:
    """The address of each query's first split."""
    token = task.sequence.batch_row * task.row_tokens + task.sequence.first_token + queries.token
    row = token * tl.num_programs(1) * task.group + queries.head
    return task.workspace + row * task.splits * (fmt.width + TRAILER)


@triton.jit
def _merge_splits(result: Partial, rows: tl.tensor, used: tl.tensor, real: tl.tensor, fmt: Format) -> Partial:
    """Several at a time, because each turn waits for memory."""
    count: tl.constexpr = _splits_at_once(real.shape[0] * fmt.padded)
    channels = tl.arange(0, fmt.padded)[None, None, :]
    for first in range(0, used, count):
        split = first + tl.arange(0, count)[:, None]
        places, wanted = rows[None, :] + split * (fmt.width + TRAILER), (split < used) & real[None, :]
        out = tl.load(places[:, :, None] + channels, wanted[:, :, None] & (channels < fmt.width), 0.0)
        result = merge(result, merge_all(Partial(out, tl.load(places + fmt.width, wanted, -float("inf")))))
    return result
