"""Decode attention by format, beside torch's fastest form and beside a plain read of memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from kvpack.bench.machine import cold_bytes, free_bytes, half_dtype, memory_readers
from kvpack.bench.timing import median_device_seconds, using_threads
from kvpack.cache.layer import LayerCache
from kvpack.methods import LayerFormat
from kvpack.methods.pages import PAGE_TOKENS

# A tiny cache would need thousands of layers to leave the processor's own; its time is all overhead anyway.
MAX_LAYERS = 256
# Methods without kernels are bound by arithmetic, so more layers would only take longer.
SLOW_PATH_LAYERS = 2
CPU_PEER_DTYPES = ("float32", "bfloat16", "float16")


@dataclass(frozen=True)
class Case:
    query_heads: int
    kv_heads: int
    head_dim: int
    context: int
    batch: int
    threads: int

    @property
    def values(self) -> int:
        """The numbers in one layer's keys and values."""
        return 2 * self.batch * self.kv_heads * self.context * self.head_dim

    @property
    def shape(self) -> str:
        return f"{self.query_heads}/{self.kv_heads}x{self.head_dim}"


@dataclass(frozen=True)
class Timing:
    name: str
    backend: str  # "sdpa" for torch's own attention
    layers: int
    ms_per_layer: float
    speedup: float  # over the fastest peer
    bits_per_value: float  # everything that the cache holds
    payload_gb_per_s: float  # codes and scales only
    share_of_memory_speed: float
    error: float  # relative, against float64 attention over the stored values of one KV head


@dataclass(frozen=True)
class CaseResult:
    case: Case
    fastest_peer: str
    memory_gb_per_s: float
    peers: list[Timing]
    formats: list[Timing]


@dataclass(frozen=True)
class Candidate:
    name: str
    backend: str
    layers: list[Callable[[], Tensor]]
    nbytes: int
    payload_bytes: float
    error: float

    def run(self) -> None:
        for attend in self.layers:
            attend()


@torch.no_grad()
def measure_case(
    case: Case,
    formats: Sequence[LayerFormat],
    dtype: torch.dtype,
    device: torch.device,
    rounds: int,
    other_peers: Callable[[Tensor, Tensor, Tensor], list[Candidate]] = lambda q, k, v: [],
) -> CaseResult:
    check_case(case, formats, device)
    with using_threads(case.threads):
        generator = torch.Generator(device).manual_seed(0)
        noise = partial(torch.randn, generator=generator, dtype=dtype, device=device)
        q = noise(case.batch, case.query_heads, 1, case.head_dim)
        k, v = (noise(case.batch, case.kv_heads, case.context, case.head_dim) for _ in range(2))
        peers = [
            _torch_peer(name, q, k, v) for name in (CPU_PEER_DTYPES if device.type == "cpu" else [half_dtype(device)])
        ]
        peers += other_peers(q, k, v)
        ours = [_packed(layer_format, case, q, k, v) for layer_format in formats]
        read_bytes, readers = memory_readers(device)
        runs = {each.name: each.run for each in peers + ours} | readers
        seconds = median_device_seconds(runs, {each.name for each in ours if each.backend == "torch"}, rounds, device)

    memory_speed = read_bytes / min(seconds[name] for name in readers)
    per_layer = {each.name: seconds[each.name] / len(each.layers) for each in peers + ours}
    fastest = min((peer.name for peer in peers), key=per_layer.__getitem__)

    def timing(each: Candidate) -> Timing:
        speed = each.payload_bytes / per_layer[each.name]
        return Timing(
            name=each.name,
            backend=each.backend,
            layers=len(each.layers),
            ms_per_layer=per_layer[each.name] * 1e3,
            speedup=per_layer[fastest] / per_layer[each.name],
            bits_per_value=8 * each.nbytes / case.values,
            payload_gb_per_s=speed / 1e9,
            share_of_memory_speed=speed / memory_speed,
            error=each.error,
        )

    return CaseResult(case, fastest, memory_speed / 1e9, list(map(timing, peers)), list(map(timing, ours)))


def check_case(case: Case, formats: Sequence[LayerFormat], device: torch.device) -> None:
    for layer_format in formats:
        if reasons := layer_format.why_not(case.head_dim, case.head_dim):
            raise ValueError("; ".join(reasons) + ".")
    # The inputs, the peers, one dequantized copy and the memory test, and then our own.
    layer_bytes = [case.values * size for size in (4, 4, 2, 2, 4)] + [0] + [_payload(each, case) for each in formats]
    needed, free = sum(max(size, cold_bytes(device)) for size in layer_bytes), free_bytes(device)
    if needed > free:
        raise ValueError(
            f"Timing {case.shape} at {case.context:,} tokens and batch {case.batch} needs {needed / 2**30:,.1f} GiB, "
            f"but {free / 2**30:.1f} GiB are free. Use a shorter context, a smaller batch or fewer formats."
        )


def _torch_peer(dtype_name: str, q: Tensor, k: Tensor, v: Tensor) -> Candidate:
    dtype = getattr(torch, dtype_name)
    # With its group folded into the token axis, each key is read once. That is much faster than enable_gqa.
    folded = q.to(dtype).view(k.shape[0], k.shape[1], -1, q.shape[3])
    nbytes = 2 * k.numel() * dtype.itemsize
    caches = [(k.to(dtype, copy=True), v.to(dtype, copy=True)) for _ in range(layer_count(nbytes, q.device))]
    layers: list[Callable[[], Tensor]] = [partial(scaled_dot_product_attention, folded, *cache) for cache in caches]
    error = kernel_error(layers[0]().reshape(q.shape), folded.view(q.shape), *caches[0])
    return Candidate(f"torch {dtype_name}", "sdpa", layers, nbytes, nbytes, error)


def _packed(layer_format: LayerFormat, case: Case, q: Tensor, k: Tensor, v: Tensor) -> Candidate:
    def filled() -> LayerCache:
        cache = LayerCache(layer_format, case.kv_heads, case.head_dim, q.dtype, device=q.device)
        cache.append(k, v)
        return cache

    first, payload = filled(), _payload(layer_format, case)
    count = SLOW_PATH_LAYERS if first.backend == "torch" else layer_count(payload, q.device)
    caches = [first, *(filled() for _ in range(count - 1))]
    error = kernel_error(first.attend(q), q, *first.dequantize(torch.float32))
    layers: list[Callable[[], Tensor]] = [partial(cache.attend, q) for cache in caches]
    return Candidate(layer_format.name, first.backend, layers, first.nbytes, payload, error)


def _payload(layer_format: LayerFormat, case: Case) -> float:
    block = layer_format.block_bytes(case.kv_heads, case.head_dim, case.head_dim)
    return block * case.batch * case.context / PAGE_TOKENS


def layer_count(layer_bytes: float, device: torch.device) -> int:
    """As in a real model, a layer's cache has left the processor by the time that it is read again."""
    return min(int(cold_bytes(device) // layer_bytes) + 1, MAX_LAYERS)


def kernel_error(out: Tensor, q: Tensor, k: Tensor, v: Tensor) -> float:
    group = q.shape[1] // k.shape[1]
    queries, keys, values, got = (x.cpu().double() for x in (q[0, :group, 0], k[0, 0], v[0, 0], out[0, :group, 0]))
    exact = (queries @ keys.T * q.shape[3] ** -0.5).softmax(-1) @ values
    return float((got - exact).norm() / exact.norm())
