"""What a check is about, and the caches and calls that stand in for real ones."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from kvpack.backends.call import AttentionOptions, FrozenStatistics, PagedKV, Pool, Span
from kvpack.backends.prompt import Unpacking
from kvpack.codecs.statistics import moment_size
from kvpack.methods import KVCacheQuantMethodBase, LayerFormat
from kvpack.methods.by_head import pack_method
from kvpack.methods.pages import EXACT_ROWS, Side, pages_for, sealed_tokens

#: One kernel serves all mixes, so these two, with every width on each side, stand for all.
MIXES = {"keys": pack_method((2, 3, 4, 5, 6, 8)), "values": pack_method((4, 8, 6, 2, 5, 3))}
#: Stands for every call that is longer than a decode step.
PROMPT = range(133, 261)
#: A prompt's kernels are the same for every group, and a larger one would only keep the reference busy.
LARGEST_PROMPT_GROUP = 8

MaybeTensor = TypeVar("MaybeTensor", Tensor, None)


class Checkable(Protocol):
    """`Kernels` without a selection of tokens."""

    def attend(self, q: Tensor, out: Tensor, lse: Tensor | None, options: AttentionOptions, ahead: bool) -> None: ...

    def store(self, k: Tensor, v: Tensor, q: Tensor | None) -> None: ...

    def step(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, options: AttentionOptions) -> None: ...


Bind = Callable[[PagedKV], Checkable]


class Subject(NamedTuple):
    """A kind of call: all that decides which compiled kernels it runs."""

    format: LayerFormat
    key_dim: int
    value_dim: int
    dtype: torch.dtype
    group: int = 4  # query heads for each KV head; 0 for storing and unpacking
    tokens: range = range(1, 2)  # for each sequence
    statistics: Literal["running", "frozen", "balance"] = "running"
    latent: bool = False

    @classmethod
    def of(cls, kv: PagedKV, dtype: torch.dtype, group: int, tokens: range) -> "Subject":
        keys, values = (
            MIXES[side] if pool.method.head_bits else pool.method
            for side, pool in (("keys", kv.keys), ("values", kv.values))
        )
        group = min(group, LARGEST_PROMPT_GROUP) if tokens == PROMPT else group
        subject = cls(LayerFormat(keys, values), kv.keys.width, kv.values.width, dtype, group, tokens, latent=kv.latent)
        if kv.frozen is not None:
            return subject._replace(statistics="frozen")
        return subject._replace(statistics="balance") if keys.statistics and kv.moment is None else subject

    @property
    def kv_heads(self) -> int:
        return len(self.format.keys.head_bits or self.format.values.head_bits or range(1 if self.latent else 2))

    @property
    def widths(self) -> tuple[int, int, int, int]:
        """Of queries, keys, values and outputs."""
        keys, values = self.key_dim, self.value_dim
        return (keys + values, keys, values, keys) if self.latent else (keys, keys, values, values)

    def __str__(self) -> str:
        widths = f"{self.key_dim}" if self.key_dim == self.value_dim else f"{self.key_dim}/{self.value_dim}"
        call = "prompts" if self.tokens == PROMPT else f"steps of up to {self.tokens[-1]}"
        name = self.format.name.replace(MIXES["keys"].name, "mix").replace(MIXES["values"].name, "mix")
        statistics = "" if self.statistics == "running" else f", {self.statistics} statistics"
        calls = f"{call} in groups of {self.group}" if self.group else "writes"
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{name} with {'latents' if self.latent else 'heads'} of {widths} in {dtype}{statistics}, {calls}"


def empty_cache(subject: Subject, sequences: int, tokens: int, device: torch.device, heads: int = 0) -> PagedKV:
    """Blocks run backwards, so that a kernel that ignores the table is found out. Frozen statistics shape nothing."""
    heads, pages, width = heads or subject.kv_heads, pages_for(tokens), subject.key_dim

    def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=device)

    def pool(method: KVCacheQuantMethodBase, width: int, side: Side) -> Pool:
        blocks = zeros(sequences * pages, *method.block_shape(heads, width, side), dtype=torch.uint8)
        exact = zeros(sequences, heads, EXACT_ROWS, width, dtype=subject.dtype) if method.exact_rows else None
        return Pool(method, width, blocks, zeros(heads) + 0.75, exact)

    kind = subject.statistics if subject.format.keys.statistics else None
    return PagedKV(
        keys=pool(subject.format.keys, width, "keys"),
        values=pool(subject.format.values, subject.value_dim, "values"),
        block_table=torch.arange(sequences * pages, dtype=torch.int32, device=device).flip(0).view(sequences, pages),
        sequences=zeros(sequences, len(Span._fields), dtype=torch.int32),
        balance=zeros(sequences, heads, width) if kind in ("running", "balance") else None,
        moment=zeros(sequences, heads, moment_size(width)) if kind == "running" else None,
        frozen=FrozenStatistics(zeros(heads, width) + 1, zeros(heads, width, width)) if kind == "frozen" else None,
        latent=subject.latent,
    )


def spans_for(lengths: Sequence[int], counts: Sequence[int], row_tokens: int | None) -> list[Span]:
    """Each sequence has the first tokens of its own batch row or, without `row_tokens`, they form a ragged list."""
    offsets = (sum(counts[:row]) if row_tokens is None else row * row_tokens for row in range(len(counts)))
    return [
        Span(row, 0, length, sealed_tokens(length), sealed_tokens(length + count), offset, count)
        for row, (length, count, offset) in enumerate(zip(lengths, counts, offsets, strict=True))
    ]


def random_call(subject: Subject, kv: PagedKV, tokens: int) -> list[Tensor]:
    """Queries, keys, values and an output, with a batch row for each sequence."""
    device, heads = kv.sequences.device, [kv.keys.kv_heads * count for count in (subject.group or 1, 1, 1)]
    generator = torch.Generator(device).manual_seed(0)  # the caller's own random numbers must not change
    return [
        torch.randn(len(kv.sequences), count, tokens, width, generator=generator, dtype=subject.dtype, device=device)
        for count, width in zip([*heads, heads[0]], subject.widths, strict=True)
    ]


def rehearse(bind: Bind, kv: PagedKV, subject: Subject) -> None:
    """Every call of this kind, for a sequence with no tokens. That compiles the kernels and leaves `kv` as it is."""
    idle = replace(kv, block_table=kv.block_table.new_zeros(1, 1), sequences=torch.zeros_like(kv.sequences[:1]))
    kernels, (q, k, v, out) = bind(idle), random_call(subject, idle, subject.tokens[0])
    if subject.group:
        kernels.step(q, k, v, out, AttentionOptions())
        for each in (out, out.float()) if subject.tokens == PROMPT else (out,):
            kernels.attend(q, each, None, AttentionOptions(), True)
    else:
        kernels.store(k, v, q)
        if isinstance(kernels, Unpacking) and not subject.latent:
            kernels.unpack(0, 0, 1, subject.dtype)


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
