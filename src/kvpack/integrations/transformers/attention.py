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
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

from kvpack.backends.call import AttentionOptions
from kvpack.integrations.transformers import sparse
from kvpack.integrations.transformers.compiled import traced_attention, visible_columns
from kvpack.integrations.transformers.latent import ExpandedKeys, ExpandedValues
from kvpack.integrations.transformers.masks import make_mask
from kvpack.integrations.transformers.passes import Chunk
from kvpack.integrations.transformers.protocol import (
    NAME_FOR,
    Handoff,
    LazyKeys,
    LazyMask,
    LazyValues,
    Pattern,
    eager_function,
    materialized,
)
from kvpack.plumbing.notices import warn_once

#: Set on an attention module whose own eager function computes something that the kernels do not.
UNFUSED = "_kvpack_unfused"
_UNDERSTOOD = {"dropout", "scaling", "softcap", "s_aux", "sliding_window", "is_causal", "kwargs"}
SLOW_STEPS = "These steps dequantize the cache, which is correct but slow, because {}."


def attention(
    eager: bool, module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    mask = args[0] if args else kwargs.pop("attention_mask", None)
    if is_dynamo_compiling():
        return _traced(eager, module, query, key, value, mask, args[1:], kwargs)
    untouched = type(key) is LazyKeys and type(value) is LazyValues
    expansion = key.expansion if type(key) is ExpandedKeys and type(value) is ExpandedValues else None
    if (untouched or expansion) and key.source is value.source and not args[1:]:  # type: ignore[attr-defined]
        chunk: Chunk = key.source  # type: ignore[attr-defined]
        pattern, selected, cause = None, None, None
        if type(mask) is LazyMask:
            pattern = mask.pattern if mask.past == chunk.past and mask.first == chunk.first else None
        elif (indices := sparse.indices_of(query, mask, kwargs)) is None:
            cause = "the model was given a 4-D mask"
        elif chunk.batch.mask.plain and not getattr(module, UNFUSED, False):
            pattern, selected = Pattern(), sparse.as_positions(chunk, indices)
        if pattern is not None and _follows(chunk, pattern, query):
            if eager or kwargs.get("dropout") or "position_bias" in kwargs:
                cause = _needs_stock(eager, module, kwargs)
            if expansion and not cause:
                cause = expansion.expander.why_not() if pattern.within is None else "its new tokens are not causal"
            if not cause:
                options = attention_options(pattern, kwargs, eager)
                if expansion:
                    out = expansion.expander.attend(chunk, query, options, selected)
                else:
                    out = chunk.batch.attend(chunk, query, options, pattern.within, selected)
                return out.transpose(1, 2).contiguous(), None
        if cause and chunk.past and chunk.batch.recipe.plan.layers[chunk.layer].backend != "torch":
            warn_once(SLOW_STEPS.format(cause))
        if expansion:
            key, value = expansion.states()

    if not torch.is_grad_enabled():  # with autograd on, the lazy pair is what refuses a backward pass
        key, value = materialized(key), materialized(value)
    stock = eager_function(module.__class__) if eager else sdpa_attention_forward
    return stock(module, query, key, value, materialized(mask), *args[1:], **kwargs)


def attention_options(pattern: Pattern, kwargs: dict[str, Any], eager: bool) -> AttentionOptions:
    """Like the stock functions, this takes the window from the mask and not from the `sliding_window` keyword."""
    sinks = kwargs.get("s_aux") if eager else None
    if sinks is not None:
        sinks = sinks.detach().float()
    return AttentionOptions(kwargs.get("scaling"), pattern.window, pattern.chunk, kwargs.get("softcap"), sinks)


def _follows(chunk: Chunk, pattern: Pattern, query: Tensor) -> bool:
    """Whether the kernels would see the very tokens that the stock function is given and the mask shows."""
    batch = chunk.batch
    if chunk.states is not None:
        return False
    held = chunk.past + 1 - chunk.first  # by the first query
    if chunk.first and (pattern.window or pattern.chunk or chunk.past + 1) > held:
        return False
    if chunk is batch.pending:
        return query.shape[2] == chunk.keys.shape[2] and query.device == chunk.keys.device
    # A later layer reads what an earlier one stored.
    return (
        pattern.within is None
        and chunk.epoch == batch.epoch
        and (batch.recipe.shares_layers or not batch.windows[chunk.layer])
        and query.shape[2] <= max(s.length for s in batch.model.held_by(chunk.layer))
    )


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
    if handoff is None and type(key) is Tensor and key.shape[2] and type(mask) is not LazyMask and not eager:
        return sdpa_attention_forward(module, query, key, value, mask, *more, **kwargs)
    if handoff is not None and mask is None and not more and not _needs_stock(eager, module, kwargs):
        options = attention_options(handoff.layer.pattern, kwargs, eager)
        if handoff.expander is None:
            return traced_attention(handoff, query, options), None
        if not handoff.expander.why_not():
            return handoff.expander.attend_traced(handoff, query, options), None
    return _untraced(eager, module, query, key, value, mask, more, kwargs, handoff)


@torch.compiler.disable
def _untraced(
    eager: bool,
    module: Any,
    query: Tensor,
    key: Any,
    value: Any,
    mask: Any,
    more: Any,
    kwargs: Any,
    handoff: Handoff | None,
) -> tuple[Tensor, Tensor | None]:
    if handoff is not None:
        layer = handoff.layer
        key, value = handoff.lazy = handoff.lazy or layer.update(handoff.keys, handoff.values)
        if handoff.expander is not None:
            key, value = handoff.expander(key, value)
        if mask is None:  # the trace did not build it
            shown = layer.batch.mask.padding
            if shown is None:
                shown = np.zeros((len(query), layer.get_seq_length()), np.bool_)
            limits = AttentionOptions(window=layer.pattern.window, chunk=layer.pattern.chunk)
            visible = visible_columns(shown, query.shape[2], key.shape[2], limits, query.device)[:, None]
            mask = torch.zeros_like(visible, dtype=query.dtype).masked_fill(~visible, torch.finfo(query.dtype).min)
    elif not key.shape[2]:
        raise RuntimeError(f"torch.compile lost track of the keys of {type(module).__name__}. Run it uncompiled.")
    return attention(eager, module, query, key, value, mask, *more, **kwargs)


for _stock, _mask in (("sdpa", sdpa_mask), ("eager", eager_mask)):
    AttentionInterface.register(NAME_FOR[_stock], partial(attention, _stock == "eager"))
    AttentionMaskInterface.register(NAME_FOR[_stock], partial(make_mask, _mask))
