"""An answer's tokens as pieces of text, of reasoning and of tool calls, up to where it stops."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from typing import Any, Literal

from transformers.cli.serving.utils import ReasoningText, ToolCall, response_events_to_chunks

from kvpack.inference.endpoint.engines import Engine, Job
from kvpack.inference.endpoint.fields import CompletionFields, Fields, Refusal
from kvpack.inference.endpoint.sampling import Sampler
from kvpack.plumbing.text import one_line

#: A call's value is its name and its arguments, and the others' is text.
Piece = tuple[Literal["content", "reasoning_content", "call"], Any]
#: No character is spread over more tokens, and no token's text depends on more before it.
_CHARACTER_TOKENS = 4


class Answer:
    """Made on the event loop. `parser` is transformers' reader of this model's reasoning and calls, if it has one."""

    def __init__(
        self, engine: Engine, fields: Fields, prompt: list[int], room: int, tokenizer: Any, defaults: Any, parser: Any
    ) -> None:
        self.fields, self._engine, self._tokenizer, self._parser = fields, engine, tokenizer, parser
        self.tokens: list[int] = []
        self.finish_reason, self.reasoning_tokens = "length", 0
        # The text of a completion's first token may depend on the prompt, by a space before it.
        self._told = prompt[-_CHARACTER_TOKENS:] if isinstance(fields, CompletionFields) else []
        self._untold: list[int] = []
        self._withheld = ""
        self._queue: asyncio.Queue[int | Exception | None] = asyncio.Queue()
        loop, eos = asyncio.get_running_loop(), defaults.eos_token_id

        def send(item: int | Exception | None) -> None:
            with suppress(RuntimeError):  # the server has stopped
                loop.call_soon_threadsafe(self._queue.put_nowait, item)

        ends = {*eos} if isinstance(eos, list) else {eos} - {None}
        # A special token leaves no text in which a stop could be found.
        ends |= {tokenizer.convert_tokens_to_ids(stop) for stop in fields.stop if stop in tokenizer.all_special_tokens}
        self.job = Job(prompt, room, ends, Sampler(fields, defaults, prompt), send)
        engine.submit(self.job)

    def abandon(self) -> None:
        self._engine.cancel(self.job)
        self._queue.put_nowait(Refusal(None, "The client has left.", 499))

    async def pieces(self) -> AsyncIterator[Piece]:
        has_begun = True
        try:
            async for kind, value in self._unstopped():
                stops = kind == "call" and self.fields.one_call
                if kind == "content":
                    value, stops = self._before_stop(value if has_begun else value.lstrip())
                    has_begun |= bool(value or self._withheld)
                elif self._withheld:
                    yield "content", self._withheld
                    self._withheld = ""
                if kind == "reasoning_content":
                    self.reasoning_tokens, has_begun = len(self.tokens), False  # blank lines follow a think block
                if kind == "call" or (stops and self.finish_reason == "length"):
                    self.finish_reason = "tool_calls" if kind == "call" else "stop"
                if value:
                    yield kind, value
                if stops:
                    return
            if self._withheld:
                yield "content", self._withheld
            if self.finish_reason == "length" and self.tokens[-1] in self.job.ends:
                self.finish_reason = "stop"
        finally:
            self._engine.cancel(self.job)

    async def _unstopped(self) -> AsyncIterator[Piece]:
        while True:
            if isinstance(token := await self._queue.get(), Exception):
                raise token if isinstance(token, Refusal) else Refusal(None, one_line(token)[:500], 500)
            if token is not None:
                self.tokens.append(token)
                if token in self.job.ends:
                    continue
                self._untold.append(token)
            for piece in self._parsed(token) if self._parser else [("content", self._text(token is None))]:
                yield piece  # type: ignore[misc]
            if token is None:
                return

    def _parsed(self, token: int | None) -> list[Piece]:
        try:
            pieces = list(_pieces(self._parser.finalize()[1] if token is None else self._parser.feed([token])))
        except Exception:  # a call that is cut off or malformed is given as the text that it is
            self._parser = None
            return [("content", self._text(True))]
        if pieces:
            self._untold = []
        return pieces

    def _text(self, is_last: bool) -> str:
        """What the tokens that have not been told add, unless they end inside a character."""
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        before, after = (self._tokenizer.decode(ids, **options) for ids in (self._told, self._told + self._untold))
        if after.endswith("\ufffd") and not is_last and len(self._untold) < 4 * _CHARACTER_TOKENS:
            return ""
        if text := after[len(before) :]:
            self._told = self._untold
        self._untold = []
        return text

    def _before_stop(self, text: str) -> tuple[str, bool]:
        """What can be told now, and whether a stop has come. An end that could begin one is withheld."""
        text, stops = self._withheld + text, self.fields.stop
        if found := [at for stop in stops if (at := text.find(stop)) >= 0]:
            return text[: min(found)], True
        open_ends = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in stops))
        end = next(open_ends, len(text))
        self._withheld = text[end:]
        return text[:end], False


def _pieces(events: list[dict[str, Any]]) -> Iterator[Piece]:
    for chunk in response_events_to_chunks(events):
        if isinstance(chunk, ToolCall):
            yield "call", {"name": chunk.name, "arguments": chunk.arguments}
        else:
            yield "reasoning_content" if isinstance(chunk, ReasoningText) else "content", str(chunk)
