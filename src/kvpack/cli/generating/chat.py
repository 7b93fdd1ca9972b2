"""What a person types in `kvpack generate --interactive`: questions, and a few commands."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from typing import Any, TextIO

from kvpack.cli.console.output import print_text
from kvpack.cli.generating.dialogue import Dialogue
from kvpack.plumbing.files import MAX_TEXT_BYTES, decode_text
from kvpack.plumbing.text import quoted

COMMANDS = {
    "/help": "Show this",
    "/undo": "Forget the last question and its answer",
    "/clear": "Forget the conversation, but keep the document and the system message",
    "/exit": "End, as Ctrl-D does",
}
KEYS = (
    "Enter sends, and Alt-Enter starts a new line. A pasted paragraph is one turn. "
    "The arrow keys edit and recall. Ctrl-C stops an answer."
)
# What other chats call them.
_OTHER_NAMES = {"/?": "/help", "/reset": "/clear", "/quit": "/exit", "/bye": "/exit"}


def questions(dialogue: Dialogue) -> Iterator[str]:
    """The commands among the turns are carried out here, on `dialogue`."""
    for turn in filter(None, map(str.strip, _typed_turns() if sys.stdin.isatty() else _piped_lines())):
        command = _OTHER_NAMES.get(turn.lower(), turn.lower())
        if command == "/exit":
            return
        if command == "/help":
            for name, meaning in COMMANDS.items():
                _say(meaning, f"{name:8}")
            _say(KEYS)
        elif command == "/undo":
            _say("Forgot the last question and its answer." if dialogue.turns else "There is nothing to undo.")
            del dialogue.turns[-1:]
        elif command == "/clear":
            dialogue.turns.clear()
            _say("Forgot the conversation.")
        elif re.match(r"/[a-z][a-z_-]*(\s|$)", command):
            known = ", ".join(COMMANDS)
            _say(f"There is no command {quoted(turn)}. The commands are {known}. To send it, double its slash.")
        else:
            yield re.sub("^/(?=/[A-Za-z])", "", turn)


def _say(text: str, label: str = "") -> None:
    print_text(text, label, sys.stderr)


def _piped_lines() -> Iterator[str]:
    """Each as it comes, so that a program can wait for one answer before it writes the next question."""
    while line := sys.stdin.buffer.readline(MAX_TEXT_BYTES + 1):
        if len(line) > MAX_TEXT_BYTES:
            raise ValueError(f"A line of stdin is longer than the limit of {MAX_TEXT_BYTES / 2**20:g} MiB.")
        if b"\0" in line:  # in UTF-16, as PowerShell writes it, a line does not end at that byte
            yield from decode_text(line + sys.stdin.buffer.read(MAX_TEXT_BYTES), "stdin").split("\n")
        else:
            yield decode_text(line, "stdin")


def _typed_turns() -> Iterator[str]:
    _say("Type a question, or /help. Ctrl-C stops an answer, and Ctrl-D ends.")
    screen = next((stream for stream in (sys.stderr, sys.stdout) if stream.isatty()), None)
    if screen is None:
        yield from _piped_lines()
        return
    editor = line_editor(screen)
    while True:
        print(file=screen)
        try:
            typed = editor.prompt()
        except EOFError:
            return
        yield decode_text(typed.encode(errors="surrogateescape").replace(b"\0", b""), "stdin")


def line_editor(screen: TextIO, **options: Any) -> Any:
    """Its history stays in memory, since questions are as private as the document."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.completion import WordCompleter
    from prompt_toolkit.filters import Condition, has_focus
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys, editing = KeyBindings(), has_focus("DEFAULT_BUFFER")

    @keys.add("enter", filter=editing)
    def send(event: Any) -> None:
        # Not every terminal marks a paste, but keys that arrive together with Enter were not typed.
        if any(key.data[:1] not in ("", "\x1b", "\x03", "\x04") for key in event.key_processor.input_queue):
            event.current_buffer.insert_text("\n")
        else:
            event.current_buffer.validate_and_handle()

    @keys.add("escape", "enter", filter=editing)
    def new_line(event: Any) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add("c-c", filter=editing & Condition(lambda: bool(editor.default_buffer.text)))
    def discard(event: Any) -> None:
        event.current_buffer.reset()

    editor: Any = PromptSession(
        "> ",
        multiline=True,
        prompt_continuation="  ",
        key_bindings=keys,
        completer=WordCompleter(list(COMMANDS), sentence=True),
        complete_while_typing=False,
        reserve_space_for_menu=0,
        enable_suspend=True,
        output=create_output(screen),
        **options,
    )
    return editor
