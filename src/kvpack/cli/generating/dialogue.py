"""The text of a conversation as tokens."""

from __future__ import annotations

from collections.abc import Collection
from functools import cached_property
from typing import Any

from kvpack.inference.prefix_folder import common_prefix
from kvpack.inference.tokenizing import ControlTokens
from kvpack.plumbing.notices import warn_once
from kvpack.plumbing.text import one_line, quoted

# A tokenizer may join the end of a document with what follows it.
SEAM_TOKENS = 2


class Dialogue:
    """A document comes before the first question, in the same turn. Only the template writes control tokens."""

    def __init__(
        self, tokenizer: Any, document: str, system: str | None, use_template: bool, parse_special: bool = False
    ) -> None:
        self.tokenizer, self._controls, self._parse_special = tokenizer, ControlTokens(tokenizer), parse_special
        self.chat = use_template and bool(tokenizer.chat_template)
        if system is not None and not self.chat:
            raise ValueError("--system needs a chat template, and none is in use. Put that text in the prompt.")
        self._document, self._system = self._typed(document), None if system is None else self._typed(system)
        #: Questions and answers.
        self.turns: list[tuple[str, str]] = []
        #: How many tokens come before the first text, if the template may put today's date among them.
        self.dated_tokens = 0
        if self.chat and "strftime_now" in str(tokenizer.chat_template):
            self.dated_tokens = common_prefix(self.prompt_for("A", False), self.prompt_for("1", False))

    def question(self, text: str, may_be_formatted: bool = False) -> str:
        """For `prompt_for` and `record`. With no template, `--prompt` is where people write one out by hand."""
        return text if may_be_formatted and not self.chat else self._typed(text)

    def prompt_for(self, question: str, with_document: bool = True) -> list[int]:
        texts = [*(text for turn in self.turns for text in turn), question]
        if with_document and self._document:
            texts[0] = f"{self._document.rstrip(chr(10))}\n\n{texts[0]}" if texts[0] else self._document
        if not self.chat:
            return self._controls.encode("".join(texts), add_special_tokens=True)
        messages = [] if self._system is None else [{"role": "system", "content": self._system}]
        messages += [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
        try:
            text = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        except Exception as error:  # a template may raise anything
            raise ValueError(f"The chat template failed: {one_line(error)}. Try --no-chat-template.") from error
        return self._controls.encode(text, add_special_tokens=False)

    @cached_property
    def document_tokens(self) -> list[int]:
        """The start of the first prompt, whatever the question. It must first be asked for before any turn."""
        if not self._document:
            return []
        alone, lettered, numbered = map(self.prompt_for, ("", "A", "1"))
        return alone[: max(min(common_prefix(lettered, numbered), common_prefix(alone, lettered)) - SEAM_TOKENS, 0)]

    def record(self, question: str, answer: str, tokens: Collection[int]) -> None:
        """An answer that quotes a document can spell a control token too. Those among its `tokens` were meant."""
        self.turns.append((question, self._controls.as_text(answer, but=set(tokens)) + ("" if self.chat else "\n")))

    def _typed(self, text: str) -> str:
        if self._parse_special or not (spelled := self._controls.spelled_in(text)):
            return text
        warn_once(
            f"The prompt spells {quoted(spelled[0])}, which stays text. --parse-special makes it a control token."
        )
        return self._controls.as_text(text)
