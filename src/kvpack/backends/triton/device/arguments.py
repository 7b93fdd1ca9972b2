"""The tuples that kernels take, and the addresses within them. Offsets that grow with a pool or a batch are 64-bit."""

from typing import NamedTuple

import triton
import triton.language as tl

from kvpack.backends import call
from kvpack.methods import pages

PAGE = tl.constexpr(pages.PAGE_TOKENS)
SINKS = tl.constexpr(pages.SINK_TOKENS)
RING = tl.constexpr(pages.RING_TOKENS)
SPAN_FIELDS = tl.constexpr(len(call.Span._fields))
TOKENS_FIELD = tl.constexpr(call.Span._fields.index("tokens"))
#: As `Format.bits`: each head has its own, so that one compiled kernel serves every mix.
BY_HEAD = tl.constexpr(0)


class Format(NamedTuple):
    """How one side is stored, and how this card multiplies it. A kernel is compiled for each value."""

    name: tl.constexpr
    family: tl.constexpr  # "float", "fp8", "int8", "fp4" or "pack"
    side: tl.constexpr
    bits: tl.constexpr
    width: tl.constexpr
    padded: tl.constexpr  # the width, rounded up to a power of two
    block: tl.constexpr  # channels that share a scale (fp4) or a Hadamard matrix (pack)
    operand: tl.constexpr  # the type that `tl.dot` is given
    precision: tl.constexpr  # its `input_precision`
    split_queries: tl.constexpr  # one operand is too coarse for the queries, so a second holds the rest
    reads_fp8: tl.constexpr  # in hardware
    writes_fp8: tl.constexpr
    transposed: tl.constexpr  # the tile is the left operand of `tl.dot`, and the queries or weights the right one


class Pool(NamedTuple):
    pages: tl.tensor  # bytes
    block_stride: tl.tensor
    head_stride: tl.tensor
    heads: tl.tensor  # int32 [kv_heads, 2] if the bits are BY_HEAD: each page's offset / 16 in a block, and its bits
    scale: tl.tensor
    exact: tl.tensor  # None unless the family is "pack"
    slot_stride: tl.tensor  # of the exact rows
    format: Format
    exact_format: Format  # of rows in the model's dtype
    latent: tl.constexpr  # as in `PagedKV`


class Page(NamedTuple):
    at: tl.tensor
    bits: tl.tensor


class Statistics(NamedTuple):
    """What pack keys are encoded with. Each tensor may be None."""

    balance: tl.tensor
    moment: tl.tensor
    frozen: tl.constexpr  # the balance and the shaping factors go by head, and not by slot and head


class Rows(NamedTuple):
    """A call's [batch, heads, tokens, width] tensor."""

    data: tl.tensor
    batch_stride: tl.tensor
    head_stride: tl.tensor
    token_stride: tl.tensor


class Sequence(NamedTuple):
    """A `Span`, as one KV head sees it."""

    head: tl.tensor
    slot: tl.tensor
    head_slot: tl.tensor  # slot * kv_heads + head
    start: tl.tensor
    length: tl.tensor
    sealed: tl.tensor
    seal_to: tl.tensor
    tokens: tl.tensor
    batch_row: tl.tensor
    first_token: tl.tensor  # within the batch row


@triton.jit
def load_sequence(spans: tl.tensor, index: tl.tensor, row_tokens: tl.tensor) -> Sequence:
    """In every kernel, the second axis of the grid is the KV head."""
    span = spans + index * SPAN_FIELDS
    head = tl.program_id(1).to(tl.int64)
    slot = tl.load(span).to(tl.int64)
    head_slot = slot * tl.num_programs(1) + head
    start, length, sealed, seal_to = tl.load(span + 1), tl.load(span + 2), tl.load(span + 3), tl.load(span + 4)
    offset, tokens = tl.load(span + 5), tl.load(span + 6)
    batch_row, first_token = (offset // row_tokens).to(tl.int64), (offset % row_tokens).to(tl.int64)
    return Sequence(head, slot, head_slot, start, length, sealed, seal_to, tokens, batch_row, first_token)


@triton.jit
def page_address(pool: Pool, blocks: tl.tensor, sequence: Sequence, position: tl.tensor) -> Page:
    """`blocks` is the sequence's row of the block table."""
    block = pool.pages + tl.load(blocks + tl.cast(position, tl.uint32) // PAGE).to(tl.int64) * pool.block_stride
    if pool.format.bits == BY_HEAD:
        entry = pool.heads + 2 * sequence.head
        return Page(block + tl.load(entry) * 16, tl.load(entry + 1))
    else:
        return Page(block + sequence.head * pool.head_stride, tl.full((), pool.format.bits, tl.int32))


@triton.jit
def load_balance(statistics: Statistics, sequence: Sequence, fmt: Format) -> tl.tensor:
    """[1, padded], with ones in the padding."""
    channels = tl.arange(0, fmt.padded)[None, :]
    row = sequence.head if statistics.frozen else sequence.head_slot
    return tl.load(statistics.balance + row * fmt.width + channels, channels < fmt.width, 1.0)


@triton.jit
def row_addresses(rows: Rows, sequence: Sequence, head: tl.tensor, token: tl.tensor) -> tl.tensor:
    first = rows.data + sequence.batch_row * rows.batch_stride
    return first + head * rows.head_stride + (sequence.first_token + token) * rows.token_stride


@triton.jit
def exact_addresses(pool: Pool, sequence: Sequence, positions: tl.tensor) -> tl.tensor:
    row = tl.where(positions < SINKS, positions, positions % RING + SINKS)
    return pool.exact + sequence.slot * pool.slot_stride + (sequence.head * (SINKS + RING) + row) * pool.format.width


@triton.jit
def load_rows(addresses: tl.tensor, wanted: tl.tensor, fmt: Format) -> tl.tensor:
    """[rows, padded] in the type that they have in memory, and zero where not wanted."""
    channels = tl.arange(0, fmt.padded)[None, :]
    return tl.load(addresses[:, None] + channels, wanted[:, None] & (channels < fmt.width), 0.0)


@triton.jit
def store_rows(addresses: tl.tensor, rows: tl.tensor, wanted: tl.tensor, fmt: Format) -> None:
    channels = tl.arange(0, fmt.padded)[None, :]
    tl.store(addresses[:, None] + channels, rows, wanted[:, None] & (channels < fmt.width))
