"""The prose that heads are measured on. A language model wrote it for kvpack: its places and figures are invented."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

#: Text to token ids, without special tokens.
Encode = Callable[[str], list[int]]

SEARCH_TEXT = Path(__file__).with_name("search.txt")
SAMPLE_TOKENS, PASSAGE_TOKENS = 1024, 256


def encoder_of(tokenizer: Any) -> Encode:
    """For a transformers tokenizer. Text that spells a special token stays text."""
    return lambda text: tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False)["input_ids"]


def start_tokens(tokenizer: Any) -> list[int]:
    """The BOS token, if the tokenizer begins each text with it."""
    marked = tokenizer("a")["input_ids"]
    return marked[:1] if len(marked) > 1 and marked[0] == tokenizer.bos_token_id else []


def search_passages(encode: Encode, length: int, count: int, start: list[int] | None = None) -> list[list[int]]:
    """Passages of `length` tokens, spread over the text. Each begins with `start`, such as the model's BOS token."""
    start, tokens = start or [], encode(SEARCH_TEXT.read_text(encoding="utf-8").replace("\f", "\n"))
    endless = tokens * (2 + length // len(tokens))
    return [(start + endless[index * len(tokens) // count :])[:length] for index in range(count)]


def sample_passages(encode: Encode, longest: int, start: list[int] | None = None) -> list[list[int]]:
    """What a server measures its frozen statistics on, so that no request's data enters them."""
    length = min(PASSAGE_TOKENS, longest)
    return search_passages(encode, length, -(-SAMPLE_TOKENS // length), start)
