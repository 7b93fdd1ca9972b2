"""What a check is about, and the small random caches that it runs on."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from kvpack.backends.call import FrozenStatistics, PagedKV, Pool, Span
from kvpack.codecs.statistics import moment_size
from kvpack.methods import KVCacheQuantMethodBase, LayerFormat
from kvpack.methods.by_head import pack_method
from kvpack.methods.pages import EXACT_ROWS, Side, pages_for, sealed_tokens

#: One kernel serves all mixes, so these two, with every width on each side, stand for all.
MIXES = {"keys": pack_method((2, 3, 4, 5, 6, 8)), "values": pack_method((4, 8, 6, 2, 5, 3))}
#: Stands for every call that is longer than a decode step.
PROMPT = 260

MaybeTensor = TypeVar("MaybeTensor", Tensor, None)


class Subject(NamedTuple):
    """All that decides which compiled kernels a call runs."""

    format: LayerFormat
    key_dim: int
    value_dim: int
    dtype: torch.dtype
    group: int = 4  # query heads for each KV head; 0 for a write that sees no queries
    tokens: int = 1  # for each sequence
    statistics: Literal["running", "frozen", "balance"] = "running"

    @classmethod
    def of(cls, kv: PagedKV, dtype: torch.dtype, group: int, tokens: int) -> "Subject":
        keys, values = (
            MIXES[side] if pool.method.head_bits else pool.method
            for side, pool in (("keys", kv.keys), ("values", kv.values))
        )
        subject = cls(LayerFormat(keys, values), kv.keys.width, kv.values.width, dtype, group, tokens)
        if kv.frozen is not None:
            return subject._replace(statistics="frozen")
        return subject._replace(statistics="balance") if keys.statistics and kv.moment is None else subject

    @property
    def kv_heads(self) -> int:
        return len(self.format.keys.head_bits or self.format.values.head_bits or range(2))

    def __str__(self) -> str:
        widths = f"{self.key_dim}" if self.key_dim == self.value_dim else f"{self.key_dim}/{self.value_dim}"
        call = "prompts" if self.tokens == PROMPT else f"steps of {self.tokens}"
        name = self.format.name.replace(MIXES["keys"].name, "mix").replace(MIXES["values"].name, "mix")
        statistics = "" if self.statistics == "running" else f", {self.statistics} statistics"
        calls = f"{call} in groups of {self.group}" if self.group else "writes"
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{name} with heads of {widths} in {dtype}{statistics}, {calls}"


def empty_cache(
    subject: Subject, sequences: int, tokens: int, device: torch.device, frozen: FrozenStatistics | None = None
) -> PagedKV:
    """Blocks run backwards, so that a kernel that ignores the table is found out."""
    heads, pages = subject.kv_heads, pages_for(tokens)

    def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=device)

    def pool(method: KVCacheQuantMethodBase, width: int, side: Side) -> Pool:
        blocks = zeros(sequences * pages, *method.block_shape(heads, width, side), dtype=torch.uint8)
        exact = zeros(sequences, heads, EXACT_ROWS, width, dtype=subject.dtype) if method.exact_rows else None
        return Pool(method, width, blocks, zeros(heads) + 0.75, exact)

    running = subject.format.keys.statistics and frozen is None
    has_moment = running and subject.statistics != "balance"
    return PagedKV(
        keys=pool(subject.format.keys, subject.key_dim, "keys"),
        values=pool(subject.format.values, subject.value_dim, "values"),
        block_table=torch.arange(sequences * pages, dtype=torch.int32, device=device).flip(0).view(sequences, pages),
        sequences=zeros(sequences, len(Span._fields), dtype=torch.int32),
        balance=zeros(sequences, heads, subject.key_dim) if running else None,
        moment=zeros(sequences, heads, moment_size(subject.key_dim)) if has_moment else None,
        frozen=frozen,
    )


def set_spans(kv: PagedKV, lengths: Sequence[int], counts: Sequence[int], row_tokens: int) -> list[Span]:
    """For a call in which each sequence has the first tokens of its own batch row."""
    spans = [
        Span(row, 0, length, sealed_tokens(length), sealed_tokens(length + count), row * row_tokens, count)
        for row, (length, count) in enumerate(zip(lengths, counts, strict=True))
    ]
    kv.sequences.copy_(torch.tensor(spans, dtype=torch.int32))
    return spans


def copied(kv: PagedKV, device: torch.device) -> PagedKV:
    def copy(tensor: MaybeTensor) -> MaybeTensor:
        return None if tensor is None else tensor.to(device, copy=True)

    keys, values = (
        replace(pool, pages=copy(pool.pages), scale=copy(pool.scale), exact=copy(pool.exact))  # type: ignore[type-var]
        for pool in (kv.keys, kv.values)
    )
    frozen = kv.frozen and FrozenStatistics(*(tensor.to(device) for tensor in kv.frozen))
    rest = {name: copy(getattr(kv, name)) for name in ("block_table", "sequences", "balance", "moment")}
    return replace(kv, keys=keys, values=values, frozen=frozen, **rest)
