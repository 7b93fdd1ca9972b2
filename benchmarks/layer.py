"""One layer beyond plain decoding: the fixed cost of a step, a prompt chunk over a long past, and a million tokens."""

import argparse
import copy
import time
from collections.abc import Callable
from functools import partial

import psutil
import torch
from torch.nn.functional import scaled_dot_product_attention

from kvpack import LayerCache
from kvpack.bench.timing import median_seconds
from kvpack.cli.console.output import format_bytes, print_table
from kvpack.methods.pages import PAGE_TOKENS

CPU = torch.device("cpu")


def filled(name: str, kv_heads: int, head_dim: int, tokens: int) -> LayerCache:
    layer = LayerCache(name, kv_heads, head_dim)
    layer.append(*torch.randn(2, 1, kv_heads, tokens, head_dim))
    return layer


def short_steps() -> None:
    """A page's worth of steps after 64 tokens, so that one sealing is included, beside torch's append and attention."""
    rows = []
    for heads, kv_heads, head_dim in ((1, 1, 16), (9, 3, 64), (32, 8, 128)):
        q, (k, v) = torch.randn(1, heads, 1, head_dim), torch.randn(2, 1, kv_heads, 1, head_dim)
        past = torch.randn(1, kv_heads, PAGE_TOKENS, head_dim)
        layers = [filled("pack4", kv_heads, head_dim, PAGE_TOKENS) for _ in range(52)]

        def ours(layers: list[LayerCache], *chunk: torch.Tensor) -> None:
            layer = layers.pop()
            for _ in range(PAGE_TOKENS):
                layer.step(*chunk)

        def stock(past: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
            keys = values = past
            for _ in range(PAGE_TOKENS):
                keys, values = torch.cat([keys, k], 2), torch.cat([values, v], 2)
                scaled_dot_product_attention(q.view(1, k.shape[1], -1, q.shape[3]), keys, values)

        candidates = {"ours": partial(ours, layers, q, k, v), "torch": partial(stock, past, q, k, v)}
        seconds = median_seconds(candidates, len(layers) - 1, CPU)
        rows.append([f"{heads}/{kv_heads}x{head_dim}", *(f"{s / PAGE_TOKENS * 1e6:.1f}" for s in seconds.values())])
    print_table(["heads", "pack4 step, us", "torch, us"], rows)


def prompt_chunk(past: int = 32768, tokens: int = 512) -> None:
    """torch's folded form needs no causal mask here, which favours it a little."""
    q, (k, v) = torch.randn(1, 32, tokens, 128), torch.randn(2, 1, 8, past + tokens, 128)
    candidates: dict[str, Callable[[], object]] = {}
    for dtype in (torch.float32, torch.bfloat16):
        inputs = [x.to(dtype) for x in (q.view(1, 8, -1, 128), k, v)]
        candidates[str(dtype)] = partial(scaled_dot_product_attention, *inputs)
    peers = list(candidates)

    def step(layer: LayerCache) -> None:
        copy.deepcopy(layer).step(q, k[:, :, past:], v[:, :, past:])

    for name in ("pack4", "pack8", "int8", "nvfp4", "fp8_e4m3", "bfloat16"):
        candidates[name] = partial(step, filled(name, 8, 128, past))
    seconds = median_seconds(candidates, 3, CPU)
    fastest = min(seconds[peer] for peer in peers)
    rows = [[name, f"{taken:.2f}", f"{taken / fastest:.2f}x"] for name, taken in seconds.items()]
    print_table([f"{tokens} tokens over {past:,}", "seconds", "of torch's time"], rows)


def growth(step: int = 4000) -> None:
    layer, rows = LayerCache("pack4", 8, 128), []
    q, (k, v) = torch.randn(1, 32, 1, 128), torch.randn(2, 1, 8, step, 128)
    before, appending = psutil.Process().memory_info().rss, 0.0
    for tokens in range(step, 1_000_001, step):
        start = time.perf_counter()
        layer.append(k, v)
        appending += time.perf_counter() - start
        if tokens in (100_000, 300_000, 1_000_000):
            attending = median_seconds({"attend": partial(layer.attend, q)}, 9, CPU)["attend"]
            resident = psutil.Process().memory_info().rss - before
            times = f"{appending:.2f}", f"{attending * 1e3:.1f}"
            rows.append([f"{tokens:,}", *times, format_bytes(layer.nbytes), format_bytes(resident)])
    print_table(["pack4 tokens", "append, s", "attend, ms", "nbytes", "resident"], rows)


if __name__ == "__main__":
    parts = {"growth": growth, "steps": short_steps, "chunk": prompt_chunk}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    for part in [args.only] if args.only else parts:
        parts[part]()
        print()
