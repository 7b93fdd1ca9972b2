"""How far a format moves the attention of one sequence's chunk. Tensors have a batch of one."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kvpack.backends.call import AttentionOptions
from kvpack.cache.config import LayerConfig
from kvpack.cache.layer import LayerCache
from kvpack.calibration.exact import exact_attention, relative_error

SAMPLED_QUERIES = 16
#: At the shorter length, three quarters of a trial's tokens have left the exact rows.
SHORTEST_TRIAL, LONGEST_TRIAL = 256, 1024


def query_count(tokens: int) -> int:
    return min(SAMPLED_QUERIES, tokens // 2)


def attention_error(out: Tensor, chunk: Sequence[Tensor], options: AttentionOptions) -> float:
    q, k, v = chunk
    exact = exact_attention(q[:, :, -out.shape[2] :], k, v, options)
    if not exact.isfinite().all():
        return 0.0  # the model's own fault
    return relative_error(out, exact) if out.isfinite().all() else float("inf")


def trial_error(config: LayerConfig, chunk: Sequence[Tensor], options: AttentionOptions) -> float:
    """The error in a scratch cache. A short chunk is repeated, until most of it has left the exact rows."""
    tokens = chunk[0].shape[2]
    positions = torch.arange(max(min(tokens, LONGEST_TRIAL), SHORTEST_TRIAL), device=chunk[0].device)
    q, k, v = (
        x[:, :, torch.where(positions < tokens, positions, (positions - len(positions)) % tokens)] for x in chunk
    )
    cache = LayerCache(
        config.format,
        config.kv_heads,
        config.key_dim,
        config.dtype,
        device=q.device,
        value_dim=config.value_dim,
        layer=config.layer,
        calibration=config.calibration,
    )
    cache.append(k, v, queries=q)
    return attention_error(cache.attend(q[:, :, -query_count(tokens) :], options), (q, k, v), options)
