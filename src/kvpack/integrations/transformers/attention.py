"""The attention function of an enabled model: fused where that is known to be right, and the stock one elsewhere."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

from kvpack.backends.call import AttentionOptions
from kvpack.integrations.transformers.chunk import Chunk, LazyKeys, LazyValues
from kvpack.integrations.transformers.lazy import materialized
from kvpack.integrations.transformers.masks import LazyMask, make_mask
from kvpack.integrations.transformers.names import NAME_FOR
from kvpack.integrations.transformers.patterns import Pattern

Attention = Callable[..., tuple[Tensor, Tensor | None]]

#: Set on an attention module whose own eager function computes something that the kernels do not.
UNFUSED = "_kvpack_unfused"
_UNDERSTOOD = {"dropout", "scaling", "softcap", "s_aux", "sliding_window", "is_causal", "kwargs"}


@torch.compiler.disable
def attention(
    eager: bool, module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    mask = args[0] if args else kwargs.get("attention_mask")
    if (
        type(key) is LazyKeys
        and type(value) is LazyValues
        and type(mask) is LazyMask
        and (chunk := key.source) is value.source
        and (pattern := mask.pattern) is not None
        and not args[1:]
        and _follows(chunk, mask, pattern, query)
        and not _needs_stock(eager, module, kwargs)
    ):
        options = attention_options(pattern, kwargs, eager)
        if torch.is_autocast_enabled(mask.device_type):
            with torch.autocast(mask.device_type, enabled=False):
                out = chunk.layer.attend(chunk, query, options, pattern.within)
        else:
            out = chunk.layer.attend(chunk, query, options, pattern.within)
        return out.transpose(1, 2).contiguous(), None

    stock = eager_function(module.__class__) if eager else sdpa_attention_forward
    if not torch.is_grad_enabled():  # with autograd on, the lazy pair is what refuses a backward pass
        key, value = materialized(key), materialized(value)
    if args:
        return stock(module, query, key, value, materialized(mask), *args[1:], **kwargs)
    return stock(module, query, key, value, **kwargs | {"attention_mask": materialized(mask)})


def attention_options(pattern: Pattern, kwargs: dict[str, Any], eager: bool) -> AttentionOptions:
    """Like the stock functions, this takes the window from the mask and not from the `sliding_window` keyword."""
    sinks = kwargs.get("s_aux") if eager else None
    if sinks is not None:
        sinks = sinks.detach().float()
    return AttentionOptions(kwargs.get("scaling"), pattern.window, pattern.chunk, kwargs.get("softcap"), sinks)


def _follows(chunk: Chunk, mask: LazyMask, pattern: Pattern, query: Tensor) -> bool:
    """Whether the kernels would see the very tokens that the stock function is given and the mask shows."""
    layer = chunk.layer
    if mask.past != chunk.past or mask.first != chunk.first or chunk.states is not None:
        return False
    if chunk.first and (pattern.window or pattern.chunk or chunk.past + 1) > chunk.past + 1 - chunk.first:
        return False
    if chunk is layer.pending:
        return query.shape[2] == chunk.tokens and query.device == chunk.layout[4]
    # A later layer reads what an earlier one stored.
    return (
        pattern.within is None
        and layer.is_latest(chunk)
        and (layer.shared or not layer.is_sliding)
        and layer.store is not None
        and query.shape[2] <= max(layer.store.lengths)
    )


def _needs_stock(eager: bool, module: Any, kwargs: dict[str, Any]) -> bool:
    if kwargs.get("dropout") or kwargs.get("position_bias") is not None:
        return True
    if not eager:
        return False
    if kwargs.get("output_attentions") or UNFUSED in vars(module):
        return True
    return any(kwargs.get(name) is not None for name in _extra_arguments(module.__class__))


@cache
def eager_function(module_class: Any) -> Attention:
    """Each model has its own, which its attention module names but does not hand over."""
    for owner in module_class.__mro__:
        for member in vars(owner).values():
            if inspect.isfunction(member):
                function = inspect.unwrap(member)
                for name in function.__code__.co_names:
                    if "eager_attention" in name and callable(function.__globals__.get(name)):
                        return function.__globals__[name]
    raise ValueError(f"Cannot find the eager attention of {module_class.__name__}. Load it with another attention.")


@cache
def _extra_arguments(module_class: Any) -> tuple[str, ...]:
    names = list(inspect.signature(eager_function(module_class)).parameters)[5:]
    return tuple(name for name in names if name not in _UNDERSTOOD)


for _stock, _mask in (("sdpa", sdpa_mask), ("eager", eager_mask)):
    AttentionInterface.register(NAME_FOR[_stock], partial(attention, _stock == "eager"))
    AttentionMaskInterface.register(NAME_FOR[_stock], partial(make_mask, _mask))
