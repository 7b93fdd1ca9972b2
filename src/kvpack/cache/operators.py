"""`LayerCache` calls as torch operators, so that `torch.compile` keeps one graph around them.

The bookkeeping is Python that cannot be traced, so each call is opaque. A handle names the cache, and calls that store
declare that they write to it, which keeps all calls to one cache in their order.
"""

import itertools
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from kvpack.backends.call import AttentionOptions

OWNERS: WeakValueDictionary[int, Any] = WeakValueDictionary()
_numbers = itertools.count()
# A replay would skip the bookkeeping. Before torch had this tag, the handle on the CPU ruled out CUDA graphs.
HOST_TAGS: dict[str, Any] = {"tags": (torch.Tag.cudagraph_unsafe,)} if hasattr(torch.Tag, "cudagraph_unsafe") else {}


def handle_of(cache: object) -> Tensor:
    OWNERS[number := next(_numbers)] = cache
    with torch.inference_mode(False):
        return torch.tensor([number], dtype=torch.int64, device="cpu")


@torch.library.custom_op("kvpack::layer_step", mutates_args=("handle",), **HOST_TAGS)
def step(
    handle: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    output_dim: int,
    padding: list[int] | None,
    mask: Tensor | None,
    selected: Tensor | None,
    scale: float | None,
    window: int | None,
    chunk: int | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    options = AttentionOptions(scale, window, chunk, softcap, sinks)
    return OWNERS[int(handle)].step(q, k, v, options, padding=padding, mask=mask, selected=selected).contiguous()


@torch.library.custom_op("kvpack::layer_append", mutates_args=("handle",), **HOST_TAGS)
def append(handle: Tensor, k: Tensor, v: Tensor, queries: Tensor | None, padding: list[int] | None) -> None:
    OWNERS[int(handle)].append(k, v, queries=queries, padding=padding)


@torch.library.custom_op("kvpack::layer_attend", mutates_args=(), **HOST_TAGS)
def attend(
    handle: Tensor,
    q: Tensor,
    output_dim: int,
    selected: Tensor | None,
    scale: float | None,
    window: int | None,
    chunk: int | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    return OWNERS[int(handle)].attend(q, AttentionOptions(scale, window, chunk, softcap, sinks), selected=selected)


step.register_fake(lambda handle, q, k, v, output_dim, *rest: q.new_empty(*q.shape[:-1], output_dim))
append.register_fake(lambda *arguments: None)
attend.register_fake(lambda handle, q, output_dim, *rest: q.new_empty(*q.shape[:-1], output_dim))
