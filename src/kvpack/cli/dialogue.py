"""The text of a conversation as tokens."""

from __future__ import annotations

from typing import Any

from transformers import PreTrainedConfig

from kvpack.inference.session import common_prefix
from kvpack.notices import warn_once
from kvpack.text import one_line

# A tokenizer may join the end of a document with what follows it.
SEAM_TOKENS = 2


class Dialogue:
    """A document comes before the first question, in the same turn."""

    def __init__(self, tokenizer: Any, document: str, system: str | None, use_template: bool) -> None:
        self.tokenizer, self.document = tokenizer, document
        self.chat = use_template and bool(tokenizer.chat_template)
        if system is not None and not self.chat:
            raise ValueError("--system needs a chat template, and none is in use. Put that text in the prompt.")
        self.messages = [] if system is None else [{"role": "system", "content": system}]

    def prompt_for(self, question: str) -> list[int]:
        messages = [*self.messages, self._turn(question)]
        if not self.chat:
            return self.tokenizer("".join(message["content"] for message in messages), verbose=False).input_ids
        try:
            text = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        except Exception as error:  # a template may raise anything
            raise ValueError(f"The chat template failed: {one_line(error)}. Try --no-chat-template.") from error
        return self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids

    def document_tokens(self) -> list[int]:
        """The start of the first prompt, whatever the question."""
        if not self.document:
            return []
        alone, lettered, numbered = map(self.prompt_for, ("", "A", "1"))
        return alone[: max(min(common_prefix(lettered, numbered), common_prefix(alone, lettered)) - SEAM_TOKENS, 0)]

    def record(self, question: str, answer: str) -> None:
        self.messages += [self._turn(question), {"role": "assistant", "content": answer + ("" if self.chat else "\n")}]
        self.document = ""

    def _turn(self, question: str) -> dict[str, str]:
        both = f"{self.document.rstrip(chr(10))}\n\n{question}"
        return {"role": "user", "content": both if self.document and question else self.document or question}


def room_for_answer(config: PreTrainedConfig, prompt_tokens: int, wanted: int) -> int:
    """Rotary positions go on past the trained length, though badly. A table of positions simply ends."""
    if not prompt_tokens:
        raise ValueError("The prompt is empty: the tokenizer made no token of it.")
    text = config.get_text_config(decoder=True)
    limit = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
    if not limit or limit < 0 or prompt_tokens + wanted <= limit:
        return wanted
    if getattr(text, "rope_parameters", None):
        verb = "is longer than" if prompt_tokens > limit else "may grow past"
        warn_once(f"The text {verb} the {limit:,} tokens that this model was made for. Answers degrade beyond them.")
        return wanted
    if prompt_tokens >= limit:
        raise ValueError(f"The prompt has {prompt_tokens:,} tokens, and this model takes {limit:,}, with the answer.")
    warn_once(f"This model takes {limit:,} tokens, which leaves room for {limit - prompt_tokens:,} new ones.")
    return limit - prompt_tokens
