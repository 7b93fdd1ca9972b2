"""Cuts a text into the passages that are measured. Form feeds separate its sections."""

from __future__ import annotations

import unicodedata
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from kvpack.measuring.tasks import SHORTEST_CONTEXT
from kvpack.measuring.tokens import Tokenizer
from kvpack.plumbing.files import read_text
from kvpack.plumbing.notices import logger
from kvpack.plumbing.text import one_line

BUILT_IN = Path(__file__).parent / "texts"
#: The prose that heads are measured on. A language model wrote both texts: their places and figures are invented.
SEARCH_TEXT = BUILT_IN / "search.txt"
DEFAULT_CONTEXT = 2048
SAMPLE_TOKENS, SAMPLE_PASSAGE_TOKENS = 1024, 256
# Bounds how much of a large file is tokenized. Prose has about four.
MOST_LETTERS_PER_TOKEN = 32


@dataclass(frozen=True)
class Text:
    name: str  # as a message names it
    sections: tuple[str, ...]

    @classmethod
    def read(cls, path: str | Path, name: str | None = None) -> Text:
        text = unicodedata.normalize("NFC", read_text(path)).rstrip()
        return cls(name or f"'{one_line(path)}'", tuple(filter(str.strip, text.split("\f"))))

    @classmethod
    def for_searching(cls) -> Text:
        return cls.read(SEARCH_TEXT, "the built-in search text")

    @classmethod
    def held_out(cls) -> Text:
        return cls.read(BUILT_IN / "held_out.txt", "the built-in held-out text")


def search_passages(tokenizer: Tokenizer, length: int, count: int) -> list[list[int]]:
    """Passages of `length` tokens, spread over the built-in text, which repeats if it must."""
    tokens = tokenizer.encode(SEARCH_TEXT.read_text(encoding="utf-8").replace("\f", "\n"))
    endless = tokens * (2 + length // len(tokens))
    return [[*tokenizer.start, *endless[index * len(tokens) // count :]][:length] for index in range(count)]


def sample_passages(tokenizer: Tokenizer, longest: int | None) -> list[list[int]]:
    """What a server measures its frozen statistics on, so that no request's data enters them."""
    length = min(SAMPLE_PASSAGE_TOKENS, longest or SAMPLE_TOKENS)
    return search_passages(tokenizer, length, -(-SAMPLE_TOKENS // length))


def cut_passages(
    text: Text, tokenizer: Tokenizer, *, context: int | None, limit: int | None, most: int, least: int = 1
) -> list[list[int]]:
    """Between `least` and `most` passages of one length that do not overlap, each section's beginning first.

    A `context` of None is 2,048 tokens, or what the model's `limit` and the text allow.
    """
    if context is not None and limit is not None and context > limit:
        raise ValueError(f"--context {context} is longer than this model's limit of {limit} tokens.")
    length = context or min(DEFAULT_CONTEXT, limit or DEFAULT_CONTEXT)
    start, encode = list(tokenizer.start), tokenizer.encode
    if length <= len(start) + 1:
        raise ValueError(f"--context {length} leaves nothing to measure. Try {DEFAULT_CONTEXT}.")

    def tokens_of(section: str) -> list[int]:
        return encode(section[: most * length * MOST_LETTERS_PER_TOKEN])

    def windows(tokens: list[int]) -> list[list[int]]:
        size = length - len(start)
        return [start + tokens[first : first + size] for first in range(0, len(tokens) - size + 1, size)][:most]

    by_section: list[list[list[int]]] = []
    for section in text.sections:
        if len(by_section) < most and len(section) * 4 >= length and (found := windows(tokens_of(section))):
            by_section.append(found)
    passages = [window for round_ in zip_longest(*by_section) for window in round_ if window][:most]
    if len(passages) < most:
        whole = tokens_of("\n".join(text.sections))
        passages = max(passages, windows(whole), key=len)
        if len(passages) < least:
            shortest = context or min(SHORTEST_CONTEXT, length)
            length = len(whole) // least + len(start)
            if length < shortest:
                raise _too_short(text, len(whole), least * (shortest - len(start)), context is not None)
            logger.info("Using a context of %d tokens, which is all that %s allows.", length, text.name)
            passages = windows(whole)[:least]
    if length < SHORTEST_CONTEXT:
        logger.warning("At %d tokens, the pack formats keep most rows exact. Longer contexts will do worse.", length)
    return passages


def _too_short(text: Text, tokens: int, needed: int, context_given: bool) -> ValueError:
    return ValueError(
        f"Too short: {text.name} has {tokens} tokens, and at least {needed} are needed (about {needed * 3 // 4} words "
        f"of English). Pass a longer --text{', or a smaller --context' if context_given else ''}."
    )
