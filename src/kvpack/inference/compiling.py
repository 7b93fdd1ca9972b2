"""A model's decode step, compiled once for this processor and kept on disk.

It is replayed as a CUDA graph would be: the cache keeps its books around it, and it only launches kernels.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import hashlib
import json
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast

import kvpack
from kvpack.backends.call import AttentionOptions
from kvpack.backends.isa import processor_name
from kvpack.inference.programs import NotCompilable, Program, Replay, write_program
from kvpack.inference.prompts import rotary_switch
from kvpack.integrations.transformers import PackedCache
from kvpack.integrations.transformers.enabling.hooks import enabled_recipe
from kvpack.plumbing.files import atomic_path, cache_folder
from kvpack.plumbing.notices import logger
from kvpack.plumbing.private_transformers import attention_of
from kvpack.plumbing.text import first_line

#: Rises when a kept program would no longer be right.
PROGRAM_VERSION = 2
#: As a share of the largest logit. Compiled code orders its sums differently, and rounds less often in 16 bits.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}
# Whatever the checkpoint's own defaults are.
_PLAIN_GENERATION = {
    **dict.fromkeys(("temperature", "top_p", "top_k", "eos_token_id", "cache_implementation")),
    "do_sample": False,
    "use_cache": True,
    "num_beams": 1,
    "num_return_sequences": 1,
    "pad_token_id": 0,
}

Waiting = Callable[[], AbstractContextManager[Any]]


def compile_step(model: Any, rows: int = 1, waiting: Waiting = nullcontext) -> CompiledStep | None:
    """For an enabled model. If that fails, a notice says why. `waiting` surrounds a compilation that is not on disk."""
    try:
        return CompiledStep(model, rows, waiting)
    except Exception as error:  # a compiler may raise anything
        cause = getattr(error, "inner_exception", error)
        failed = "" if isinstance(cause, NotCompilable) else "it failed: "
        logger.warning("Going on without compiling, because %s%s.", failed, first_line(cause).rstrip("."))
        return None


class CompiledStep:
    """One new token for each of `rows` sequences. The weights must stay the same tensors. For one thread at a time."""

    @torch.no_grad()
    def __init__(self, model: Any, rows: int = 1, waiting: Waiting = nullcontext) -> None:
        self.model, self._folder = model, cache_folder() / "compiled"
        if model.device.type != "cpu":
            raise NotCompilable("that is for a CPU. On a GPU, transformers compiles the step by itself where it can")
        if rotary_switch(model.config):
            raise NotCompilable("this model changes its rotary frequencies with the length of the text")
        cache = PackedCache(model.config, enabled_recipe(model))
        if cache.has_recurrent_state or not cache.all_plain:
            raise NotCompilable("some of this model's layers keep a state of their own, outside kvpack's pages")
        self._example = _example_step(model, cache, rows)
        self._given = {name: x.clone() for name, x in self._example.items() if isinstance(x, Tensor)}
        self._weights = _weights(model)
        path = self._folder / f"step-{self._key()}.json"
        with contextlib.suppress(Exception):  # a file that is missing or damaged is made again
            self._load(Program(*json.loads(path.read_bytes())), cache)
            return
        with waiting():
            self._folder.mkdir(parents=True, exist_ok=True)
            self._load(program := self._write(copy.deepcopy(cache)), cache)
        with atomic_path(path) as unfinished:
            unfinished.write_text(json.dumps(program))

    def accepts(self, cache: Any, inputs: Mapping[str, Any]) -> bool:
        """Whether this pass is like the one that was compiled."""
        if not isinstance(cache, PackedCache) or cache.observer is not None:
            return False
        for name, example in self._given.items():
            if not isinstance(x := inputs.get(name), Tensor) or (x.shape, x.dtype) != (example.shape, example.dtype):
                return False
        return cache.batch.continues_plainly and cache.batch.rows == len(inputs["input_ids"])

    def as_forward(self) -> AbstractContextManager[Any]:
        """Within this block, `generate` takes this step for each token that it can."""
        stock = self.model.forward

        @functools.wraps(stock)
        def forward(*args: Any, **inputs: Any) -> Any:
            cache = inputs.get("cache")
            wants_more = inputs.get("output_hidden_states") or inputs.get("output_attentions")
            if args or wants_more or not self.accepts(cache, inputs):
                return stock(*args, **inputs)
            return CausalLMOutputWithPast(logits=self.run(cache, inputs), cache=cache)

        return mock.patch.object(self.model, "forward", forward)

    def run(self, cache: Any, inputs: Mapping[str, Any]) -> Tensor:
        """The logits [rows, 1, vocabulary] for a pass that it `accepts`, or that a scheduler has planned."""
        for name, given in self._given.items():
            given.copy_(inputs[name])
        with self._stepping(cache):
            return self._replay()

    @contextmanager
    def _stepping(self, cache: Any) -> Iterator[None]:
        with cache.graph_step():
            self._batch = cache.batch
            try:
                yield
            finally:
                del self._batch

    def _bind_layer(self, _: Tensor, layer: int, width: int, q: Tensor, k: Any, v: Any, *rest: Any) -> Any:
        """The operator `launch_layer` on whichever cache is stepping, less the checks that hold for all steps alike."""
        out, options = q.new_empty(*q.shape[:3], width), AttentionOptions(*rest[3:])
        if k is None:
            return out, lambda: out.copy_(self._batch.current.attend_stored(layer, q, options))
        return out, lambda: self._batch.current.layers.run(layer, q, k, v, options, out=out)

    def _bind_length(self, _: Tensor, layer: int) -> Any:
        length = torch.tensor(0)
        return length, lambda: length.fill_(self._batch.length(layer))

    def _tensors(self, cache: Any) -> dict[str, Tensor]:
        """All that a step may read."""
        return self._weights | self._given | {"handle": cache.handle}

    def _write(self, cache: PackedCache) -> Program:
        forward, inputs = self.model.forward, self._example | self._given | {"cache": cache}
        with cache.graph_step():
            return write_program(lambda: forward(**inputs).logits, self._tensors(cache), self._folder)

    def _load(self, program: Program, cache: PackedCache) -> None:
        """No guard watches over a program, so it has to agree with the model before it is trusted."""
        binders: dict[str, Any] = {"launch_layer": self._bind_layer, "length": self._bind_length}
        with self._stepping(scratch := copy.deepcopy(cache)):
            self._replay = Replay(program, self._tensors(scratch), binders, self._folder)

        ours, stock = copy.deepcopy(cache), copy.deepcopy(cache)
        for later in range(2):
            inputs = self._example | {name: self._example[name] + 1 + later for name in ("input_ids", "position_ids")}
            actual, expected = self.run(ours, inputs), self.model(**inputs, cache=stock).logits
            if not (actual - expected).abs().max() <= TOLERANCE[self.model.dtype] * expected.abs().max():
                raise NotCompilable("the compiled step did not give the model's own logits")

    def _key(self) -> str:
        """All that shapes a program. The weights' values and the cache's format do not."""
        versions = PROGRAM_VERSION, kvpack.__version__, torch.__version__, transformers.__version__, sys.version
        machine = processor_name(), torch.backends.cpu.get_cpu_capability()
        config = self.model.config
        model = type(self.model).__name__, attention_of(config), config.to_json_string(use_diff=False)
        tensors = [(name, x.dtype, x.shape, x.stride()) for name, x in (self._weights | self._given).items()]
        return hashlib.sha256(repr((versions, machine, model, tensors)).encode()).hexdigest()[:32]


def _example_step(model: Any, cache: PackedCache, rows: int) -> dict[str, Any]:
    """Puts a few tokens into `cache`, and returns what `generate` gave the model last. The mask says nothing new."""
    passes, stock = [], model.forward

    @functools.wraps(stock)  # `generate` reads its signature
    def record(**inputs: Any) -> Any:
        passes.append(inputs)
        return stock(**inputs)

    ids = torch.ones(rows, 1, dtype=torch.long)
    with mock.patch.object(model, "forward", record):
        model.generate(ids, attention_mask=ids, cache=cache, max_new_tokens=3, **_PLAIN_GENERATION)
    if "position_ids" not in passes[-1]:
        raise NotCompilable("this model takes no position_ids")
    return {name: x for name, x in passes[-1].items() if name not in ("cache", "attention_mask")}


def _weights(model: Any) -> dict[str, Tensor]:
    named = (*model.named_parameters(), *model.named_buffers())
    return {name: getattr(weight, "narrow_values", weight) for name, weight in named}
