"""What an evaluation finds for one format: collected tail by tail, and then summed up."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from kvpack.measuring.divergence import divergence
from kvpack.measuring.evaluation.estimates import Estimate, estimate, typical
from kvpack.measuring.reader import Footprint
from kvpack.measuring.tasks import REPORTED_TASKS, Tail

DEPTH_BINS = 5
WORST_TOKENS = 5
CONTEXT_TOKENS = 8


class WorstToken(NamedTuple):
    kl: float
    task: str
    after: list[int]  # the tokens just before it
    exact: int  # the most likely token, by the exact model and by this format
    chosen: int


class LostQuestion(NamedTuple):
    question: str
    accepted: tuple[str, ...]
    exact_answer: str
    answer: str


class DepthBin(NamedTuple):
    """The answers that stand in one fifth of the prompt."""

    start: float
    stop: float
    answers: int
    matched: int


@dataclass(frozen=True)
class TaskResult:
    tokens: int
    kl_mean: Estimate
    #: The square of the mean root, which a few near ties cannot decide.
    kl_typical: Estimate
    answers: int
    #: The share of answers whose every token is the most likely one, or that were written. None for prose.
    exact_match: Estimate | None
    #: Answers that the exact model gets right and this format does not, and the reverse.
    answers_lost: int
    answers_gained: int
    by_depth: list[DepthBin]
    #: For each text that the model wrote, how many tokens are the exact model's before one differs. None if all are.
    first_differences: list[int | None]

    @property
    def matched(self) -> int:
        return round(self.exact_match.value * self.answers) if self.exact_match else 0


@dataclass(frozen=True)
class Result:
    """The estimates are of the prose, or None without it, but for `recall`."""

    kv_cache_dtype: str
    # As in a `Footprint`.
    backend: str
    bits_per_value: float
    page_bits_per_value: float
    kl_mean: Estimate | None
    kl_p99: Estimate | None
    top_token_agreement: Estimate | None
    perplexity: Estimate | None
    #: Over the exact model's, minus one. Both see the same tokens, so this is far more certain than either.
    perplexity_change: Estimate | None
    #: The share of all answers that were not lost. A lucky gain does not count, so no format beats the exact model.
    recall: Estimate | None
    tokens_per_second: Estimate | None
    #: Relative error of each layer's attention output. Only of the layers that an observer sees.
    layer_errors: dict[int, float]
    tasks: dict[str, TaskResult]
    #: The lookups on shorter contexts, by their length.
    shorter: dict[int, TaskResult]
    worst_tokens: list[WorstToken]
    lost_questions: list[LostQuestion]
    #: The most tokens that a sequence reached.
    longest: int

    @property
    def parts(self) -> dict[str, TaskResult]:
        return self.tasks | {f"lookups at {length} tokens": task for length, task in self.shorter.items()}


class Outcome(NamedTuple):
    matched: bool
    exact_matched: bool
    depth: float | None


def matches(tail: Tail, top: Sequence[int]) -> list[bool]:
    """For each answer, whether all its tokens are the most likely ones. `top` has one for each of `tail.scored`."""
    chosen = dict(zip(tail.scored, top, strict=True))
    return [all(chosen[at - 1] == tail.tokens[at] for at in range(start, stop)) for start, stop, _ in tail.answers]


class Tally:
    """Lists have an entry for each tail. A part is a task or, for the lookups on a shorter context, its length."""

    def __init__(self) -> None:
        self.kl: dict[str | int, list[Tensor]] = defaultdict(list)
        self.first_differences: dict[str | int, list[int | None]] = defaultdict(list)
        self.lost_questions: list[LostQuestion] = []
        self.seconds: list[list[float]] = []
        self.layer_errors: dict[int, list[float]] = defaultdict(list)
        self.footprint: Footprint | None = None
        self.longest = 0
        self._outcomes: dict[str | int, list[list[Outcome]]] = defaultdict(list)
        self._prose: dict[str, list[Tensor]] = defaultdict(list)
        self._worst: list[WorstToken] = []

    def add(self, tail: Tail, exact_logits: Tensor, logits: Tensor, outcomes: list[Outcome] | None = None) -> None:
        """The logits are those of `tail.scored`, on the CPU. Without `outcomes`, they also decide the answers."""
        kl, rows, part = divergence(exact_logits, logits), tail.scored, tail.context or tail.task
        exact_top, top = exact_logits.argmax(-1), logits.argmax(-1)
        self.kl[part].append(kl)
        for index in kl.nan_to_num(torch.inf).topk(min(WORST_TOKENS, len(kl))).indices.tolist():
            after = tail.tokens[: rows[index] + 1][-CONTEXT_TOKENS:]
            self._worst.append(WorstToken(float(kl[index]), tail.task, after, int(exact_top[index]), int(top[index])))
        if tail.answers:
            depths = [answer.depth for answer in tail.answers]
            own = list(map(Outcome, matches(tail, top.tolist()), matches(tail, exact_top.tolist()), depths))
            self._outcomes[part].append(outcomes or own)
        else:
            wanted = torch.tensor(tail.tokens[1:])
            loss, exact_loss = (cross_entropy(x[:-1], wanted, reduction="none") for x in (logits, exact_logits))
            for name, values in (("agrees", top == exact_top), ("loss", loss), ("extra loss", loss - exact_loss)):
                self._prose[name].append(values)

    def result(self, name: str) -> Result:
        def figure(samples: Any, statistic: Any = np.mean) -> Estimate | None:
            return estimate(samples, statistic) if samples else None

        tasks = {task: self._task(task) for task in (*REPORTED_TASKS, "questions") if task in self.kl}
        tails = [outcomes for by_tail in self._outcomes.values() for outcomes in by_tail]
        return Result(
            name,
            *(self.footprint or Footprint("simulated", 0, 0)),
            kl_mean=tasks["prose"].kl_mean if "prose" in tasks else None,
            kl_p99=figure(self.kl.get("prose"), lambda kl: np.quantile(kl, 0.99)),
            top_token_agreement=figure(self._prose["agrees"]),
            perplexity=figure(self._prose["loss"], lambda loss: np.exp(loss.mean())),
            perplexity_change=figure(self._prose["extra loss"], lambda loss: np.expm1(loss.mean())),
            recall=figure([[each.matched or not each.exact_matched for each in outcomes] for outcomes in tails]),
            tokens_per_second=figure(self.seconds, lambda seconds: 1 / np.median(seconds)),
            layer_errors={index: float(np.mean(errors)) for index, errors in self.layer_errors.items()},
            tasks=tasks,
            shorter={length: self._task(length) for length in self.kl if isinstance(length, int)},
            lost_questions=self.lost_questions,
            longest=self.longest,
            worst_tokens=sorted(self._worst, key=lambda token: -np.nan_to_num(token.kl, nan=np.inf))[:WORST_TOKENS],
        )

    def _task(self, task: str | int) -> TaskResult:
        by_tail = self._outcomes.get(task, [])
        outcomes = [each for tail in by_tail for each in tail]
        bins: dict[int, list[bool]] = defaultdict(list)
        for each in outcomes:
            if each.depth is not None:
                bins[min(int(each.depth * DEPTH_BINS), DEPTH_BINS - 1)].append(each.matched)
        return TaskResult(
            tokens=sum(map(len, self.kl[task])),
            kl_mean=estimate(self.kl[task]),
            kl_typical=estimate(self.kl[task], typical),
            answers=len(outcomes),
            exact_match=estimate([[each.matched for each in tail] for tail in by_tail]) if by_tail else None,
            answers_lost=sum(each.exact_matched and not each.matched for each in outcomes),
            answers_gained=sum(each.matched and not each.exact_matched for each in outcomes),
            first_differences=self.first_differences[task],
            by_depth=[
                DepthBin(index / DEPTH_BINS, (index + 1) / DEPTH_BINS, len(found), sum(found))
                for index, found in sorted(bins.items())
            ],
        )
