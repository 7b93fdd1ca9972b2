"""Chooses llama-server's slot for each prompt, fills it from the folder if that knows more, and saves it afterwards."""

from __future__ import annotations

import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kvpack.inference.llama_prompts.slot_files import expand, squeezed
from kvpack.inference.prefix_folder import Entry, PrefixFolder, common_prefix
from kvpack.plumbing.notices import warn_once

#: Sends a path and a JSON body, or None to get, to the server. Raises OSError unless that succeeds.
Ask = Callable[[str, Any], Any]

#: A file is worth reading or writing for this many more tokens, and for this share of a prompt.
LEAST_GAIN, LEAST_SHARE = 128, 1 / 64


@dataclass
class _Slot:
    id: int
    #: The last prompt. A mistake about it costs only time, as the server compares the tokens itself.
    tokens: list[int] = field(default_factory=list)
    answering: bool = False
    saving: bool = False


class Slots:
    def __init__(self, folder: PrefixFolder, identity: str, exchange: Path) -> None:
        """`exchange` is the server's --slot-save-path."""
        self.folder, self.identity, self.exchange = folder, identity, exchange
        self._slots: list[_Slot] = []  # the least recently used first
        self._changed = threading.Condition()

    @contextmanager
    def serving(self, tokens: list[int], ask: Ask) -> Iterator[int]:
        slot = self._take(tokens, ask)
        try:
            entry = self.folder.find(self.identity, tokens)
            if entry and _is_worth(entry.shared - common_prefix(slot.tokens, tokens), tokens):
                with self._file(slot) as path:
                    self._restore(slot, entry, path, ask)
            yield slot.id
            with self._changed:
                slot.tokens, slot.answering, slot.saving = tokens, False, True
            entry = self.folder.find(self.identity, tokens)
            with self._file(slot) as path:
                if _is_worth(len(tokens) - (entry.shared if entry else 0), tokens):
                    saved = ask(f"/slots/{slot.id}?action=save", {"filename": path.name})["n_saved"]
                    tokens = tokens[:saved]  # the client may have left early
                elif entry:
                    self.folder.touch(entry)
                if tokens and path.exists():
                    self.folder.put(self.identity, tokens, lambda: squeezed(path))
        finally:
            with self._changed:
                slot.answering = slot.saving = False
                self._changed.notify_all()

    def _take(self, tokens: list[int], ask: Ask) -> _Slot:
        held = {each["id"]: each.get("n_prompt_tokens", 0) for each in ask("/slots", None)}
        with self._changed:
            self._slots = self._slots or [_Slot(number) for number in held]
            for each in self._slots:
                del each.tokens[held[each.id] :]  # the server empties idle slots when it needs their cells
            while (slot := self._best(tokens)) is None or slot.saving:
                self._changed.wait()
            self._slots.sort(key=lambda other: other is slot)
            slot.answering = True
            return slot

    def _best(self, tokens: list[int]) -> _Slot | None:
        """One that loses less than it gives, or else the one that has been idle longest."""

        def worth(slot: _Slot) -> int:
            shared = common_prefix(slot.tokens, tokens)
            return shared if 2 * shared >= len(slot.tokens) else 0

        return max((slot for slot in self._slots if not slot.answering), key=worth, default=None)

    def _restore(self, slot: _Slot, entry: Entry, path: Path, ask: Ask) -> None:
        with tempfile.TemporaryFile(dir=self.exchange) as payload:
            if not self.folder.read(entry, payload):
                return
            payload.seek(0)
            expand(payload, path)
        with suppress(OSError):
            ask(f"/slots/{slot.id}?action=restore", {"filename": path.name})
            return
        for idle in [other for other in self._slots if not other.answering and not other.saving]:  # they hold the cells
            ask(f"/slots/{idle.id}?action=erase", {})
        ask(f"/slots/{slot.id}?action=restore", {"filename": path.name})

    @contextmanager
    def _file(self, slot: _Slot) -> Iterator[Path]:
        try:
            yield (path := self.exchange / f"{slot.id}.slot")
        except OSError as error:
            warn_once(f"A prompt did not pass between llama-server and --prompt-cache: {error}")
        finally:
            path.unlink(missing_ok=True)


def _is_worth(gain: int, tokens: list[int]) -> bool:
    return gain >= max(LEAST_GAIN, LEAST_SHARE * len(tokens))
