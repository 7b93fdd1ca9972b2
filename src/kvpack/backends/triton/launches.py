"""Which kernels a call runs, with their grids and arguments. Only shapes decide, never the values of a tensor."""

from collections.abc import Callable
from itertools import groupby
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from kvpack.backends import call
from kvpack.backends.call import AttentionOptions, PagedKV
from kvpack.backends.heads import head_table
from kvpack.backends.triton.device import entries
from kvpack.backends.triton.device.arguments import BY_HEAD, Format, Pool, Rows, Statistics
from kvpack.backends.triton.device.attention import TRAILER
from kvpack.backends.triton.formats import format_of, transposed
from kvpack.backends.triton.tuning import Architecture, Tiling, code_tiling, query_rows, resident_programs, tiling
from kvpack.methods import LayerFormat
from kvpack.methods.pages import PAGE_TOKENS, Side, pages_for

# Contexts are split until the programs fill the card this many times, so that long sequences even out with short ones.
WAVES = 2
WRITERS_PER_PROCESSOR = 4
MAX_SPLITS = 128
UNLIMITED = 2**31 - 1
# One program serves all of a sequence's tokens in a step of at most so many, and stores them too.
DECODE_TOKENS = 8


class Card(NamedTuple):
    architecture: Architecture
    processors: int
    capability: int | None = None  # of an NVIDIA card: 90 for sm_90


class Tensors(NamedTuple):
    """What changes between calls of one shape."""

    q: Any = None
    k: Any = None
    v: Any = None
    out: Any = None
    lse: Any = None
    sinks: Any = None
    workspace: Any = None
    shaping: Any = None


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, int, int]
    leading: Callable[[Tensors], tuple[Any, ...]]  # the arguments that change
    fixed: tuple[Any, ...]
    options: dict[str, Any]

    def arguments(self, tensors: Tensors) -> tuple[Any, ...]:
        return self.leading(tensors) + self.fixed


def decode_tokens(batch: int, tokens: int, sequences: int) -> int | None:
    """About how many tokens each sequence has, or None if one of them may have a long chunk."""
    if tokens <= DECODE_TOKENS or batch * tokens <= sequences:
        return max(_divide_up(batch * tokens, max(sequences, batch, 1)), 1)
    return None


def decode_kinds(card: Card, kv: PagedKV, dtype: torch.dtype, group: int) -> list[range]:
    """The results of `decode_tokens`, by the height of their tile of queries. Each height is compiled apart."""
    pools = pools_of(card, kv, dtype)
    runs = groupby(range(1, DECODE_TOKENS + 1), lambda tokens: _query_tiling(card, *pools, tokens * group)[0])
    return [range(counts[0], counts[-1] + 1) for counts in (list(run) for _, run in runs)]


class Attention:
    """The launches that attend for calls of one shape."""

    def __init__(self, card: Card, kv: PagedKV, like: Tensors, options: AttentionOptions, after_stored: bool) -> None:
        self.card, self.kv, self.like = card, kv, like
        self.keys, self.values = pools_of(card, kv, like.q.dtype)
        batch, heads, self.tokens, _ = like.q.shape
        self.sequences, self.kv_heads = len(kv.sequences), kv.keys.kv_heads
        self.group = heads // self.kv_heads
        count = decode_tokens(batch, self.tokens, self.sequences)
        self.is_decode = count is not None
        # Chunks all take the highest tile, so that a server meets no new kernel after its start.
        self.queries = UNLIMITED if count is None else count * self.group
        self.rows, self.finishing = _query_tiling(card, self.keys, self.values, self.queries)
        self.paged = self.finishing if kv.latent else _page_tiling(card, self.keys, self.values, self.rows)
        self.tiles_each = _divide_up(self.tokens * self.group, self.rows)
        self.tiles = self.sequences * self.tiles_each
        if (ragged := batch * self.tokens * self.group // self.rows + self.sequences) < self.tiles:
            self.tiles, self.tiles_each = ragged, 0

        self.scale, self.softcap = float(options.scale_for(like.q.shape[3])), float(options.softcap or 0)
        self.window, self.chunk = (min(int(each or UNLIMITED), UNLIMITED) for each in (options.window, options.chunk))
        self.after_stored = after_stored

    def splits_for(self, programs: int, resident: int) -> int:
        """For so many programs in each split, of which a processor holds `resident` at once.

        The lengths are on the device, so the block table's width stands in for them.
        """
        wanted, least_share = WAVES * self.card.processors * resident // programs, self.card.architecture.least_share
        longest = min(self.kv.block_table.shape[1] * PAGE_TOKENS, min(self.window, self.chunk) + least_share)
        return max(min(wanted, _divide_up(longest, least_share), MAX_SPLITS), 1)

    def own_splits(self) -> int:
        keys, values = self.kv.keys, self.kv.values
        page_bytes = keys.method.page_bytes(keys.width, "keys") + values.method.page_bytes(values.width, "values")
        resident = resident_programs(self.card.architecture, self.paged, page_bytes)
        programs = _divide_up(self.queries, self.rows) * self.sequences if self.is_decode else self.tiles
        return self.splits_for(programs * self.kv_heads, resident)

    def workspace_size(self, splits: int) -> int:
        return self.like.q.shape[:3].numel() * splits * (self.like.out.shape[3] + TRAILER.value)

    def attend_pages(self, splits: int) -> Launch:
        paged, q = self.paged, _rows_like(self.like.q)
        pools = [self.keys, self.values]
        if paged.transposed:
            pools = [pool._replace(format=transposed(pool.format)) for pool in pools]
        sizes = (self.rows, paged.tile, self.card.architecture.least_share, paged.stages)
        return Launch(
            entries.attend_pages,
            (self.tiles, self.kv_heads, splits),
            lambda given: (q(given.q), given.workspace),
            (*pools, _statistics_of(self.kv), *self._shared(splits), self.sequences, self.tiles_each, *sizes),
            {"num_warps": paged.warps, "num_stages": paged.stages, **_register_limit(self.card)},
        )

    def finish_attention(self, splits: int) -> Launch:
        # What is absent gets a stand-in of the same type and a flag, so that one compiled kernel serves every call.
        like, leading = self.like, self._finishing_tensors()
        flags = [int(each is not None) for each in (like.k, like.sinks, like.lse)]
        sizes = (self.rows, self.finishing.tile, self.card.architecture.least_share)
        return Launch(
            entries.finish_attention,
            (self.tiles, self.kv_heads, 1),
            lambda given: (*leading(given), given.workspace if given.lse is None else given.lse),
            (self.keys, self.values, *self._shared(splits), self.sequences, self.tiles_each, *flags, *sizes),
            {"num_warps": self.finishing.warps, "num_stages": 1, **_register_limit(self.card)},
        )

    def rest_of_step(self, splits: int) -> list[Launch]:
        """What follows the sweep of the pages in a call that also stores its chunk."""
        if self.is_decode and not self.kv.latent:  # a latent has too many queries for one program
            return [self._finish_step(splits)]
        return [self.finish_attention(splits), *store_launches(self.card, self.kv, self.like)]

    def _finish_step(self, splits: int) -> Launch:
        leading, flags = self._finishing_tensors(), (int(self.like.sinks is not None), int(self.kv.encodes_when_full))
        sizes = (self.rows, self.finishing.tile, self.card.architecture.least_share)
        writes = (*(_write_tile(self.card, pool.format) for pool in (self.keys, self.values)), _square(self.keys))
        return Launch(
            entries.finish_step,
            (self.sequences, self.kv_heads, 1),
            lambda given: (*leading(given), given.shaping),
            (self.keys, self.values, _statistics_of(self.kv), *self._shared(splits), *flags, *sizes, *writes),
            _write_options(self.card),
        )

    def _shared(self, splits: int) -> tuple[Any, ...]:
        table, reach = self.kv.block_table, (int(self.after_stored), self.window, self.chunk)
        sizes = (table.stride(0), self.tokens, self.group, splits)
        return self.kv.sequences, table, self.scale, self.softcap, *sizes, *reach

    def _finishing_tensors(self) -> Callable[[Tensors], tuple[Any, ...]]:
        like = self.like
        q, k, v, out = (_rows_like(like.q if each is None else each) for each in (like.q, like.k, like.v, like.out))

        def leading(given: Tensors) -> tuple[Any, ...]:
            keys, values = (given.q, given.q) if given.k is None else (given.k, given.v)
            sinks = given.workspace if given.sinks is None else given.sinks
            return q(given.q), k(keys), v(values), out(given.out), given.workspace, sinks

        return leading


def store_launches(card: Card, kv: PagedKV, like: Tensors) -> list[Launch]:
    _, kv_heads, tokens, key_width = like.k.shape
    spans, table, when_full = kv.sequences, kv.block_table, int(kv.encodes_when_full)
    (keys, values), statistics = pools_of(card, kv, like.k.dtype), _statistics_of(kv)
    key_tile, value_tile = (_write_tile(card, pool.format) for pool in (keys, values))
    k, v, launches = _rows_like(like.k), _rows_like(like.v), []

    def launch(kernel: Any, parts: int, leading: Callable[[Tensors], tuple[Any, ...]], *fixed: Any) -> None:
        launches.append(Launch(kernel, (len(spans), kv_heads, parts), leading, fixed, _write_options(card)))

    if statistics.moment is not None and like.q is not None:
        q, square = _rows_like(like.q), _square(keys)
        fixed = (keys, statistics.moment, spans, tokens, like.q.shape[1] // kv_heads, square)
        launch(entries.observe_queries, _divide_up(key_width, square) ** 2, lambda given: (q(given.q),), *fixed)
    if statistics.balance is not None and kv.frozen is None:
        sizes = (tokens, when_full, key_tile)
        launch(entries.prepare_sealing, 1, lambda given: (k(given.k), given.shaping), keys, statistics, spans, *sizes)
    writers = min(pages_for(tokens), _divide_up(card.processors * WRITERS_PER_PROCESSOR, len(spans) * kv_heads))
    rest = (keys, values, statistics, spans, table, table.stride(0), tokens, when_full, key_tile, value_tile)
    launch(entries.write_chunk, 2 * writers, lambda given: (k(given.k), v(given.v), given.shaping), *rest)
    return launches


def unpack_launch(card: Card, kv: PagedKV, dtype: torch.dtype, index: int, first: int, last: int) -> Launch:
    keys, values = pools_of(card, kv, dtype)
    padded = max(keys.format.padded.value, values.format.padded.value)
    tile = min(max(card.architecture.write_elements // padded, 16), PAGE_TOKENS)
    table = kv.block_table
    return Launch(
        entries.unpack_rows,
        (_divide_up(last, tile) - first // tile, kv.keys.kv_heads, 1),
        lambda given: (given.k, given.v),
        (keys, values, _statistics_of(kv), kv.sequences, table, table.stride(0), index, first, last, tile),
        {"num_warps": 4, "num_stages": 1, **_register_limit(card)},
    )


def pools_of(card: Card, kv: PagedKV, dtype: torch.dtype) -> tuple[Pool, Pool]:
    plain = LayerFormat.parse(str(dtype).removeprefix("torch.")).keys

    def convert(pool: call.Pool, side: Side) -> Pool:
        paged = format_of(pool.method, side, pool.width, dtype, card.architecture, paged=True)
        unpacked = format_of(plain, side, pool.width, dtype, card.architecture, paged=False)
        pages = _of_any_size(pool.pages), pool.pages.stride(0), pool.pages.stride(1)
        exact, stride = (None, None) if pool.exact is None else (_of_any_size(pool.exact), pool.exact.stride(0))
        return Pool(*pages, head_table(pool, side), pool.scale, exact, stride, paged, unpacked, tl.constexpr(kv.latent))

    return convert(kv.keys, "keys"), convert(kv.values, "values")


def _statistics_of(kv: PagedKV) -> Statistics:
    if kv.frozen is not None:
        return Statistics(kv.frozen.balance, None, tl.constexpr(True))
    return Statistics(kv.balance, kv.moment, tl.constexpr(False))


def _of_any_size(memory: Tensor) -> Any:
    """For AMD cards Triton compiles other code if a tensor has under 2 GiB, so a check would miss what servers run."""
    view: Any = memory.detach()
    view.ptr_range = lambda: 2**63
    return view


def _query_tiling(card: Card, keys: Pool, values: Pool, queries: int) -> tuple[int, Tiling]:
    """The height of a tile of queries, and how it sweeps rows that are not codes."""
    padded = max(keys.format.padded.value, values.format.padded.value)
    wide = _is_wide(keys.format, values.format, keys.exact_format)
    rows = query_rows(card.architecture, queries, padded, wide)
    plain = tiling(card.architecture, rows, padded, wide)
    # With 8 warps, a latent's sums take 32 registers of each thread.
    return rows, plain._replace(stages=1, warps=8 if padded > 128 else 4) if keys.latent.value else plain


def _page_tiling(card: Card, keys: Pool, values: Pool, rows: int) -> Tiling:
    padded, wide = max(keys.format.padded.value, values.format.padded.value), _is_wide(keys.format, values.format)
    if wide or any(pool.format.family.value in ("float", "fp8") for pool in (keys, values)):
        return tiling(card.architecture, rows, padded, wide)
    if BY_HEAD.value in (keys.format.bits.value, values.format.bits.value):
        return tiling(card.architecture, rows, padded, wide)._replace(stages=1)  # Triton buffers no load in a branch
    crowded = keys.format.split_queries.value or "fp4" in (keys.format.family.value, values.format.family.value)
    return code_tiling(card.architecture, rows, padded, crowded)


def _rows_like(like: Tensor) -> Callable[[Tensor], Rows]:
    # torch gives an axis of size one any stride, and an odd one would cost the kernel its wide loads.
    strides = [like.stride(axis) if like.shape[axis] > 1 else 0 for axis in range(3)]
    return lambda tensor: Rows(tensor, *strides)


def _register_limit(card: Card) -> dict[str, int]:
    return {"maxnreg": limit} if (limit := card.architecture.register_limit) else {}


def _write_options(card: Card) -> dict[str, Any]:
    # A fused multiply-add rounds once where the codecs round twice.
    warps = card.architecture.write_warps
    return {"num_warps": warps, "num_stages": 1, "enable_fp_fusion": False, **_register_limit(card)}


def _is_wide(*formats: Format) -> bool:
    return any(fmt.operand.value == tl.float32 for fmt in formats)


def _write_tile(card: Card, fmt: Format) -> int:
    if fmt.family.value == "pack" and fmt.side.value == "keys":  # a thread for each token and candidate
        room = card.architecture.shaped_elements // (2 if fmt.padded.value > 256 else 1)  # the rest is the factors'
        return min(max(room // fmt.padded.value, 2), 32 if fmt.padded.value > 64 else 16)  # more would spill
    # With 16 channels left over, the two halves of a page can share words, so they must not be written at once.
    most = PAGE_TOKENS // 2 if fmt.width.value % 32 else PAGE_TOKENS
    return min(max(card.architecture.write_elements // fmt.padded.value, 4), most)


def _square(keys: Pool) -> int:
    """The side of a tile of the moment."""
    return min(keys.format.padded.value, 64)


def _divide_up(total: int, size: int) -> int:
    return -(-total // size)
