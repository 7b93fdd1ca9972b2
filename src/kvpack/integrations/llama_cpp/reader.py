"""Measuring inside llama.cpp: a `kvpack.measuring.reader.Reader` on its real caches."""

from __future__ import annotations

import ctypes
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

from kvpack.backends.call import AttentionOptions
from kvpack.integrations.llama_cpp.driver import Model, Session
from kvpack.integrations.llama_cpp.settings import digest_of, model_files
from kvpack.measuring.reader import Attention, Candidate, Footprint, Observer
from kvpack.measuring.tokens import Tokenizer
from kvpack.methods import CacheSpec
from kvpack.methods.pages import PAGE_TOKENS
from kvpack.planning import Plan
from kvpack.planning.engines.llama_cpp import BLOCK_TYPES, OWN_CACHE, cache_types, layer_bytes

_KEYS, _VALUES, _SINKS, _QUERIES = range(4)  # Role in driver.cpp
_EXACT = ("f16", "f16")
#: For the tokens that follow a prompt. A longer continuation moves to a larger cache.
_ROOM = 1024


def tokenizer_of(model: Model) -> Tokenizer:
    marked, plain = model.encode("a", with_start=True), model.encode("a")
    start, turn = tuple(marked[: marked.index(plain[0])]), None
    if chat := model.chat_around("kvpack-message"):
        before, after = (model.encode(part, parse_special=True) for part in chat.split("kvpack-message", 1))
        turn = before if tuple(before[: len(start)]) == start else [*start, *before], after
    return Tokenizer(
        model.encode, model.decode, start, frozenset(filter(model.ends_answer, range(model.vocabulary_size))), turn
    )


class GgufReader:
    why_no_gradients: str | None = "llama.cpp has no backward pass"

    def __init__(self, plan: Plan, threads: int | None) -> None:
        self.plan, self.positions = plan, plan.checkpoint.max_context
        self.threads = threads or psutil.cpu_count(logical=False) or 1
        self.files = model_files(plan)
        self.model = Model(self.files[0])
        self.tokenizer = tokenizer_of(self.model)
        self._latest: _Context | None = None
        self._exact: tuple[list[int], Any] = [], None  # the last prompt that was read exactly, and its state

    def identity(self) -> Any:
        return "gguf", digest_of(self.files)

    def read(
        self, prompt: Sequence[int], candidate: Candidate | None = None, observer: Observer | None = None
    ) -> _Context:
        if self._latest:
            self._latest.session.close()
        spec = candidate.spec if candidate else None
        context = self._latest = _Context(self, spec, len(prompt) + _ROOM)
        # The backend packs an f16 state as it arrives, which spares a pass over the prompt.
        if candidate and not candidate.sees_queries and context.packed and self._exact[0] == list(prompt):
            context.session.restore(self._exact[1])
        else:
            context.watcher.watch(observer, context.session.read, prompt)
        context.mark()
        if candidate is None:
            self._exact = list(prompt), context.marked
        return context


class _Context:
    def __init__(self, reader: GgufReader, spec: CacheSpec | None, cells: int) -> None:
        self.reader, self.spec, self.watcher = reader, spec, _Watcher(reader.plan)
        self.cache = _EXACT if spec is None else _cache_for(spec)
        self.packed = isinstance(self.cache, str)
        self._open(cells)

    def _open(self, cells: int) -> None:
        watch, self.cells = None if self.spec else self.watcher.notice, cells
        self.session = Session(self.reader.model, self.cache, cells, self.reader.threads, watch=watch)

    def mark(self) -> None:
        self.marked, self.prompt_tokens = self.session.save(), self.session.length()

    def rewind(self) -> None:
        if self.session.length() > self.prompt_tokens:
            self.session.restore(self.marked)

    def feed(self, tokens: Sequence[int], observer: Observer | None = None) -> Tensor:
        if (start := self.session.length()) + len(tokens) > self.cells:
            state = self.session.save()
            self._open(2 * (start + len(tokens)))
            self.session.restore(state)
        # Tokens within one page see the same exact rows together as each would alone.
        bounds = sorted({0, *range(-start % PAGE_TOKENS, len(tokens), PAGE_TOKENS), len(tokens)})
        parts = (self.session.predict(tokens[first:last]) for first, last in pairwise(bounds))
        return torch.from_numpy(np.concatenate(self.watcher.watch(observer, list, parts)))

    def footprint(self) -> Footprint:
        layers = [layer for layer in self.reader.plan.layers if layer.format]
        if not isinstance(self.cache, str):
            bits = sum(BLOCK_TYPES[name].bits if name in BLOCK_TYPES else int(name[-2:]) for name in self.cache) / 2
            return Footprint(OWN_CACHE, bits, bits)
        assert self.spec is not None
        tokens = self.session.length() + -self.session.length() % PAGE_TOKENS

        def total(spec: CacheSpec, sequences: int) -> int:
            return sum(layer_bytes(each.geometry, spec.for_layer(each.index), tokens, sequences) for each in layers)

        values = total(CacheSpec.parse("float16"), 0) / 2
        return Footprint("cpu", 8 * total(self.spec, 1) / values, 8 * total(self.spec, 0) / values)


def _cache_for(spec: CacheSpec) -> str | tuple[str, str]:
    if types := cache_types(spec):
        return types
    if "+exact" in spec.name:
        raise ValueError(f"llama.cpp has no {spec.name}. Use q8_0, q4_0 or one of kvpack's formats.")
    return spec.name


class _Watcher:
    """Gathers each layer's tensors over the micro-batches of one `read` or `feed`."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.is_on = plan, False
        self.seen: dict[tuple[int, int], list[Tensor]] = defaultdict(list)
        self.facts: dict[int, tuple[float, float]] = {}
        self.interleaved: dict[int, bool] = {}
        self.reads: dict[int, int] = {}  # how often each layer's cache has been read in this micro-batch

    def watch(self, observer: Observer | None, run: Any, argument: Any) -> Any:
        self.is_on = observer is not None
        result = run(argument)
        seen, self.seen = self.seen, defaultdict(list)
        for layer, role in sorted(seen):
            if observer and role >= _QUERIES and layer < len(self.plan.layers):
                observer(self._attention(layer, torch.cat(seen.pop((layer, role))), seen))
        return result

    def notice(
        self, role: int, layer: int, data: int, sizes: Any, strides: Any, interleaved: bool, scale: float, cap: float
    ) -> None:
        if not self.is_on:
            return
        shape, steps = sizes[:4][::-1], strides[:4][::-1]
        memory = (
            ctypes.c_char * (4 + sum((size - 1) * step for size, step in zip(shape, steps, strict=True)))
        ).from_address(data)
        tensor = torch.from_numpy(np.ndarray(shape, np.float32, memoryview(memory), strides=steps).copy())[0]
        if role == _KEYS:
            self.reads[layer], self.interleaved[layer] = 0, interleaved
        if role == _QUERIES:  # layers that share this cache come after its own
            role, self.facts[layer] = _QUERIES + self.reads[layer], (scale, cap)
            self.reads[layer] += 1
        self.seen[layer, role].append(tensor.transpose(0, 1) if role >= _QUERIES else tensor[0])

    def _attention(self, layer: int, q: Tensor, seen: dict[tuple[int, int], list[Tensor]]) -> Attention:
        geometry, (scale, cap), k = self.plan.layers[layer].geometry, self.facts[layer], torch.cat(seen[layer, _KEYS])
        if geometry.latent:
            k, v = k[:, None].split([geometry.key_dim, k.shape[1] - geometry.key_dim], -1)
        else:
            k, v = (x.unflatten(1, (geometry.kv_heads, -1)) for x in (k, torch.cat(seen[layer, _VALUES])))
            if self.interleaved[layer]:  # into the order of the pages
                q, k = (torch.cat([x[..., 0::2], x[..., 1::2]], -1) for x in (q, k))
        sinks = seen[layer, _SINKS][0][0] if (layer, _SINKS) in seen else None
        options = AttentionOptions(scale=scale, softcap=cap or None, window=geometry.window, sinks=sinks)
        q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
        return Attention(layer, q, k, v, options, latent=geometry.latent)
