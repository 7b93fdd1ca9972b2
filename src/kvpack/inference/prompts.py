"""Reads a long prompt in chunks, so that the activations stay small beside the cache."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from kvpack.cache.heap import reusing_heap

CHUNK_TOKENS = 2048


@torch.no_grad()
def read_prompt(
    model: Any,
    input_ids: Tensor,
    cache: Cache,
    *,
    chunk_tokens: int = CHUNK_TOKENS,
    advance: Callable[[int], None] | None = None,
) -> Tensor:
    """Add unpadded `input_ids` [batch, tokens] to any cache. Returns the last token's logits [batch, vocabulary].

    `advance` is told the size of each chunk that has been read.
    """
    if chunk_tokens < 1:
        raise ValueError(f"chunk_tokens must be at least 1, not {chunk_tokens}.")
    if input_ids.ndim != 2 or not input_ids.numel():
        raise ValueError(f"input_ids must be [batch, tokens] with at least one token, not {list(input_ids.shape)}.")
    last_only = {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}
    input_ids, past = input_ids.to(model.device), int(cache.get_seq_length())
    # Every chunk must use the rotary frequencies that the whole prompt calls for.
    switch = rotary_switch(model.config)
    first = max(chunk_tokens, switch + 1 - past) if switch and past + input_ids.shape[1] > switch else chunk_tokens
    with reusing_heap():
        for chunk in (input_ids[:, :first], *input_ids[:, first:].split(chunk_tokens, 1)):
            if chunk.numel():
                logits = model(chunk, cache=cache, use_cache=True, **last_only).logits[:, -1].clone()
                if advance:
                    advance(chunk.shape[1])
    return logits


def rotary_switch(config: Any) -> int | None:
    """The length past which a LongRoPE model rotates all its keys differently, the earlier ones too."""
    rope = getattr(config.get_text_config(decoder=True), "rope_parameters", None) or {}
    return rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None
