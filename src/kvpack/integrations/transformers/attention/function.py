"""The attention function of an enabled model: fused where that is known to be right, and the stock one elsewhere."""

from __future__ import annotations

import inspect
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from transformers import AttentionInterface, AttentionMaskInterface

from kvpack.backends.call import AttentionOptions
from kvpack.integrations.transformers.attention.lazy import (
    LazyKeys,
    LazyMask,
    LazyValues,
    Pattern,
    lazy_pair,
    materialized,
)
from kvpack.integrations.transformers.attention.masks import make_mask
from kvpack.integrations.transformers.attention.names import NAME_FOR, eager_function
from kvpack.integrations.transformers.attention.tracing import Handoff, untraced, visible_columns
from kvpack.integrations.transformers.passes import Chunk, OwnPass
from kvpack.plumbing.notices import warn_once

#: Set on an attention module whose own eager function computes something that the kernels do not.
UNFUSED = "_kvpack_unfused"
_UNDERSTOOD = {"dropout", "scaling", "softcap", "s_aux", "sliding_window", "is_causal", "kwargs"}
SLOW_STEPS = "These steps dequantize the cache, which is correct but slow, because {}."
stock_sdpa = AttentionInterface()["sdpa"]


def attention(
    eager: bool, module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    mask = args[0] if args else kwargs.pop("attention_mask", None)
    if is_dynamo_compiling():
        return _traced(eager, module, query, key, value, mask, args[1:], kwargs)
    if type(key) is LazyKeys and type(value) is LazyValues and key.source is value.source and not args[1:]:
        chunk, expander = key.source, key.expander
        pattern, selected, cause = None, None, None
        if type(mask) is LazyMask:
            pattern = mask.pattern if mask.past == chunk.past and mask.first == chunk.first else None
        elif (indices := selection_in(query, mask, kwargs)) is None:
            cause = "the model was given a 4-D mask"
        elif chunk.of.shown.plain and not getattr(module, UNFUSED, False):
            pattern, selected = Pattern(), _as_positions(indices, chunk)
        if pattern is not None and expander is value.expander and _follows(chunk, pattern, query):
            if eager or kwargs.get("dropout") or "position_bias" in kwargs:
                cause = _needs_stock(eager, module, kwargs)
            if expander and not cause:
                cause = expander.why_not() if pattern.within is None else "its new tokens are not causal"
            if not cause:
                options = attention_options(pattern, kwargs, eager)
                within = None if pattern.within is None else pattern.within.to(query.device)
                if expander is None:
                    out = chunk.of.attend(chunk, query, options, within, selected)
                elif selected is not None or (out := expander.first_prompt(chunk, query, options)) is None:
                    out = expander.absorbed(partial(chunk.of.attend, chunk, selected=selected), query, options)
                return out.transpose(1, 2).contiguous(), None
        if cause and chunk.past and isinstance(chunk.of, OwnPass) and chunk.of.recipe.is_fused(chunk.layer):
            warn_once(SLOW_STEPS.format(cause))
        if expander and expander is value.expander:  # the projection may have gradients of its own
            key, value = expander.expand(*lazy_pair(chunk))

    if not torch.is_grad_enabled():  # with autograd on, the lazy pair is what refuses a backward pass
        key, value = materialized(key), materialized(value)
    stock = eager_function(module.__class__) if eager else stock_sdpa
    return stock(module, query, key, value, materialized(mask), *args[1:], **kwargs)


def attention_options(pattern: Pattern, kwargs: dict[str, Any], eager: bool) -> AttentionOptions:
    """Like the stock functions, this takes the window from the mask and not from the `sliding_window` keyword."""
    sinks = kwargs.get("s_aux") if eager else None
    if sinks is not None:
        sinks = sinks.detach().float()
    return AttentionOptions(kwargs.get("scaling"), pattern.window, pattern.chunk, kwargs.get("softcap"), sinks)


def selection_in(query: Tensor, mask: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """[batch, tokens, count]: the columns that an indexer chose for all heads, as in DeepSeek-V3.2, GLM-5 and Qwen4.

    Such a module also gives attention a mask that it built from them. They say everything, since flash attention gets
    no mask beside them.
    """
    indices = kwargs.get("indices")
    if type(mask) is not Tensor or type(indices) is not Tensor or indices.is_floating_point():
        return None
    return indices if indices.shape[:-1] == (len(query), query.shape[2]) else None


def _as_positions(indices: Tensor, chunk: Chunk) -> Tensor:
    """Positions count from the end of the left padding, unless the model never showed it and so it was stored."""
    if (padding := chunk.of.shown.padding) is not None:
        indices = indices - torch.from_numpy(padding.sum(1)).to(indices.device)[:, None, None]
    return indices.to(torch.int32).contiguous()


def _follows(chunk: Chunk, pattern: Pattern, query: Tensor) -> bool:
    """Whether the kernels would see the very tokens that the stock function is given and the mask shows."""
    held = chunk.past + 1 - chunk.first  # by the first query
    if chunk.states is not None or (chunk.first and (pattern.window or pattern.chunk or chunk.past + 1) > held):
        return False
    if chunk is chunk.of.pending:
        return query.shape[2] == chunk.keys.shape[2] and query.device == chunk.keys.device
    # A later layer reads what an earlier one stored.
    return pattern.within is None and query.shape[2] <= chunk.keys.shape[2]


def _needs_stock(eager: bool, module: Any, kwargs: dict[str, Any]) -> str | None:
    """The cause, if it does."""
    if kwargs.get("dropout"):
        return "the model is in training mode"
    if kwargs.get("position_bias") is not None:
        return "attention has a position bias"
    if not eager:
        return None
    if kwargs.get("output_attentions"):
        return "the attention weights were asked for"
    if getattr(module, UNFUSED, False):
        return "the model's attention does more than the kernels"
    for name in (_extra_arguments_once if is_dynamo_compiling() else _extra_arguments)(module.__class__):
        if kwargs.get(name) is not None:
            return f"attention was given {name}"
    return None


@cache
def _extra_arguments(module_class: Any) -> tuple[str, ...]:
    names = list(inspect.signature(eager_function(module_class)).parameters)[5:]
    return tuple(name for name in names if name not in _UNDERSTOOD)


@torch.compiler.assume_constant_result
def _extra_arguments_once(module_class: Any) -> tuple[str, ...]:
    return _extra_arguments(module_class)


def _traced(
    eager: bool, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, more: Any, kwargs: dict[str, Any]
) -> tuple[Tensor, Tensor | None]:
    handoff = getattr(key, "handoff", None)
    if handoff is None:
        if type(key) is Tensor and not key.shape[2]:
            raise RuntimeError(f"torch.compile lost track of the keys of {type(module).__name__}. Run it uncompiled.")
        if type(key) is Tensor and type(mask) is not LazyMask and not eager:
            return stock_sdpa(module, query, key, value, mask, *more, **kwargs)
        return untraced(attention, eager, module, query, key, value, mask, *more, **kwargs)
    expander = handoff.expander
    if mask is not None or more or _needs_stock(eager, module, kwargs) or (expander is not None and expander.why_not()):
        return untraced(_after_break, handoff, eager, module, query, mask, more, kwargs)
    options = attention_options(handoff.cache.patterns[handoff.layer], kwargs, eager)
    out = handoff.attend(query, options) if expander is None else expander.absorbed(handoff.attend, query, options)
    return out.transpose(1, 2).contiguous(), None


def _after_break(handoff: Handoff, eager: bool, module: Any, query: Tensor, mask: Any, more: Any, kwargs: Any) -> Any:
    batch = handoff.cache.batch
    key, value = handoff.lazy = handoff.lazy or lazy_pair(batch.take(handoff.layer, *handoff.unstored))
    if handoff.expander is not None:
        key, value = handoff.expander(key, value)
    if mask is None:  # the trace did not build it
        _, past, tokens, padding, *_ = batch.current.shown
        padding = np.zeros((len(query), past + tokens), np.bool_) if padding is None else padding
        limits = attention_options(handoff.cache.patterns[handoff.layer], {}, eager)
        visible = visible_columns(padding, query.shape[2], key.shape[2], limits, query.device)[:, None]
        mask = torch.zeros_like(visible, dtype=query.dtype).masked_fill(~visible, torch.finfo(query.dtype).min)
    return attention(eager, module, query, key, value, mask, *more, **kwargs)


for _stock, _name in NAME_FOR.items():
    AttentionInterface.register(_name, partial(attention, _stock == "eager"))
    AttentionMaskInterface.register(_name, partial(make_mask, _stock))
