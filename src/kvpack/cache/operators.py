"""`LayerCache` calls as torch operators, so that `torch.compile` keeps one graph around them.

The bookkeeping is Python that cannot be traced, so each call is opaque. A handle names the cache, and calls that store
declare that they write to it, which keeps all calls to one cache in their order.
"""

from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from kvpack.backends.call import AttentionOptions

_CACHES: WeakValueDictionary[int, Any] = WeakValueDictionary()
# A replay would skip the bookkeeping. Before torch had this tag, the handle on the CPU ruled out CUDA graphs.
_TAGS: dict[str, Any] = {"tags": (torch.Tag.cudagraph_unsafe,)} if hasattr(torch.Tag, "cudagraph_unsafe") else {}


def handle_of(cache: object) -> Tensor:
    _CACHES[id(cache)] = cache
    with torch.inference_mode(False):
        return torch.tensor([id(cache)], dtype=torch.int64, device="cpu")


@torch.library.custom_op("kvpack::layer_step", mutates_args=("handle",), **_TAGS)
def step(
    handle: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    padding: list[int] | None,
    mask: Tensor | None,
    scale: float | None,
    window: int | None,
    chunk: int | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    options = AttentionOptions(scale, window, chunk, softcap, sinks)
    return _CACHES[int(handle)].step(q, k, v, options, padding=padding, mask=mask).contiguous()


@torch.library.custom_op("kvpack::layer_append", mutates_args=("handle",), **_TAGS)
def append(handle: Tensor, k: Tensor, v: Tensor, queries: Tensor | None, padding: list[int] | None) -> None:
    _CACHES[int(handle)].append(k, v, queries=queries, padding=padding)


@torch.library.custom_op("kvpack::layer_attend", mutates_args=(), **_TAGS)
def attend(
    handle: Tensor,
    q: Tensor,
    value_dim: int,
    scale: float | None,
    window: int | None,
    chunk: int | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    return _CACHES[int(handle)].attend(q, AttentionOptions(scale, window, chunk, softcap, sinks))


step.register_fake(lambda handle, q, k, v, *rest: q.new_empty(*q.shape[:-1], v.shape[-1]))
append.register_fake(lambda *arguments: None)
attend.register_fake(lambda handle, q, value_dim, *rest: q.new_empty(*q.shape[:-1], value_dim))
