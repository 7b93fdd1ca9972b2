"""The terminal's side of a conversation: typed lines in, streamed text out, and Ctrl-C."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from transformers import StoppingCriteria, TextStreamer

from kvpack.cli.output import printable
from kvpack.files import decode_text


def typed_lines() -> Iterator[str]:
    if sys.stdin.isatty():
        print("Type a line to send it. Ctrl-C stops an answer, and Ctrl-D ends.", file=sys.stderr)
    while line := _next_line():
        if question := decode_text(line, "stdin").strip():
            yield question


def _next_line() -> bytes:
    """Empty at the end of the input."""
    if not sys.stdin.isatty():
        return sys.stdin.buffer.readline()
    if not sys.stdout.isatty():  # the prompt must not land among the answers
        print("\n> ", end="", file=sys.stderr, flush=True)
        return sys.stdin.buffer.readline()
    with suppress(ImportError):
        import readline  # noqa: F401 (gives input() arrow keys, history, and lines of more than 4,095 bytes)
    try:
        print()
        return input("> ").encode(errors="surrogateescape") + b"\n"
    except EOFError:
        print()
        return b""


class Printer(TextStreamer):
    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        encoding = sys.stdout.encoding or "utf-8"
        shown = printable(text).encode(encoding, "backslashreplace").decode(encoding)
        print(shown, end="\n" if stream_end else "", flush=True)


class _Interrupted(StoppingCriteria):
    pressed = False

    def press(self, *_: Any) -> None:
        if self.pressed:
            raise KeyboardInterrupt
        self.pressed = True

    def __call__(self, input_ids: torch.Tensor, scores: Any, **kwargs: Any) -> Any:
        return torch.full((len(input_ids),), self.pressed, device=input_ids.device)


@contextmanager
def stop_on_interrupt(wanted: bool) -> Iterator[list[StoppingCriteria]]:
    """Ctrl-C ends the answer between two steps, which leaves the cache whole. A second one ends the command."""
    if not wanted or threading.current_thread() is not threading.main_thread():
        yield []
        return
    stop = _Interrupted()
    earlier = signal.signal(signal.SIGINT, stop.press)
    try:
        yield [stop]
    finally:
        signal.signal(signal.SIGINT, earlier)
