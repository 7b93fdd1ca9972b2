"""What measuring needs of a tokenizer, whichever host it comes from."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

#: Text to token ids, without special tokens.
Encode = Callable[[str], list[int]]

_MESSAGE = "kvpack-message"


@dataclass(frozen=True)
class Tokenizer:
    encode: Encode
    decode: Callable[[list[int]], str] = str
    #: The BOS token, if each text begins with it.
    start: tuple[int, ...] = ()
    #: The tokens that end an answer.
    stops: frozenset[int] = frozenset()
    #: The chat template's tokens before and after one message of a user.
    turn: tuple[list[int], list[int]] | None = None
    #: The model has no tokenizer, so a text's bytes are taken for tokens.
    reads_bytes: bool = False

    @classmethod
    def of(cls, tokenizer: Any | None, vocabulary: int) -> Tokenizer:
        """Enough for built-in text. It asks only for `encode` and `bos_token_id`, which an engine's has too."""
        if tokenizer is None:
            return cls(lambda text: [byte % vocabulary for byte in text.encode()], reads_bytes=True)
        first, *rest = tokenizer.encode("a") or [None]
        start = (tokenizer.bos_token_id,) if rest and first == tokenizer.bos_token_id else ()
        return cls(partial(tokenizer.encode, add_special_tokens=False), start=start)

    @classmethod
    def of_transformers(cls, tokenizer: Any) -> Tokenizer:
        """For a user's text too: what spells a special token stays text."""
        plain, turn = cls.of(tokenizer, len(tokenizer)), None
        if tokenizer.chat_template:
            chat = [{"role": "user", "content": _MESSAGE}]
            text = tokenizer.apply_chat_template(
                chat, tokenize=False, add_generation_prompt=True, enable_thinking=False
            )
            before, _, after = text.partition(_MESSAGE)
            turn = plain.encode(before), plain.encode(after)
        encode = partial(plain.encode, split_special_tokens=True, verbose=False)  # type: ignore[call-arg]
        stops = frozenset(tokenizer.all_special_ids) - {tokenizer.unk_token_id} | {tokenizer.eos_token_id}
        return replace(plain, encode=encode, decode=tokenizer.decode, stops=stops, turn=turn)
