"""The one call shape that all backends share. Kernels own no memory and keep no state: the caller holds all of this.

Queries, new keys, new values and outputs are [batch, heads, tokens, width] with any strides but a dense last axis.
Sequences find their tokens in them by an offset into the flattened (batch, tokens) axes, so one call serves a plain
batch, a padded one, and a ragged list of requests in a batch of one. Tokens of no sequence are not read or written.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from kvpack.methods import KVCacheQuantMethodBase


class Span(NamedTuple):
    """One row of `PagedKV.sequences`. Positions count from the sequence's first unpadded token."""

    slot: int  # where its exact rows and statistics are
    start: int  # tokens before this one are gone or hidden
    length: int  # tokens stored before this call
    sealed: int  # a pool with exact rows holds the tokens before this one, and its ring the rest
    seal_to: int  # where `sealed` stands after a write: unchanged, or a page boundary within 128 of the new length
    offset: int  # its first token in this call's tensors: batch row * tokens + token
    tokens: int  # how many it has there, all in one batch row


@dataclass(frozen=True)
class Pool:
    """The keys or the values of one layer."""

    method: KVCacheQuantMethodBase
    width: int
    # uint8 [blocks, kv_heads, page_bytes]; the first two strides are free. If the heads differ in bits, this is
    # [blocks, 1, bytes], with their pages end to end.
    pages: Tensor
    scale: Tensor  # float32 [kv_heads]: the static scale, for the methods that have one
    # Model dtype [slots, kv_heads, 132, width], if the method has exact rows. Rows 0-3 are the sinks, which take
    # precedence over the first page, and the token at position p >= 4 is in row 4 + p % 128. On a CPU, the rows that no
    # token has reached may be missing, and those of a float32 model may be float16, as `page_io.narrowed` rounds.
    exact: Tensor | None = None

    @property
    def kv_heads(self) -> int:
        return len(self.scale)


class FrozenStatistics(NamedTuple):
    """What all sequences of a layer encode their keys with, when it was measured beforehand and never changes."""

    balance: Tensor  # float32 [kv_heads, width]
    # float32 [kv_heads, width, width]: the queries' moment in the basis of the codes, factored as U diag(d) U^T. Row k
    # has column k of U before its diagonal, and d[k] on it. A head whose first entry is 0 is not shaped.
    shaping: Tensor


@dataclass(frozen=True)
class PagedKV:
    keys: Pool
    values: Pool
    block_table: Tensor  # int32 [sequences, pages]: the block, in both pools, of each 64 tokens
    sequences: Tensor  # int32 [sequences, 7]: a Span each. The caller rewrites it, and the table, between calls.
    # If the key method has statistics. A balance of zeros is set when the sequence's first page is sealed, which then
    # needs 128 tokens. The moment is folded as in `codecs.statistics`, and grows with each write that sees queries.
    balance: Tensor | None = None  # float32 [slots, kv_heads, width]
    moment: Tensor | None = None  # float32 [slots, kv_heads, moment_size]
    layer: int = 0
    frozen: FrozenStatistics | None = None  # in place of `balance` and `moment`; no queries are observed
    # For engines that share a block as soon as it is full: a write encodes the pages that it fills, each once, and
    # ignores `seal_to`. Attention still reads the exact rows from `sealed` on.
    encodes_when_full: bool = False
    # MLA's absorbed form. There is one KV head, whose keys are the latent and whose values are the rotary part. Queries
    # are as wide as both together, a score is the sum over both pools, and the output is a sum of latents. Such a cache
    # has a balance but no moment: its rounding is not shaped, as it serves values too.
    latent: bool = False
    # float32 [slots, kv_heads, pages, width]: what each page of keys loses before it is encoded, for means that its own
    # float16 mean cannot hold. Only the torch backend reads it.
    key_offsets: Tensor | None = None


class AttentionOptions(NamedTuple):
    scale: float | None = None  # None is 1 / sqrt(key width)
    window: int | None = None  # a query sees this many tokens, itself included
    chunk: int | None = None  # a query sees only tokens with the same position // chunk
    softcap: float | None = None  # scores become softcap * tanh(score / softcap)
    sinks: Tensor | None = None  # float32 [query heads]: a logit that takes part in the softmax and has no value

    def scale_for(self, width: int) -> float:
        return width**-0.5 if self.scale is None else self.scale


class Kernels(Protocol):
    """A backend bound to one `PagedKV`. Attention is causal. `out` is float32 or has the queries' dtype.

    `selected` is int32 [batch, tokens, count]: for sparse attention, the only positions that each query sees, in any
    order and each at most once. Entries that are negative, or that the query could not see anyway, are skipped.
    """

    def attend(
        self,
        q: Tensor,
        out: Tensor,
        lse: Tensor | None,
        options: AttentionOptions,
        ahead: bool,
        selected: Tensor | None = None,
    ) -> None:
        """Attend to the stored tokens. The queries are the last of those or, if `ahead`, the tokens that follow them.

        `lse` is a dense float32 [batch, heads, tokens] for the natural log-sum-exp. A query that sees nothing gets
        zeros and -inf.
        """

    def store(self, k: Tensor, v: Tensor, q: Tensor | None) -> None:
        """Write a chunk after the stored tokens. `q` only feeds the statistics.

        A pool with exact rows first encodes the tokens from `sealed` to `seal_to`, out of its ring and the chunk. Then
        the chunk's last 128 tokens enter the ring. Any other pool encodes the whole chunk.
        """

    def step(
        self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, options: AttentionOptions, selected: Tensor | None = None
    ) -> None:
        """Attend to the stored tokens and to this exact chunk, then store the chunk."""


def spans_of(kv: PagedKV) -> list[Span]:
    return [Span(*row) for row in kv.sequences.tolist()]


def tokens_of(tensor: Tensor, span: Span) -> Tensor:
    """A view of one sequence's part of a call's tensor: [heads, span.tokens, ...]."""
    row, first = divmod(span.offset, tensor.shape[2])
    return tensor[row, :, first : first + span.tokens]
