"""What one process of the model benchmark does. It holds one model, and a cache for each context, between calls."""

from __future__ import annotations

import contextlib
import logging
import resource
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache

from kvpack.inference import prompts
from kvpack.inference.loading import load_weights
from kvpack.integrations.transformers import PackedCache, enable
from kvpack.plumbing.notices import logger

STOCK = "stock"
WARM_UP_TOKENS = 64

_state = SimpleNamespace()


@dataclass(frozen=True)
class Setup:
    model: str
    dtype: torch.dtype
    device: torch.device
    threads: int
    beams: int
    chunk_tokens: int | None  # None reads the prompt in one pass, as generate() does


class Prompt(NamedTuple):
    seconds: float
    peak_bytes: int
    load_seconds: float | None


def load(setup: Setup, kv_cache_dtype: str) -> None:
    torch.set_num_threads(setup.threads)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    logger.setLevel(logging.ERROR)  # the parent has said what there is to say, and random tokens are no test of quality
    _state.setup, _state.model = setup, load_weights(setup.model, setup.dtype, setup.device)
    _state.plan = None if kv_cache_dtype == STOCK else enable(_state.model, kv_cache_dtype)
    _state.caches = {}
    _read(WARM_UP_TOKENS)


def read_prompt(context: int) -> Prompt:
    _state.caches.pop(context, None)
    others = sum(map(cache_bytes, _state.caches))
    _reset_peak()
    cache, seconds = _read(context)
    prompt = Prompt(seconds, _peak_bytes() - others, _time_loading(cache))
    cache.reorder_cache(torch.zeros(_state.setup.beams, dtype=torch.long, device=_state.setup.device))
    _state.caches[context] = cache
    decode(context, 1)
    return prompt


def decode(context: int, steps: int) -> float:
    """Seconds per step. Tokens and beam parents are random but the same in every process, so all do equal work."""
    setup, cache = _state.setup, _state.caches[context]
    tokens = _random_tokens(setup.beams, steps)
    parents = torch.randint(setup.beams, (steps, setup.beams)).to(setup.device)
    start = time.perf_counter()
    for step in range(steps):
        _state.model(tokens[:, step, None], cache=cache, use_cache=True).logits.argmax(-1).tolist()
        if setup.beams > 1:
            cache.reorder_cache(parents[step])
    return (time.perf_counter() - start) / steps


def cache_bytes(context: int) -> int:
    cache = _state.caches[context]
    if _state.plan is not None:
        return cache.nbytes
    held = [getattr(layer, side, None) for layer in cache.layers for side in ("keys", "values")]
    return sum(tensor.nbytes for tensor in held if tensor is not None)


def _read(tokens: int) -> tuple[Any, float]:
    model, ids = _state.model, _random_tokens(1, tokens)
    cache = DynamicCache(config=model.config) if _state.plan is None else PackedCache(model.config, _state.plan)
    start = time.perf_counter()
    prompts.read_prompt(model, ids, cache, chunk_tokens=_state.setup.chunk_tokens or tokens).argmax().item()
    return cache, time.perf_counter() - start


def _random_tokens(batch: int, tokens: int) -> torch.Tensor:
    vocabulary = _state.model.get_input_embeddings().num_embeddings
    return torch.randint(vocabulary, (batch, tokens)).to(_state.setup.device)


def _time_loading(cache: Any) -> float | None:
    if _state.plan is None:
        return None
    with tempfile.TemporaryDirectory() as folder:
        cache.save(path := Path(folder) / "prompt.safetensors")
        start = time.perf_counter()
        PackedCache.load(path, _state.model.config)
        return time.perf_counter() - start


def _reset_peak() -> None:
    """Loading the weights can take more memory than a prompt does."""
    if _state.setup.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(_state.setup.device)
    with contextlib.suppress(OSError):  # only Linux can do this for a process
        Path("/proc/self/clear_refs").write_text("5")


def _peak_bytes() -> int:
    if _state.setup.device.type == "cuda":
        return torch.cuda.max_memory_allocated(_state.setup.device)
    if sys.platform == "linux":  # where getrusage would count the parent's peak too
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
