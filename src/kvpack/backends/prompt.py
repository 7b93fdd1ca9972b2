"""Long chunks are bound by arithmetic: torch attends within the chunk, and the kernels only to the packed past."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from kvpack.backends.call import AttentionOptions, Kernels, Span, tokens_of
from kvpack.backends.partial import Partial, attend_rows
from kvpack.backends.reference import QUERIES_AT_ONCE

# Shorter chunks go through one kernel call.
PROMPT_TOKENS = 32


def is_plain_prompt(q: Tensor, v: Tensor, spans: list[Span], options: AttentionOptions) -> bool:
    """Whether torch's causal attention computes the chunk's own part."""
    tokens = q.shape[2]
    if tokens < PROMPT_TOKENS or options.softcap is not None or options.chunk is not None:
        return False
    if (options.window or tokens) < tokens or q.shape[-1] != v.shape[-1]:
        return False
    # Only on a CPU does torch's fused attention give the log-sum-exp for every dtype and shape.
    return q.is_cpu or _is_whole_context(q, spans, options)


def attend_prompt(
    kernels: Kernels, spans: list[Span], q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, mask: Tensor | None
) -> Tensor:
    """`mask` is bool [batch, tokens, tokens]: which of the chunk's tokens each query sees, in place of causality."""
    if mask is None and _is_whole_context(q, spans, options):
        if not q.is_cpu:  # where flash attention cannot run, a GPU would serve groups in quadratic memory
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        grouped = q.shape[1] != k.shape[1]
        return scaled_dot_product_attention(q, k, v, is_causal=True, scale=options.scale, enable_gqa=grouped)

    past = Partial.of_sinks(q, v.shape[-1], None)
    kernels.attend(q, past.out, past.lse, options, ahead=True)
    for row, span in enumerate(spans):
        if not span.tokens:
            continue
        chunk = [tokens_of(tensor, span) for tensor in (q, k, v)]
        if mask is None:
            own = _attend_causally(*chunk, options=options)
        else:
            own = _attend_masked(*chunk, visible=mask[row, -span.tokens :, -span.tokens :], options=options)
        tokens_of(past.out, span).copy_(Partial(tokens_of(past.out, span), tokens_of(past.lse, span)).merge(own).out)
    return past.out.to(q.dtype)


def _is_whole_context(q: Tensor, spans: list[Span], options: AttentionOptions) -> bool:
    return options.sinks is None and all(span.length == 0 and span.tokens == q.shape[2] for span in spans)


def _attend_causally(q: Tensor, k: Tensor, v: Tensor, *, options: AttentionOptions) -> Partial:
    # Each KV head is a batch entry that its query group shares through a zero stride.
    grouped = q.unflatten(0, (k.shape[0], -1))
    k, v = k[:, None].expand_as(grouped), v[:, None].expand_as(grouped)
    out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        grouped, k, v, is_causal=True, scale=options.scale
    )
    return Partial(out.flatten(0, 1).float(), lse.flatten(0, 1).float())


def _attend_masked(q: Tensor, k: Tensor, v: Tensor, *, visible: Tensor, options: AttentionOptions) -> Partial:
    blocks = zip(q.split(QUERIES_AT_ONCE, 1), visible.split(QUERIES_AT_ONCE), strict=True)
    parts = [attend_rows(queries, k, v, rows, options) for queries, rows in blocks]
    return Partial(torch.cat([part.out for part in parts], 1), torch.cat([part.lse for part in parts], 1))
