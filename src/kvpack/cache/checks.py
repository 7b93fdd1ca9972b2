"""Checks of what callers hand to a layer cache. They run before anything changes."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from kvpack.backends.call import AttentionOptions
from kvpack.cache.config import LayerConfig

MAX_TOKENS = 2**31 - 2**10  # positions are int32


def layout_of(x: Tensor) -> object:
    """All that the checks ask of a tensor, or an object that equals no other. Comparing is quicker than checking."""
    if type(x) is Tensor and x.layout is torch.strided and not x.is_neg():
        return x.shape, x.stride(), x.dtype, x.device
    return object()


def checked_tensor(name: str, x: Tensor, width: int, config: LayerConfig, device: torch.device) -> Tensor:
    """`x`, copied only if its last axis is not dense."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a torch tensor, not {type(x).__name__}.")
    shape = x.shape
    if len(shape) != 4 or shape[3] != width or not shape[0] or not shape[1]:
        raise ValueError(f"{name} must have the shape [batch, heads, tokens, {width}], not {list(shape)}.")
    if x.dtype != config.dtype:
        raise ValueError(f"{name} is {x.dtype}, but this cache was made for {config.dtype}.")
    if x.device != device:
        raise ValueError(f"{name} is on the device {x.device}, but this cache is on {device}.")
    if x.layout != torch.strided:
        raise ValueError(f"{name} must be a dense tensor (torch.strided), not {x.layout}.")
    return x if x.stride(3) == 1 and not x.is_neg() else x.resolve_neg().contiguous()


def check_chunk(k: Tensor, v: Tensor, config: LayerConfig) -> None:
    batch, heads, tokens, _ = k.shape
    if heads != config.kv_heads:
        raise ValueError(f"k has {heads} heads, but this cache was made for kv_heads={config.kv_heads}.")
    if v.shape != (batch, heads, tokens, config.value_dim):
        raise ValueError(
            f"v has the shape {list(v.shape)}, but k calls for {[batch, heads, tokens, config.value_dim]}."
        )


def check_queries(q: Tensor, k: Tensor | None, config: LayerConfig) -> None:
    batch, heads, tokens, _ = q.shape
    if heads % config.kv_heads:
        raise ValueError(f"q has {heads} heads, which is not a multiple of kv_heads={config.kv_heads}.")
    if k is not None and (batch != k.shape[0] or tokens != k.shape[2]):
        raise ValueError(f"q has the shape {list(q.shape)}, but must have the batch and tokens of k, {list(k.shape)}.")


def check_options(options: AttentionOptions, q: Tensor) -> None:
    scale, window, chunk, softcap, sinks = options
    if scale is not None and not abs(scale) < torch.inf:
        raise ValueError(f"The attention scale must be finite, not {scale}.")
    if softcap is not None and not 0 < softcap < torch.inf:
        raise ValueError(f"The attention softcap must be None or positive and finite, not {softcap}.")
    for name, size in (("window", window), ("chunk", chunk)):
        if size is not None and not (isinstance(size, int) and 0 < size < MAX_TOKENS):
            raise ValueError(f"The attention {name} must be None or from 1 to {MAX_TOKENS - 1} tokens, not {size}.")
    if sinks is not None:
        heads = q.shape[1]
        fits = sinks.shape == (heads,) and sinks.dtype == torch.float32 and sinks.device == q.device
        if not (fits and sinks.is_contiguous()):
            given = f"{sinks.dtype} {list(sinks.shape)} on {sinks.device}"
            raise ValueError(f"sinks must be a dense float32 [{heads}] on {q.device}, not {given}.")


def checked_counts(name: str, counts: int | Sequence[int], limits: list[int]) -> list[int]:
    """One whole number for each sequence, between zero and that sequence's limit."""
    numbers = [int(count) for count in counts] if isinstance(counts, Sequence) else [int(counts)] * len(limits)
    if len(numbers) != len(limits) or not all(0 <= n <= limit for n, limit in zip(numbers, limits, strict=True)):
        raise ValueError(f"{name} must be between 0 and {limits} for these sequences, not {numbers}.")
    return numbers


class RefuseGradients(torch.autograd.Function):
    """Lets a forward pass run with autograd on, but makes a backward pass fail instead of returning zeros."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, *inputs: Tensor) -> Tensor:
        return result.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise RuntimeError("A kvpack cache has no gradients. To train, call kvpack.disable(model) or use_cache=False.")
