"""A cache's layers as torch operators, so that `torch.compile` keeps one graph around them.

The bookkeeping is Python that cannot be traced, so each call is opaque, and a handle names its cache. `run_layer`
declares that it writes to the handle, which keeps the calls to one cache in their order. Where the books were kept
beforehand, `launch_layer` only launches kernels, so a CUDA graph can replay it.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from kvpack.backends.call import AttentionOptions
from kvpack.cache.checks import RefuseGradients

#: By a handle's number. Reading a number on a card would wait for it, so there the negated address stands in.
OWNERS: WeakValueDictionary[int, Any] = WeakValueDictionary()
_numbers = itertools.count()
# `torch.library.custom_op` would cost several times the rest of a layer's call.
_LIBRARY = torch.library.Library("kvpack", "FRAGMENT")
# A replay would skip the bookkeeping. Before torch had this tag, the handle on the CPU ruled out CUDA graphs.
_KEEPS_BOOKS = (torch.Tag.cudagraph_unsafe,) if hasattr(torch.Tag, "cudagraph_unsafe") else ()


def handle_of(owner: object) -> Tensor:
    OWNERS[number := next(_numbers)] = owner
    with torch.inference_mode(False):
        return torch.tensor([number], dtype=torch.int64, device="cpu")


def owner_of(handle: Tensor) -> Any:
    return OWNERS[int(handle) if handle.dtype is torch.int64 else -handle.data_ptr()]


def define(schema: str, function: Callable[..., Any], fake: Callable[..., Any], *, keeps_books: bool = True) -> None:
    name = _LIBRARY.define(schema, tags=_KEEPS_BOOKS if keeps_books else ())
    _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"kvpack::{name}", fake, lib=_LIBRARY)


def traced_layer(
    handle: Tensor,
    layer: int,
    width: int,
    qkv: tuple[Tensor | None, Tensor | None, Tensor | None],
    options: AttentionOptions,
    padding: Sequence[int] | None = None,
    mask: Tensor | None = None,
    selected: Tensor | None = None,
) -> Tensor:
    """In a graph, calls `operate` of the handle's owner with the other arguments. It gives [*q.shape[:3], width].

    Without keys and values, the queries attend to what is stored. With a `width` of 0, the chunk is only stored.
    """
    differentiated = [x for x in qkv if x is not None and x.requires_grad and torch.is_grad_enabled()]
    tensors = [None if x is None else x.detach() for x in qkv] if differentiated else qkv
    operator = torch.ops.kvpack.run_layer if handle.dtype is torch.int64 else torch.ops.kvpack.launch_layer
    out = operator(handle, layer, width, *tensors, padding, mask, selected, *options)
    return _RefuseTracedGradients.apply(out, differentiated[0]) if differentiated and width else out


class _RefuseTracedGradients(torch.autograd.Function):
    """A backward pass is traced with the forward one, so it may only fail when it runs."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, source: Tensor) -> Tensor:
        ctx.save_for_backward(source)
        return out.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, torch.ops.kvpack.no_gradient(*ctx.saved_tensors, gradient)


def _layer(handle: Tensor, layer: int, width: int, q: Any, k: Any, v: Any, *rest: Any) -> Tensor:
    out = owner_of(handle).operate(layer, width, (q, k, v), AttentionOptions(*rest[3:]), *rest[:3])
    return out.contiguous() if width else _layer_output(handle, layer, width, q, k)


def _layer_output(handle: Tensor, layer: int, width: int, q: Any, k: Any, *rest: Any) -> Tensor:
    like = k if q is None else q
    return like.new_empty(*like.shape[:3], width)


_LAYER = (
    "int layer, int width, Tensor? q, Tensor? k, Tensor? v, SymInt[]? padding, Tensor? mask, Tensor? selected, "
    "float? scale, int? window, int? chunk, float? softcap, Tensor? sinks) -> Tensor"
)
define(f"run_layer(Tensor(a!) handle, {_LAYER}", _layer, _layer_output)
define(f"launch_layer(Tensor handle, {_LAYER}", _layer, _layer_output, keeps_books=False)
define(
    "no_gradient(Tensor source, Tensor gradient) -> Tensor",
    RefuseGradients.backward,
    lambda source, _: torch.empty_like(source),
    keeps_books=False,
)
