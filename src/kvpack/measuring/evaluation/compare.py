"""Compares cache formats with the exact model, through decode steps."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from kvpack.calibration.exact import relative_error
from kvpack.measuring.evaluation.results import LostQuestion, Outcome, Result, Tally
from kvpack.measuring.evaluation.writing import Written, write
from kvpack.measuring.reader import Attention, Candidate, Context, Observer, Reader
from kvpack.measuring.rows import Rows, attend_as_decoding
from kvpack.measuring.tasks import Tail, Trial, Writing
from kvpack.measuring.tokens import Tokenizer

WARM_STEPS, TIMED_STEPS = 2, 8
#: A layer's error is judged on this many of a tail's last queries.
ERROR_QUERIES = 48
#: The exact model's logits are held for this many of a prompt's questions at a time.
WRITINGS_AT_ONCE = 16


class _Reference(NamedTuple):
    tail: Tail
    logits: Tensor  # the exact model's
    #: What was asked and what it wrote, if the tail is its own text.
    source: tuple[Writing, Written] | None = None


@torch.no_grad()
def compare(
    reader: Reader,
    trials: Sequence[Trial],
    candidates: Sequence[Candidate],
    advance: Callable[[float], None] = lambda _: None,
) -> tuple[Result, list[Result]]:
    """The exact model's figures, and each candidate's. `advance` is called once for each trial and each of these."""
    exact, tallies = Tally(), [Tally() for _ in candidates]
    for trial in trials:
        _run_trial(reader, trial, [(None, exact), *zip(candidates, tallies, strict=True)], advance)
    exact.footprint = exact.footprint and exact.footprint._replace(bits=exact.footprint.page_bits)
    names = [each.name or each.spec.name for each in candidates]
    return replace(exact.result("exact"), worst_tokens=[]), list(map(Tally.result, tallies, names))


def _run_trial(
    reader: Reader, trial: Trial, tallied: list[tuple[Candidate | None, Tally]], advance: Callable[[float], None]
) -> None:
    """The exact cache comes first. A prompt's rows take gigabytes, and must go before the next is read."""
    prompt: dict[int, Rows] = {}
    context = reader.read(trial.prompt, None, partial(_note_rows, prompt))
    firsts = range(0, max(len(trial.writings), 1), WRITINGS_AT_ONCE)
    for first in firsts:
        context = reader.read(trial.prompt) if first else context
        references = [_Reference(tail, scored_logits(context, tail)) for tail in trial.tails if not first]
        for writing in trial.writings[first : first + WRITINGS_AT_ONCE]:
            tail = (written := write(context, writing, reader.tokenizer)).as_tail(writing)
            references.append(_Reference(tail, scored_logits(context, tail), (writing, written)))
        for candidate, tally in tallied:
            context = reader.read(trial.prompt, candidate) if candidate else context
            for number, (tail, reference, source) in enumerate(references):
                watch = None if number or tail.context else partial(_note_error, tally, prompt)
                logits, outcomes = scored_logits(context, tail, watch) if candidate else reference, None
                tally.footprint = tally.footprint or context.footprint()
                tally.longest = max(tally.longest, len(trial.prompt) + len(tail.tokens))
                if source is not None:
                    top = logits.argmax(-1).tolist() if candidate else source[1].tokens
                    outcomes = _judge(tally, context, reader.tokenizer, *source, top)
                tally.add(tail, reference, logits, outcomes)
            _time(tally, context, trial)
            advance(1 / len(firsts))


def scored_logits(context: Context, tail: Tail, observer: Observer | None = None) -> Tensor:
    context.rewind()
    return context.feed(tail.tokens, observer)[tail.scored].cpu()


def _judge(
    tally: Tally, context: Context, tokenizer: Tokenizer, writing: Writing, exact: Written, top: list[int]
) -> list[Outcome]:
    """`top` is this cache's choice after each of the exact model's tokens. From the first other one, it writes on."""
    first = next((index for index, token in enumerate(top) if token != exact.tokens[index]), None)
    tally.first_differences[writing.task].append(first)
    own = write(context, writing, tokenizer, top if first is None else top[: first + 1])
    if writing.then is not None:
        return list(map(Outcome, own.right, exact.right, [answer.depth for answer in writing.then.answers]))
    if exact.right > own.right:
        tally.lost_questions.append(LostQuestion(writing.question, writing.accepted, exact.text, own.text))
    return [Outcome(own.right[0], exact.right[0], writing.depth)]


def _note_rows(prompt: dict[int, Rows], call: Attention) -> None:
    prompt[call.layer] = Rows(call.k, call.v)


def _note_error(tally: Tally, prompt: dict[int, Rows], call: Attention) -> None:
    """How far a layer's output is from exact attention on the same inputs."""
    if call.out is not None and call.layer in prompt:
        last = call._replace(q=call.q[:, :, -ERROR_QUERIES:])
        exact = attend_as_decoding(last, prompt[call.layer].followed_by(call.k, call.v))
        tally.layer_errors[call.layer].append(relative_error(call.out[:, :, -ERROR_QUERIES:], exact))


def _time(tally: Tally, context: Context, trial: Trial) -> None:
    simulated = tally.footprint and tally.footprint.backend == "simulated"
    for tail in (tail for tail in trial.tails if tail.task == "prose" and not simulated):
        context.rewind()
        seconds = []
        for token in tail.tokens[: WARM_STEPS + TIMED_STEPS]:
            start = time.perf_counter()
            context.feed([token]).argmax().item()  # waits for an accelerator
            seconds.append(time.perf_counter() - start)
        tally.seconds.append(seconds[-TIMED_STEPS:])
