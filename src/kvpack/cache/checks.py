"""Checks of what callers hand to a layer cache. They run before anything changes."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from kvpack.backends.call import AttentionOptions
from kvpack.cache.config import LayerConfig

MAX_TOKENS = 2**31 - 2**10  # positions are int32


def checked_tensor(name: str, x: Tensor, width: int, config: LayerConfig, device: torch.device) -> Tensor:
    """`x`, copied only if its last axis is not dense."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a torch tensor, not {type(x).__name__}.")
    shape = x.shape
    if len(shape) != 4 or shape[3] != width or not shape[0] or not shape[1]:
        raise ValueError(f"{name} must have the shape [batch, heads, tokens, {width}], not {list(shape)}.")
    if x.dtype is not config.dtype:
        raise ValueError(f"{name} is {x.dtype}, but this cache was made for {config.dtype}.")
    if x.device != device:
        raise ValueError(f"{name} is on the device {x.device}, but this cache is on {device}.")
    if x.layout is not torch.strided:
        raise ValueError(f"{name} must be a dense tensor (torch.strided), not {x.layout}.")
    return x if x.stride()[3] == 1 and not x.is_neg() else x.resolve_neg().contiguous()


def checked_device(device: torch.device) -> torch.device:
    """With its index, as tensors name it."""
    if device.type == "meta":
        raise ValueError("A cache cannot be on the device meta, which holds no data. Use cpu or an accelerator.")
    return torch.empty(0, device=device).device


def checked_chunk(k: Tensor, v: Tensor, config: LayerConfig, device: torch.device) -> tuple[Tensor, Tensor]:
    k = checked_tensor("k", k, config.key_dim, config, device)
    v = checked_tensor("v", v, config.value_dim, config, device)
    batch, heads, tokens, _ = k.shape
    if heads != config.kv_heads:
        raise ValueError(f"k has {heads} heads, but this cache was made for kv_heads={config.kv_heads}.")
    if v.shape != (batch, heads, tokens, config.value_dim):
        raise ValueError(
            f"v has the shape {list(v.shape)}, but k calls for {[batch, heads, tokens, config.value_dim]}."
        )
    return k, v


def checked_queries(q: Tensor, k: Tensor, config: LayerConfig, device: torch.device) -> Tensor:
    q = checked_tensor("q", q, config.query_dim, config, device)
    (batch, heads, tokens, _), keys = q.shape, k.shape
    check_groups(heads, config)
    if batch != keys[0] or tokens != keys[2]:
        raise ValueError(f"q has the shape {list(q.shape)}, but must have the batch and tokens of k, {list(keys)}.")
    return q


def check_reading(shape: torch.Size, config: LayerConfig, lengths: list[int]) -> None:
    """Of queries that are to be the last stored tokens."""
    batch, heads, tokens, _ = shape
    check_filled(lengths)
    check_groups(heads, config)
    check_batch(batch, lengths)
    if not 0 < tokens <= max(lengths):
        raise ValueError(f"q has {tokens} tokens, but must have from 1 to the {max(lengths)} that the cache holds.")


def check_filled(lengths: list[int]) -> None:
    if not any(lengths):
        raise ValueError("The cache is empty. Store tokens with append() or step() first.")


def check_groups(heads: int, config: LayerConfig) -> None:
    if heads % config.kv_heads:
        raise ValueError(f"q has {heads} heads, which is not a multiple of kv_heads={config.kv_heads}.")


def check_batch(batch: int, lengths: list[int]) -> None:
    if batch != len(lengths):
        raise ValueError(f"The batch has {batch} sequences, but this cache holds {len(lengths)}.")


def check_mask(mask: Tensor, q: Tensor, config: LayerConfig) -> None:
    batch, _, tokens, _ = q.shape
    if config.latent:
        raise ValueError("A latent cache takes no mask. Name the positions that each query sees with selected=.")
    if mask.dtype != torch.bool or mask.shape != (batch, tokens, tokens):
        raise ValueError(f"mask must be bool {[batch, tokens, tokens]}, not {mask.dtype} {list(mask.shape)}.")


def check_selected(selected: Tensor, q: Tensor, mask: Tensor | None = None) -> None:
    batch, _, tokens, _ = q.shape
    if mask is not None:
        raise ValueError("Give either mask= or selected=, not both.")
    fits = selected.ndim == 3 and selected.shape[:2] == (batch, tokens) and selected.device == q.device
    if not fits or selected.dtype != torch.int32 or (selected.shape[2] > 1 and selected.stride(2) != 1):
        given = f"{selected.dtype} {list(selected.shape)} on {selected.device}"
        raise ValueError(f"selected must be a dense int32 [{batch}, {tokens}, count] on {q.device}, not {given}.")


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


def checked_rows(rows: Any, batch: int) -> list[int | None]:
    """Row numbers, from those or from a boolean mask over the batch."""
    given = [row.item() if hasattr(row, "item") else row for row in rows]
    if given and all(isinstance(row, bool) for row in given):
        if len(given) != batch:
            raise ValueError(f"A mask of rows needs one entry for each of the batch of {batch}, not {len(given)}.")
        given = [row for row, kept in enumerate(given) if kept]
    if not given or not all(row is None or (row == int(row) and 0 <= row < batch) for row in given):
        raise ValueError(f"The rows to select must be one or more of 0 to {batch - 1}, not {given}.")
    return [None if row is None else int(row) for row in given]


class RefuseGradients(torch.autograd.Function):
    """Lets a forward pass run with autograd on, but makes a backward pass fail instead of returning zeros."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, *inputs: Tensor) -> Tensor:
        return result.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise RuntimeError("A kvpack cache has no gradients. To train, call kvpack.disable(model) or use_cache=False.")
