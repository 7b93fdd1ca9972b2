"""The terminal's side of a conversation: streamed text, and Ctrl-C."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import StoppingCriteria, TextStreamer

from kvpack.cli.console.output import printable


class Printer(TextStreamer):
    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        print(printable(text), end="\n" if stream_end else "", flush=True)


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
