"""A real model end to end, beside transformers' own cache.

Each format runs in a process of its own, so that its peak memory is its own. All formats and contexts take turns.
"""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing import get_context
from typing import Any

from kvpack.bench import runner
from kvpack.bench.runner import STOCK, Setup

STEPS_PER_TURN = 8
MOST_PROMPT_ROUNDS = 3


@dataclass(frozen=True)
class ModelTiming:
    name: str
    context: int
    prompt_seconds: float
    prompt_time_ratio: float  # to the stock cache's
    tokens_per_second: float
    speedup: float
    peak_bytes: int  # of the whole process, while it first reads the prompt
    cache_bytes: int  # after decoding
    load_seconds: float | None  # of the saved prompt


def measure_model(
    setup: Setup, formats: Sequence[str], contexts: Sequence[int], rounds: int, advance: Callable[[int], None]
) -> list[ModelTiming]:
    """`advance(1)` is called for each cache's turns at the prompt and at decoding."""
    with ExitStack() as stack:
        workers = {
            name: stack.enter_context(ProcessPoolExecutor(1, mp_context=get_context("spawn")))
            for name in (STOCK, *formats)
        }

        def call(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
            try:
                return workers[name].submit(function, *arguments).result()
            except BrokenProcessPool:
                raise MemoryError(f"The process with the {name} cache died. Try a shorter context.") from None

        for name in workers:
            call(name, runner.load, setup, name)
        turns = [(name, context) for context in contexts for name in workers]
        prompts: dict[tuple[str, int], list[runner.Prompt]] = {turn: [] for turn in turns}
        steps: dict[tuple[str, int], list[float]] = {turn: [] for turn in turns}
        for name, context in turns * min(rounds, MOST_PROMPT_ROUNDS):
            prompts[name, context].append(call(name, runner.read_prompt, context))
            advance(1)
        for name, context in turns * rounds:
            steps[name, context].append(call(name, runner.decode, context, STEPS_PER_TURN))
            advance(1)
        prompt_seconds = {turn: statistics.median(each.seconds for each in prompts[turn]) for turn in turns}
        step_seconds = {turn: statistics.median(steps[turn]) for turn in turns}
        return [
            ModelTiming(
                name=name,
                context=context,
                prompt_seconds=prompt_seconds[name, context],
                prompt_time_ratio=prompt_seconds[name, context] / prompt_seconds[STOCK, context],
                tokens_per_second=1 / step_seconds[name, context],
                speedup=step_seconds[STOCK, context] / step_seconds[name, context],
                peak_bytes=prompts[name, context][0].peak_bytes,
                cache_bytes=call(name, runner.cache_bytes, context),
                load_seconds=prompts[name, context][-1].load_seconds,
            )
            for name, context in turns
        ]
