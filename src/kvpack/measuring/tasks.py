"""Uses of a long context: looking up a code, quoting a passage, going on with the prose, and writing freely."""

from __future__ import annotations

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple

from kvpack.measuring.tokens import Encode
from kvpack.methods.pages import RING_TOKENS, SINK_TOKENS

#: Those that a search can weigh.
TASKS = ("lookups", "quotes", "prose")
#: "lengths" is the lookups again, on a half, a quarter and an eighth of the context.
REPORTED_TASKS = (*TASKS, "generation", "lengths")
#: Below this, the pack formats hold most tokens in their exact rows, and look better than they are.
SHORTEST_CONTEXT = 384

QUOTE_TOKENS, QUOTE_CUE = 32, 8
MOST_RECORDS = 32
#: Each passage words its records in one of these ways.
RECORD_CUES = ("\nThe gate code for {} is", "\nParcel number of {}:", "\n{} can be reached on extension")
_PLACE_STARTS = ("Ash", "Bram", "Cold", "Dun", "Elm", "Fen", "Glen", "Hart", "Ivy", "Kirk", "Lang", "Mar", "Oak", "Red")
_PLACE_ENDS = ("bury", "combe", "dale", "field", "ford", "gate", "holm", "mere", "stead", "thorpe", "wick", "worth")


class Answer(NamedTuple):
    """Tokens of a tail that the model should predict, each from those before it."""

    start: int
    stop: int
    #: Where in the prompt it stands, from 0 at the start to 1 at the end, if that is known.
    depth: float | None


@dataclass(frozen=True)
class Tail:
    """Tokens that follow a prompt, and read it through the cache."""

    task: str
    tokens: list[int]
    answers: tuple[Answer, ...] = ()
    #: The length of its trial, if that is one of the shorter ones.
    context: int | None = None

    @property
    def scored(self) -> list[int]:
        """The tokens after which a prediction counts: those before an answer's, or all if nothing is asked."""
        if not self.answers:
            return list(range(len(self.tokens)))
        return [index - 1 for answer in self.answers for index in range(answer.start, answer.stop)]


@dataclass(frozen=True)
class Writing:
    """A cue, after which the model writes up to `most` tokens by itself."""

    task: str
    cue: list[int]
    most: int
    #: Questions that follow what it wrote. Without them, it is right if it wrote one of the `accepted` answers.
    then: Tail | None = None
    question: str = ""
    accepted: tuple[str, ...] = ()
    depth: float | None = None


@dataclass(frozen=True)
class Trial:
    """Each tail and each writing follows the prompt directly, and sees no other."""

    prompt: list[int]
    tails: list[Tail]
    writings: list[Writing] = field(default_factory=list)


class _Question(NamedTuple):
    cue: list[int]
    answer: list[int]
    closing: list[int]

    @property
    def tokens(self) -> list[int]:
        return self.cue + self.answer + self.closing


def separate_trials(
    passage: Sequence[int], steps: int, encode: Encode | None, seed: int, tasks: Iterable[str] = TASKS
) -> list[Trial]:
    """For reports: prose and quotes follow the passage as it is, and lookups a copy with records in it.

    A tail has at most `steps` tokens, unless a single question has more. No trial is longer than the passage.
    """
    prompt, rng, tasks = list(passage[:-steps]), random.Random(seed), set(tasks)
    plain = [Tail("prose", list(passage[-steps:]))] * ("prose" in tasks)
    plain += _quotes(prompt, steps, rng) if "quotes" in tasks else []
    trials = [Trial(prompt, plain)]
    if "lookups" in tasks and encode is not None:
        trials.append(_lookups(passage, steps, encode, seed))
    if "generation" in tasks and encode is not None:
        trials.append(_generation(passage, min(steps, len(passage) // 4), encode, seed))
    for length in (len(passage) // 8, len(passage) // 4, len(passage) // 2) if "lengths" in tasks else ():
        if length >= SHORTEST_CONTEXT and encode is not None:
            shorter = _lookups(passage[:length], min(steps, length // 4), encode, seed)
            trials.append(Trial(shorter.prompt, [replace(tail, context=length) for tail in shorter.tails]))
    return [trial for trial in trials if trial.tails or trial.writings]


def joint_trial(passage: Sequence[int], steps: int, encode: Encode, seed: int, tasks: Iterable[str] = TASKS) -> Trial:
    """For searching: all three tasks follow one prompt, with one tail each."""
    lookups = _lookups(passage, steps, encode, seed)
    prose = Tail("prose", list(passage[len(lookups.prompt) :][:steps]))
    tails, tasks = [*lookups.tails[:1], *_quotes(lookups.prompt, steps, random.Random(seed)), prose], set(tasks)
    return Trial(lookups.prompt, [tail for tail in tails if tail.task in tasks])


def _lookups(passage: Sequence[int], steps: int, encode: Encode, seed: int) -> Trial:
    """Records take the place of some prose, evenly from the start of the prompt up to its exact rows."""
    rng = random.Random(seed)
    records = _records(encode, RECORD_CUES[seed % len(RECORD_CUES)], rng)
    longest = max((len(record.tokens) for record in records), default=1)
    steps = max(steps, min(longest, len(passage) // 2))
    prompt = list(passage[:-steps])
    reach = _far_end(len(prompt))
    records = records[: max(reach - SINK_TOKENS, 0) // (2 * longest)]
    placed = []
    for index, record in enumerate(records):
        position = SINK_TOKENS + (2 * index + 1) * (reach - SINK_TOKENS) // (2 * len(records))
        prompt[position : position + len(record.tokens)] = record.tokens
        placed.append((record, position / len(prompt)))
    rng.shuffle(placed)
    return Trial(prompt, list(_asking("lookups", placed, steps))[:2])


def _generation(passage: Sequence[int], steps: int, encode: Encode, seed: int) -> Trial:
    """The model goes on with the prose for `steps` tokens, and must then still find the records."""
    lookups = _lookups(passage[:-steps], steps, encode, seed)
    cue = list(passage[len(lookups.prompt) :][:1])
    return Trial(lookups.prompt, [], [Writing("generation", cue, steps - 1, tail) for tail in lookups.tails[:1]])


def _records(encode: Encode, cue: str, rng: random.Random) -> list[_Question]:
    places = rng.sample([start + end for start in _PLACE_STARTS for end in _PLACE_ENDS], MOST_RECORDS)
    codes = [encode(f" {code}") for code in rng.sample(range(10_000, 100_000), MOST_RECORDS)]
    shared = int(len({tuple(code[:1]) for code in codes}) == 1)  # a space that is a token is no part of the answer
    return [
        _Question(encode(cue.format(place)) + code[:shared], code[shared:], encode(".\n"))
        for place, code in zip(places, codes, strict=True)
        if code[shared:]
    ]


def _quotes(prompt: list[int], steps: int, rng: random.Random) -> list[Tail]:
    """One quote from each of several equal stretches of the prompt."""
    size, reach = min(QUOTE_TOKENS, steps), _far_end(len(prompt))
    cue, count = size * QUOTE_CUE // QUOTE_TOKENS, min(steps, reach - SINK_TOKENS) // size
    bounds = [SINK_TOKENS + (reach - SINK_TOKENS) * index // max(count, 1) for index in range(count + 1)]
    starts = [rng.randint(low, high - size) for low, high in pairwise(bounds)]
    rng.shuffle(starts)
    quotes = [(_Question(prompt[at : at + cue], prompt[at + cue : at + size], []), at / len(prompt)) for at in starts]
    return list(_asking("quotes", quotes, steps))


def _far_end(prompt_tokens: int) -> int:
    """Later tokens may still be in the exact rows. A very short prompt has no others."""
    return max(prompt_tokens - RING_TOKENS, prompt_tokens // 2)


def _asking(task: str, questions: Iterable[tuple[_Question, float]], steps: int) -> Iterator[Tail]:
    tokens: list[int] = []
    answers: list[Answer] = []
    for question, depth in questions:
        if len(tokens) + len(question.tokens) > steps:
            yield Tail(task, tokens, tuple(answers))
            tokens, answers = [], []
        start = len(tokens) + len(question.cue)
        answers.append(Answer(start, start + len(question.answer), depth))
        tokens += question.tokens
    if answers:
        yield Tail(task, tokens, tuple(answers))
