"""What measuring needs of a tokenizer, whichever host it comes from."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from kvpack.plumbing.notices import logger
from kvpack.plumbing.text import one_line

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
        plain, turn, stops = cls.of(tokenizer, len(tokenizer)), None, {tokenizer.eos_token_id}
        if tokenizer.chat_template:
            chat, options = [{"role": "user", "content": _MESSAGE}], {"tokenize": False, "enable_thinking": False}
            try:
                before, after = tokenizer.apply_chat_template(chat, add_generation_prompt=True, **options).split(
                    _MESSAGE
                )
            except Exception as error:  # a template is a program, and may raise anything
                logger.warning("Any questions are asked as plain text, as the chat template fails: %s", one_line(error))
            else:
                turn = plain.encode(before), plain.encode(after)
                stops |= {
                    *turn[1][:1]
                } & tokenizer.added_tokens_decoder.keys()  # what ends a user's turn ends the model's
        encode = partial(plain.encode, split_special_tokens=True, verbose=False)  # type: ignore[call-arg]
        return replace(plain, encode=encode, decode=tokenizer.decode, stops=frozenset(stops), turn=turn)
