"""Tokenizes other people's text: in bounded memory, and so that it cannot spell a control token."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any

#: A tokenizer takes over 150 bytes of memory for each character that it is given at once.
SLICE_CHARACTERS = 2**16
#: A cut can split a word into a few more tokens than it has.
TOKENS_PER_CUT = 4
# Unicode reserves this for a program's internal use.
_BREAK = "\ufdd0"
_ANCHOR = "\n"


def count_tokens(tokenizer: Any, text: str, most: int) -> int:
    """About as many tokens as `text` has, and no more. It stops counting soon after `most`."""
    count = 0
    for start in range(0, len(text), SLICE_CHARACTERS):
        piece = text[start : start + SLICE_CHARACTERS]
        count += len(tokenizer(piece, add_special_tokens=False, verbose=False).input_ids)
        count -= TOKENS_PER_CUT if start else 0
        if count > most:
            break
    return max(count, 0)


class ControlTokens:
    """The special tokens, and the other added ones that the chat template writes, such as DeepSeek's turn markers.

    `as_text` puts a break inside each spelling of one. A template carries the breaks along, and `encode` tokenizes the
    two sides of each apart. A text that spells none is tokenized exactly as the tokenizer would.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, template = tokenizer, str(tokenizer.chat_template or "")
        try:
            added = dict(tokenizer.added_tokens_decoder)
        except (AttributeError, NotImplementedError, TypeError):  # Mistral's own tokenizers never read control tokens
            added = {}
        special = set(tokenizer.all_special_ids)
        self._spellings = {
            number: token.content.strip()
            for number, token in added.items()
            if (token.special or number in special or token.content in template) and len(token.content.strip()) > 1
        }

    def spelled_in(self, text: str, but: Collection[int] = ()) -> list[str]:
        return [spelling for number, spelling in self._spellings.items() if number not in but and spelling in text]

    def as_text(self, text: str, but: Collection[int] = ()) -> str:
        """The tokens in `but` stay what they are."""
        if not (spellings := self.spelled_in(text, but)):
            return text
        return re.sub(f"(?={'|'.join(map(re.escape, spellings))}).", rf"\g<0>{_BREAK}", text)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        first, *rest = text.split(_BREAK)
        ids = self._tokenizer(first, add_special_tokens=add_special_tokens, verbose=False).input_ids
        if not rest:
            return ids
        # SentencePiece puts a space before any text, so each later piece follows an anchor, which is then dropped.
        texts = [first, _ANCHOR, *(_ANCHOR + piece for piece in rest)]
        bare, anchor, *pieces = self._tokenizer(texts, add_special_tokens=False, verbose=False).input_ids
        end = next((at + len(bare) for at in range(len(ids)) if ids[at : at + len(bare)] == bare), len(ids))
        ids, closing = ids[:end], ids[end:]
        for piece, anchored in zip(rest, pieces, strict=True):
            if anchored[: len(anchor)] == anchor:
                ids += anchored[len(anchor) :]
            else:
                ids += self._tokenizer(piece, add_special_tokens=False, verbose=False).input_ids
        return ids + closing
