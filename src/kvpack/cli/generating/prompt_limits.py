"""How long a prompt and its answer may be."""

from __future__ import annotations

from contextlib import suppress

import psutil

from kvpack.cli.console.output import format_bytes
from kvpack.inference.loading import ModelSource
from kvpack.inference.tokenizing import count_tokens
from kvpack.methods.pages import PAGE_TOKENS
from kvpack.planning import Plan
from kvpack.planning.hardware.detection import torch_device
from kvpack.plumbing.notices import warn_once

#: Rotary positions go on past the trained length, though badly. So far past it, a prompt is surely the wrong file.
MOST_TIMES_TRAINED = 8
_UNLIMITED = 2**32


class PromptTooLong(ValueError):
    pass


class PromptLimits:
    def __init__(self, source: ModelSource, context: int | None) -> None:
        """`context` is `--context`."""
        self._source, self._trained = source, source.positions
        has_table = not getattr(source.config.get_text_config(decoder=True), "rope_parameters", None)
        self._advice = ""
        if self._trained and has_table and (context is None or context > self._trained):
            self.most, self._why = self._trained, f"this model takes {self._trained:,}"
        elif context is not None:
            self.most, self._why = context, f"--context allows {context:,}"
        elif self._trained:
            self.most = MOST_TIMES_TRAINED * self._trained
            self._why = f"the limit is {self.most:,}"
            self._advice = f" This model was made for {self._trained:,}; --context N sets another limit."
        else:
            self.most, self._why = _UNLIMITED, f"the limit is {_UNLIMITED:,}"

    def count(self, text: str) -> int:
        """Nearly all the tokens of a text that could be too long to tokenize whole."""
        if (tokens := count_tokens(self._source.tokenizer, text, self.most)) >= self.most:
            raise self._too_long(f"at least {tokens:,}")
        return tokens

    def check_memory(self, plan: Plan, tokens: int) -> None:
        """Refuses only what is certain: pages that would outgrow the devices even with nothing else on them."""
        growing = [(layer.format, layer.geometry.shape) for layer in plan.layers if layer.geometry.window is None]
        size = tokens // PAGE_TOKENS * sum(stored.block_bytes(*shape) for stored, shape in growing if stored and shape)
        if size > (memory := self._memory()):
            raise PromptTooLong(
                f"In {plan.kv_cache_dtype}, the prompt's {tokens:,} tokens need {format_bytes(size)}, and there are "
                f"{format_bytes(memory)} of memory in all. Shorten it, or try --kv-cache-dtype fit."
            )

    def room_for_answer(self, prompt: list[int], wanted: int) -> int:
        if not prompt:
            raise ValueError("The prompt is empty: the tokenizer made no token of it.")
        if len(prompt) >= self.most:
            raise self._too_long(f"{len(prompt):,}")
        self._source.check_tokens(prompt)
        room = min(wanted, self.most - len(prompt))
        if room < wanted:
            warn_once(f"{self._why[0].upper()}{self._why[1:]} tokens, which leaves room for {room:,} new ones.")
        if self._trained and len(prompt) + room > self._trained:
            verb = "is longer than" if len(prompt) > self._trained else "may grow past"
            made_for = f"the {self._trained:,} tokens that this model was made for"
            warn_once(f"The text {verb} {made_for}. Answers degrade beyond them.")
        return room

    def _too_long(self, count: str) -> PromptTooLong:
        return PromptTooLong(f"The prompt has {count} tokens, and {self._why}, with the answer.{self._advice}")

    def _memory(self) -> int:
        if self._source.device.type == "cuda":
            return sum(torch_device(gpu).memory or 0 for gpu in self._source.devices)
        swap = 0
        with suppress(OSError, RuntimeError):  # sandboxes hide it
            swap = psutil.swap_memory().total
        return psutil.virtual_memory().total + swap
