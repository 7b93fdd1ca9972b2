"""The 16-bit kernels that a GPU user would otherwise run, and the context from which a format beats them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

from kvpack.bench.attention import Candidate, CaseResult, kernel_error, layer_count
from kvpack.bench.machine import half_dtype
from kvpack.methods.pages import PAGE_TOKENS, pages_for
from kvpack.plumbing.notices import warn_once

FLASHINFER_WORKSPACE_BYTES = 2**27

Layer = Callable[[], Tensor]


@dataclass(frozen=True)
class BreakEven:
    name: str
    shape: str
    batch: int
    #: From this context on, the format was as fast as the fastest peer. None if it was slower at the longest.
    context: int | None
    #: It was faster at every context that was timed, so the true figure is at most the one above.
    at_most: bool


def gpu_peers(q: Tensor, k: Tensor, v: Tensor) -> list[Candidate]:
    """Torch's flash attention and, if it is installed, FlashInfer. One that cannot run here is left out."""
    dtype_name = half_dtype(q.device)
    q, k, v = (x.to(getattr(torch, dtype_name)) for x in (q, k, v))
    makers = {"flash": _flash_layers} | ({"flashinfer": _flashinfer_layers} if find_spec("flashinfer") else {})
    peers, nbytes = [], k.nbytes + v.nbytes
    for name, make in makers.items():
        try:
            layers = make(q, k, v, layer_count(nbytes, q.device))
            error = kernel_error(layers[0]().reshape(q.shape), q, k, v)
        except Exception as failure:  # each library refuses a card or a shape in its own way
            cause = str(failure).strip().partition("\n")[0]
            warn_once(f"The peer '{name}' is left out, because it cannot run here: {cause}")
        else:
            peers.append(
                Candidate(f"{name} {dtype_name}", "sdpa" if name == "flash" else name, layers, nbytes, nbytes, error)
            )
    return peers


def _flash_layers(q: Tensor, k: Tensor, v: Tensor, count: int) -> list[Layer]:
    def attend(keys: Tensor, values: Tensor) -> Tensor:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return scaled_dot_product_attention(q, keys, values, enable_gqa=True)

    return [partial(attend, k.clone(), v.clone()) for _ in range(count)]


def _flashinfer_layers(q: Tensor, k: Tensor, v: Tensor, count: int) -> list[Layer]:
    (batch, kv_heads, context, head_dim), device = k.shape, q.device
    pages = pages_for(context)
    workspace = torch.zeros(FLASHINFER_WORKSPACE_BYTES, dtype=torch.uint8, device=device)
    wrapper = import_module("flashinfer").BatchDecodeWithPagedKVCacheWrapper(workspace, "HND", use_tensor_cores=True)
    numbers = partial(torch.arange, dtype=torch.int32, device=device)
    last_page = torch.full((batch,), (context - 1) % PAGE_TOKENS + 1, dtype=torch.int32, device=device)
    table = numbers(batch + 1) * pages, numbers(batch * pages), last_page
    wrapper.plan(*table, q.shape[1], kv_heads, head_dim, PAGE_TOKENS, q_data_type=q.dtype, kv_data_type=q.dtype)

    def paged(rows: Tensor) -> Tensor:
        by_page = pad(rows, (0, 0, 0, -context % PAGE_TOKENS)).unflatten(2, (pages, PAGE_TOKENS)).transpose(1, 2)
        return by_page.clone(memory_format=torch.contiguous_format).flatten(0, 1)

    return [partial(wrapper.run, q[:, :, 0], (paged(k), paged(v))) for _ in range(count)]


def break_even(results: Sequence[CaseResult]) -> list[BreakEven]:
    """For each format, shape and batch that was timed at several contexts. Times are linear between those."""
    extra_ms: dict[tuple[str, str, int], dict[int, float]] = defaultdict(dict)
    for result in results:
        case, peer_ms = result.case, min(peer.ms_per_layer for peer in result.peers)
        for timing in result.formats:
            extra_ms[timing.name, case.shape, case.batch][case.context] = timing.ms_per_layer - peer_ms
    return [BreakEven(*key, *_crossing(extra)) for key, extra in extra_ms.items() if len(extra) > 1]


def _crossing(extra_ms: dict[int, float]) -> tuple[int | None, bool]:
    slower = max((context for context, extra in extra_ms.items() if extra > 0), default=None)
    if slower is None:
        return min(extra_ms), True
    faster = min((context for context in extra_ms if context > slower), default=None)
    if faster is None:
        return None, False
    share = extra_ms[slower] / (extra_ms[slower] - extra_ms[faster])
    return round(slower + share * (faster - slower)), False
