from typing import Any

from kvpack.measuring import passages
from kvpack.measuring.tokens import Encode, Tokenizer

PASSAGE_TOKENS = passages.SAMPLE_PASSAGE_TOKENS


def encoder_of(tokenizer: Any) -> Encode:
    return Tokenizer.of_transformers(tokenizer).encode


def sample_passages(encode: Encode, longest: int, start: list[int] | None = None) -> list[list[int]]:
    return passages.sample_passages(Tokenizer(encode, start=tuple(start or ())), longest)
