"""Long chunks are bound by arithmetic, so torch's fused attention does as much of them as it can do faster.

It attends within the chunk. On a GPU it also attends to the past, which is unpacked for it a block at a time.
"""

from typing import Protocol, runtime_checkable

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn.functional import scaled_dot_product_attention

from kvpack.backends.call import AttentionOptions, Kernels, Span, tokens_of
from kvpack.backends.partial import Partial, attend_rows
from kvpack.backends.reference import QUERIES_AT_ONCE
from kvpack.plumbing.private_torch import attention_with_lse

# Shorter chunks go through one kernel call.
PROMPT_TOKENS = 32
# Unpacking writes the past and reads it again, which only so many queries repay.
UNPACKING_TOKENS = 256
PAST_AT_ONCE = 16384


@runtime_checkable
class Unpacking(Protocol):
    def unpack(self, index: int, first: int, last: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The stored keys and values of a sequence in [first, last), as [kv_heads, tokens, width]."""


def suits_torch(kernels: Kernels, q: Tensor, v: Tensor, spans: list[Span], options: AttentionOptions) -> bool:
    """Kernels that are faster than torch on a long chunk say for which dtypes."""
    return q.dtype not in getattr(kernels, "prompt_dtypes", ()) and is_plain_prompt(q, v, spans, options)


def is_plain_prompt(q: Tensor, v: Tensor, spans: list[Span], options: AttentionOptions) -> bool:
    """Whether torch's causal attention computes the chunk's own part."""
    tokens = q.shape[2]
    if tokens < PROMPT_TOKENS or options.softcap is not None or options.chunk is not None:
        return False
    if (options.window or tokens) < tokens or q.shape[-1] != v.shape[-1]:
        return False
    return q.is_cpu or _is_whole_context(q, spans, options) or (tokens >= UNPACKING_TOKENS and _gives_lse(q))


def attend_prompt(
    kernels: Kernels, spans: list[Span], q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, mask: Tensor | None
) -> Tensor:
    """`mask` is bool [batch, tokens, tokens]: which of the chunk's tokens each query sees, in place of causality."""
    if mask is None and _is_whole_context(q, spans, options):
        if not q.is_cpu and not _can_use_flash(q):  # torch would serve groups in quadratic memory
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        grouped = q.shape[1] != k.shape[1]
        return scaled_dot_product_attention(q, k, v, is_causal=True, scale=options.scale, enable_gqa=grouped)

    if isinstance(kernels, Unpacking) and _sees_whole_past(q, v, spans, options):
        out = q.new_zeros(*q.shape[:3], v.shape[-1])  # only one sequence at a time is held in float32

        def past_of(index: int, span: Span) -> Partial:
            return _attend_unpacked(kernels, index, span, tokens_of(q, span), options)
    else:
        past = Partial.of_sinks(q, v.shape[-1], None)
        kernels.attend(q, past.out, past.lse, options, ahead=True)
        out = past.out

        def past_of(index: int, span: Span) -> Partial:
            return Partial(tokens_of(past.out, span), tokens_of(past.lse, span))

    for index, span in enumerate(spans):
        if not span.tokens:
            continue
        chunk = [tokens_of(tensor, span) for tensor in (q, k, v)]
        if mask is None:
            own = _attend_fused(*chunk, causal=True, scale=options.scale)
        else:
            own = _attend_masked(*chunk, visible=mask[index, -span.tokens :, -span.tokens :], options=options)
        tokens_of(out, span).copy_(past_of(index, span).merge(own).out)
    return out.to(q.dtype)


def _is_whole_context(q: Tensor, spans: list[Span], options: AttentionOptions) -> bool:
    return options.sinks is None and all(span.length == 0 and span.tokens == q.shape[2] for span in spans)


def _sees_whole_past(q: Tensor, v: Tensor, spans: list[Span], options: AttentionOptions) -> bool:
    """Whether torch can attend to it, with no mask."""
    longest = max(span.length + span.tokens - span.start for span in spans)
    plain = q.shape[2] >= UNPACKING_TOKENS and is_plain_prompt(q, v, spans, options) and _gives_lse(q)
    return plain and (options.window or longest) >= longest


def _attend_unpacked(kernels: Unpacking, index: int, span: Span, q: Tensor, options: AttentionOptions) -> Partial:
    result = Partial.of_sinks(q, q.shape[-1], options.sinks)
    for first in range(span.start, span.length, PAST_AT_ONCE):
        k, v = kernels.unpack(index, first, min(first + PAST_AT_ONCE, span.length), q.dtype)
        result = result.merge(_attend_fused(q, k, v, causal=False, scale=options.scale))
    return result


def _gives_lse(q: Tensor) -> bool:
    """On AMD cards the base and the shape of torch's log-sum-exp depend on its version."""
    if not q.is_cuda:
        return q.is_cpu
    return not torch.version.hip and (_can_use_flash(q) or cuda.can_use_efficient_attention(_like(q)))


def _can_use_flash(q: Tensor) -> bool:
    return q.is_cuda and cuda.can_use_flash_attention(_like(q))


def _like(q: Tensor) -> cuda.SDPAParams:
    return cuda.SDPAParams(q, q, q, None, 0.0, True, False)


def _attend_fused(q: Tensor, k: Tensor, v: Tensor, *, causal: bool, scale: float | None) -> Partial:
    if flash := _can_use_flash(q[None]):
        batched = q[None], k[None], v[None]
    else:
        # Each KV head is a batch entry that its query group shares through a zero stride.
        grouped = q.unflatten(0, (k.shape[0], -1))
        batched = (
            grouped,
            k[:, None].expand(-1, grouped.shape[1], -1, -1),
            v[:, None].expand(-1, grouped.shape[1], -1, -1),
        )
    if (result := attention_with_lse(*batched, causal, scale, flash=flash)) is None:
        visible = q.new_ones(q.shape[1], k.shape[1], dtype=torch.bool)
        return _attend_masked(q, k, v, visible=visible.tril() if causal else visible, options=AttentionOptions(scale))
    out, lse = result
    return Partial(out.flatten(0, 1).float(), lse.flatten(0, 1)[:, : q.shape[1]].float())  # one kernel pads its lse


def _attend_masked(q: Tensor, k: Tensor, v: Tensor, *, visible: Tensor, options: AttentionOptions) -> Partial:
    blocks = zip(q.split(QUERIES_AT_ONCE, 1), visible.split(QUERIES_AT_ONCE), strict=True)
    parts = [attend_rows(queries, k, v, rows, options) for queries, rows in blocks]
    return Partial(torch.cat([part.out for part in parts], 1), torch.cat([part.lse for part in parts], 1))
