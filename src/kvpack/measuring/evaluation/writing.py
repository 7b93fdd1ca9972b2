"""Lets a model write on by itself, and finds where another cache leads it to other words."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from kvpack.measuring.evaluation.results import matches
from kvpack.measuring.reader import Context
from kvpack.measuring.tasks import Answer, Tail, Writing
from kvpack.measuring.tokens import Tokenizer


class Written(NamedTuple):
    tokens: list[int]
    text: str
    #: For each answer that was expected, whether it was given.
    right: list[bool]

    def as_tail(self, writing: Writing) -> Tail:
        """To be scored token by token, like a text that was given."""
        start, tokens = len(writing.cue), writing.cue + self.tokens
        return Tail(writing.task, tokens, (Answer(start, len(tokens), None),))


def write(context: Context, writing: Writing, tokenizer: Tokenizer, known: Sequence[int] = ()) -> Written:
    """Greedy decoding. `known` is what it has been seen to begin with."""
    context.rewind()
    tokens, unfed = list(known), [*writing.cue, *known]
    while len(tokens) < writing.most and not _has_ended(tokens, writing, tokenizer):
        unfed = [int(context.feed(unfed)[-1].argmax())]
        tokens += unfed
    text = tokenizer.decode([token for token in tokens if token not in tokenizer.stops]).strip()
    if writing.then is None:
        return Written(tokens, text, [any(holds(text, answer) for answer in writing.accepted)])
    logits = context.feed(unfed + writing.then.tokens)[len(unfed) :]
    return Written(tokens, text, matches(writing.then, logits[writing.then.scored].argmax(-1).tolist()))


def _has_ended(tokens: list[int], writing: Writing, tokenizer: Tokenizer) -> bool:
    """An answer ends as the chat does or, without a chat template, with its line."""
    if writing.then is not None or not tokens:
        return False
    return tokens[-1] in tokenizer.stops or (tokenizer.turn is None and "\n" in tokenizer.decode(tokens).lstrip())


def holds(text: str, answer: str) -> bool:
    """In any letter case and spacing, but not within a longer word or number."""
    text, answer = (" ".join(unicodedata.normalize("NFKC", each).casefold().split()) for each in (text, answer))
    answer = answer.rstrip(".") or answer
    before = r"(?<!\d)(?<!\d[.,])" if answer[0].isdigit() else "(?<![a-z])" * answer[0].isascii()
    after = r"(?![.,]?\d)" if answer[-1].isdigit() else "(?![a-z])" * answer[-1].isascii()
    return re.search(before + re.escape(answer) + after, text) is not None
