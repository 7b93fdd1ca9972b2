"""Compares cache formats with the exact model, through decode steps."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from kvpack.calibration.exact import relative_error
from kvpack.measuring.evaluation.results import Result, Tally
from kvpack.measuring.reader import Attention, Candidate, Context, Observer, Reader
from kvpack.measuring.rows import Rows, attend_as_decoding
from kvpack.measuring.tasks import Tail, Trial

WARM_STEPS, TIMED_STEPS = 2, 8
#: A layer's error is judged on this many of a tail's last queries.
ERROR_QUERIES = 48


@torch.no_grad()
def compare(
    reader: Reader,
    trials: Sequence[Trial],
    candidates: Sequence[Candidate],
    advance: Callable[[int], None] = lambda _: None,
) -> tuple[Result, list[Result]]:
    """The exact model's figures, and each candidate's. `advance` is called once for each trial and each of these."""
    exact, tallies = Tally(), [Tally() for _ in candidates]
    for trial in trials:
        prompt: dict[int, Rows] = {}
        context = reader.read(trial.prompt, None, partial(_note_rows, prompt))
        references = [scored_logits(context, tail) for tail in trial.tails]
        for tail, reference in zip(trial.tails, references, strict=True):
            exact.add(tail, reference, reference)
        exact.footprint = exact.footprint or context.footprint()._replace(bits=context.footprint().page_bits)
        _time(exact, context, trial)
        advance(1)
        for candidate, tally in zip(candidates, tallies, strict=True):
            context = reader.read(trial.prompt, candidate)
            for tail, reference in zip(trial.tails, references, strict=True):
                watch = partial(_note_error, tally, prompt) if tail is trial.tails[0] else None
                tally.add(tail, reference, scored_logits(context, tail, watch))
                tally.footprint = tally.footprint or context.footprint()
            _time(tally, context, trial)
            advance(1)
    names = [each.name or each.spec.name for each in candidates]
    return replace(exact.result("exact"), worst_tokens=[]), list(map(Tally.result, tallies, names))


def scored_logits(context: Context, tail: Tail, observer: Observer | None = None) -> Tensor:
    context.rewind()
    return context.feed(tail.tokens, observer)[tail.scored].cpu()


def _note_rows(prompt: dict[int, Rows], call: Attention) -> None:
    prompt[call.layer] = Rows(call.k, call.v)


def _note_error(tally: Tally, prompt: dict[int, Rows], call: Attention) -> None:
    """How far a layer's output is from exact attention on the same inputs."""
    if call.out is not None and call.layer in prompt:
        last = call._replace(q=call.q[:, :, -ERROR_QUERIES:])
        exact = attend_as_decoding(last, prompt[call.layer].followed_by(call.k, call.v))
        tally.layer_errors[call.layer].append(relative_error(call.out[:, :, -ERROR_QUERIES:], exact))


def _time(tally: Tally, context: Context, trial: Trial) -> None:
    if (tail := trial.tails[0]).task == "prose" and tally.footprint and tally.footprint.backend != "simulated":
        context.rewind()
        seconds = []
        for token in tail.tokens[: WARM_STEPS + TIMED_STEPS]:
            start = time.perf_counter()
            context.feed([token]).argmax().item()  # waits for an accelerator
            seconds.append(time.perf_counter() - start)
        tally.seconds.append(seconds[-TIMED_STEPS:])
