"""A forward pass as operators, so that torch.compile keeps one graph whatever the cache holds.

The operators are opaque, and find their cache through a handle. Usually they also keep its books, and declare that
they write to the handle, which keeps them in order. Inside `graph_step` the books are kept beforehand, and a layer's
operator only launches kernels, so a CUDA graph can replay it.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from kvpack.backends.call import AttentionOptions
from kvpack.backends.faults import is_cuda_fault
from kvpack.backends.partial import Partial, attend_rows, visibility
from kvpack.cache.checks import RefuseGradients
from kvpack.cache.operators import HOST_TAGS, OWNERS
from kvpack.cache.store import Step
from kvpack.integrations.transformers import padding as pads
from kvpack.integrations.transformers.batch import Batch
from kvpack.integrations.transformers.masks import UNUSUAL_MASK
from kvpack.integrations.transformers.passes import ShownMask
from kvpack.integrations.transformers.protocol import Handoff
from kvpack.plumbing.notices import warn_once

#: Enabled models by the id of their config, since a compiled `forward` runs none of its model's hooks.
ENABLED: WeakValueDictionary[int, Any] = WeakValueDictionary()
HANDLE_BYTES, HANDLES_AT_ONCE = 16, 256
RESERVED_AT_ONCE = 4096  # tokens; each move of the cache has the graph recorded again


@dataclass
class Graphs:
    """What a cache remembers for the steps that run in a graph."""

    #: Inside `graph_step`, what names the cache to the operators.
    handle: Tensor | None = None
    #: The last such handle, and the steps whose addresses it stands for.
    bound: tuple[list[Step], Tensor] | None = None
    reserved: int = 0  # tokens for each sequence
    expected: int = 0  # where `generate` will stop


def traced_attention(handoff: Handoff, query: Tensor, options: AttentionOptions) -> Tensor:
    """[batch, tokens, heads, width]"""
    cache, fresh = handoff.cache, not handoff.stored
    handoff.stored = True
    chunk = query, handoff.keys, handoff.values
    differentiated = torch.is_grad_enabled() and any(x.requires_grad for x in chunk)
    arguments = handoff.layer.index, fresh, *([x.detach() for x in chunk] if differentiated else chunk), *options
    if cache.graphs.handle is not None:
        out = torch.ops.kvpack.launch_layer(cache.graphs.handle, *arguments)
    else:
        out = torch.ops.kvpack.run_layer(cache.handle, *arguments)
    return _RefuseTracedGradients.apply(out, query) if differentiated else out


class _RefuseTracedGradients(torch.autograd.Function):
    """A backward pass is traced with the forward one, so it may only fail when it runs."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, query: Tensor) -> Tensor:
        ctx.save_for_backward(query)
        return out.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, torch.ops.kvpack.no_gradient(*ctx.saved_tensors, gradient)


def _announce(handle: Tensor, rows: int, tokens: int, attention_mask: Tensor | None) -> None:
    cache = OWNERS[int(handle)]
    if not cache.batch.columns and (model := ENABLED.get(id(cache.config))) is not None:
        model._kvpack.equip(cache, model)
    cache.batch.announce(tokens)
    cache.batch.show_mask(attention_mask, rows)


def _length(handle: Tensor, layer: int) -> Tensor:
    return torch.tensor(OWNERS[int(handle)].batch.length(layer))


def _run_layer(handle: Tensor, layer: int, fresh: bool, q: Tensor, k: Tensor, v: Tensor, *limits: Any) -> Tensor:
    batch: Batch = OWNERS[int(handle) if handle.dtype is torch.int64 else -handle.data_ptr()].batch
    options = AttentionOptions(*limits)
    if not batch.mask.plain and not _kernels_follow(batch, options, q.shape[2]):
        out = _attend_by_columns(batch, layer, fresh, q, k, v, options)
    elif fresh:
        out = batch.attend(batch.take(layer, k, v), q, options)
    else:
        out = batch.attend_stored(layer, q, options)
    return out.transpose(1, 2).contiguous()


def _kernels_follow(batch: Batch, options: AttentionOptions, tokens: int) -> bool:
    shown, as_stored, _ = batch.mask
    return shown is None or (as_stored and pads.suits_kernels(shown, shown.shape[1] - tokens, *options[1:3]))


def _attend_by_columns(
    batch: Batch, layer: int, fresh: bool, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions
) -> Tensor:
    """For padding that the kernels cannot follow, which a trace cannot foresee."""
    shown = batch.mask.padding
    assert shown is not None
    if (columns := shown.shape[1]) > k.shape[2]:
        warn_once(UNUSUAL_MASK)
    if fresh:
        keys, values = batch.take(layer, k, v).materialize()
    else:
        window, past = batch.windows[layer], columns - k.shape[2]
        earlier = batch.read(layer, max(past - window + 1, 0) if window else 0, past)
        keys, values = (torch.cat([old.to(new), new], 2) for old, new in zip(earlier, (k, v), strict=True))
    if batch.model.stores[layer].config.latent:
        keys, values = torch.cat([keys, values], 3), keys
    visible = visible_columns(shown, q.shape[2], keys.shape[2], options, q.device)
    parts = (attend_rows(*row, options) for row in zip(q, keys, values, visible, strict=True))
    sinks = Partial.of_sinks(q[0], values.shape[3], options.sinks)
    return torch.stack([part.merge(sinks).out for part in parts]).to(q.dtype)


def visible_columns(shown: pads.Flags, queries: int, keys: int, options: AttentionOptions, device: Any) -> Tensor:
    """bool [batch, queries, keys] for the last columns. Chunks count from the end of each row's left padding."""
    columns, real = torch.arange(shown.shape[1]), torch.from_numpy(~shown)
    starts = (shown & ~pads.after_tokens(shown)).sum(1).tolist()
    rows = [visibility(columns[-queries:] - start, columns[-keys:] - start, options) for start in starts]
    return (torch.stack(rows) & real[:, None, -keys:]).to(device)


# `torch.library.custom_op` would cost several times the rest of a layer's call.
_LIBRARY = torch.library.Library("kvpack", "FRAGMENT")
_LAYER = (
    "int layer, bool fresh, Tensor q, Tensor k, Tensor v, float? scale, int? window, int? chunk, float? softcap, "
    "Tensor? sinks) -> Tensor"
)


def _layer_output(handle: Tensor, layer: int, fresh: bool, q: Tensor, k: Tensor, v: Tensor, *limits: Any) -> Tensor:
    summed = v if q.shape[3] == k.shape[3] else k  # a latent's queries are wider than its keys
    return q.new_empty(q.shape[0], q.shape[2], q.shape[1], summed.shape[3])


for _schema, _function, _fake, _tags in (
    (
        "announce(Tensor(a!) handle, SymInt rows, SymInt tokens, Tensor? mask) -> ()",
        _announce,
        lambda *_: None,
        HOST_TAGS,
    ),
    ("length(Tensor handle, int layer) -> Tensor", _length, lambda handle, _: handle.new_empty(()), HOST_TAGS),
    (f"run_layer(Tensor(a!) handle, {_LAYER}", _run_layer, _layer_output, HOST_TAGS),
    (f"launch_layer(Tensor handle, {_LAYER}", _run_layer, _layer_output, {}),
    (
        "no_gradient(Tensor q, Tensor gradient) -> Tensor",
        RefuseGradients.backward,
        lambda q, _: torch.empty_like(q),
        {},
    ),
):
    _name = _LIBRARY.define(_schema, **_tags)
    _LIBRARY.impl(_name, _function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"kvpack::{_name}", _fake, lib=_LIBRARY)


class _Handles:
    """Hands out tensors whose addresses are never used again.

    Reading a value would wait for the card, so a graph's handle names its cache by its address. torch records a graph
    anew when a static input moves, so a new handle is also how it learns that the cache's memory has moved.
    """

    def __init__(self) -> None:
        self._lock, self._used = threading.Lock(), []  # type: ignore[var-annotated]
        self._free: dict[torch.device, list[Tensor]] = {}

    def new(self, cache: Any, device: torch.device) -> Tensor:
        with self._lock, torch.inference_mode(False):
            if not self._free.get(device):
                self._used.append(torch.zeros(HANDLES_AT_ONCE, HANDLE_BYTES, dtype=torch.uint8, device=device))
                self._free[device] = list(self._used[-1])
            handle = self._free[device].pop().detach()
        torch._dynamo.mark_static_address(handle, guard=False)
        OWNERS[-handle.data_ptr()] = cache
        return handle


_HANDLES = _Handles()


@contextmanager
def graph_step(cache: Any, tokens: int) -> Iterator[None]:
    batch: Batch = cache.batch
    batch.settle()
    if not batch.columns or not batch.mask.plain:
        raise ValueError("A step in a graph continues a prompt that has been read, with padding only on its left.")
    current, batch.mask = batch.begin(batch.rows, tokens), ShownMask()
    steps = batch.model.bind(tokens if batch.recipe.shares_layers else 0)
    if cache.graphs.bound is None or steps != cache.graphs.bound[0]:
        cache.graphs.bound = steps, _HANDLES.new(cache, steps[0].spans.device)
    try:
        current.held, cache.graphs.handle = True, cache.graphs.bound[1]
        yield
        batch.commit()
    except BaseException:
        batch.refuse()  # how far a replay got cannot be known
        raise
    finally:
        cache.graphs.handle = None


def compiled_call(model: Any, compile_config: Any) -> Any:
    """Stands in for the method with which `generate` compiles its decode step."""
    return partial(_decode, model, type(model).get_compiled_call(model, compile_config))


def _decode(model: Any, compiled: Any, **inputs: Any) -> Any:
    cache: Any = inputs.get("cache")
    state = model._kvpack
    if (batch := getattr(cache, "batch", None)) is None:
        return compiled(**inputs)
    ids, batch_is_plain = inputs.get("input_ids"), batch.columns and batch.mask.plain
    if state.cannot_compile or not batch_is_plain or ids is None or ids.shape[1] > 1 or "position_ids" not in inputs:
        return model(**inputs)
    if batch.columns >= cache.graphs.reserved:
        cache.reserve(batch.columns + min(RESERVED_AT_ONCE, max(cache.graphs.expected - batch.columns, 1)))
    inputs["attention_mask"] = None  # it grows with each step, and says nothing new
    with cache.graph_step():
        try:
            return compiled(**inputs)
        except Exception as error:
            if is_cuda_fault(error):
                raise
            # A single token can be stored twice: it overwrites no row that its own attention reads.
            output = model(**inputs)
            state.cannot_compile = True
            cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
            warn_once(f"Compiling the decode step failed, so generate goes on without: {cause}")
            return output
