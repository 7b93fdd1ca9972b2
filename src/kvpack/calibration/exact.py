"""Unquantized attention, as the judge of a cache's output."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from kvpack.backends.call import AttentionOptions
from kvpack.backends.partial import Partial, attend_rows, visibility
from kvpack.backends.reference import QUERIES_AT_ONCE


def exact_attention(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, stride: int = 1) -> Tensor:
    """Causal attention of one sequence's last tokens, or of every `stride`th of them. Tensors have a batch of one."""
    positions = torch.arange(k.shape[2], device=q.device)
    plain = options.softcap is None and options.sinks is None
    if plain and stride == 1 and q.shape[2] == k.shape[2] and options.window is None and options.chunk is None:
        return scaled_dot_product_attention(q, k, v, is_causal=True, scale=options.scale, enable_gqa=True)
    visible = visibility(positions[-q.shape[2] :: stride], positions, options)
    return masked_attention(q[:, :, ::stride], k, v, visible, options)


def masked_attention(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, options: AttentionOptions) -> Tensor:
    """`visible` is bool [queries, keys], and stands for causality, the window and the chunk. Gradients flow."""
    if options.softcap is None and options.sinks is None:
        return scaled_dot_product_attention(q, k, v, attn_mask=visible, scale=options.scale, enable_gqa=True)
    blocks = [
        Partial.of_sinks(queries, v.shape[-1], options.sinks).merge(attend_rows(queries, k[0], v[0], rows, options)).out
        for queries, rows in zip(q[0].split(QUERIES_AT_ONCE, 1), visible.split(QUERIES_AT_ONCE), strict=True)
    ]
    return torch.cat(blocks, 1)[None].to(q.dtype)


def relative_error(out: Tensor, exact: Tensor) -> float:
    """The size of the error over the size of the exact output, both as root mean squares."""
    return float((out.float() - exact.float()).norm() / exact.float().norm().clamp_min(1e-30))
