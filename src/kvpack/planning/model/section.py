"""One object of a config file, read as people save it: in any letter case, with numbers and booleans as strings."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from kvpack.plumbing.text import quoted

MAX_SIZE = 2**31
_NOTHING = ("", "null", "none")
_BOOLEANS = {"true": True, "yes": True, "1": True, "1.0": True, "false": False, "no": False, "0": False, "0.0": False}


class Section:
    """Getters take synonyms, best first, and return None where all are absent or null."""

    def __init__(self, values: Mapping[Any, Any], source: str, asked: set[str] | None = None) -> None:
        self.source, self.original = source, values
        #: Every key that was looked for, at any level of the same file.
        self.asked = set() if asked is None else asked
        self.values: dict[str, Any] = {}
        for key, value in values.items():
            name = str(key).strip().lower()
            if name == key or name not in self.values:  # the exact spelling is the one that engines read
                self.values[name] = None if isinstance(value, str) and value.strip().lower() in _NOTHING else value

    def find(self, *names: str) -> str | None:
        self.asked.update(names)
        return next((name for name in names if self.values.get(name) is not None), None)

    def get(self, *names: str) -> Any:
        return self.values.get(self.find(*names) or names[0])

    def word(self, *names: str) -> str | None:
        value = self.get(*names)
        return value.strip().lower() if isinstance(value, str) else None

    def flag(self, name: str) -> bool | None:
        value = self.get(name)
        if value is None:
            return None
        spelling = str(value).strip().lower() if isinstance(value, str | float) or value in (0, 1) else ""
        if spelling not in _BOOLEANS:
            raise self.bad(name, value, "true or false")
        return _BOOLEANS[spelling]

    def count(self, *names: str, minimum: int = 1, layer: int | None = None) -> int | None:
        """A whole number. With `layer`, a list that has one for each layer will do too."""
        name = self.find(*names)
        if name is None:
            return None
        value = self.values[name]
        if layer is not None and isinstance(value, list | tuple) and layer < len(value):
            value = value[layer]
        return self._whole(name, value, minimum)

    def counts(self, *names: str) -> list[int] | None:
        values = self.sequence(*names)
        return None if values is None else [self._whole(self.find(*names), value, 0) for value in values]

    def limit(self, *names: str, layer: int | None = None) -> int | None:
        """A length in tokens. Zero, negative and infinite lengths all say that there is no limit."""
        value = self.get(*names)
        if layer is not None and isinstance(value, list | tuple) and value:
            value = value[layer % len(value)]
        if value is None or value is False or not 0 < as_number(value, default=1) <= MAX_SIZE:
            return None
        return self._whole(self.find(*names), value, 1)

    def section(self, *names: str) -> Section | None:
        name = self.find(*names)
        if name is None:
            return None
        if not isinstance(self.values[name], Mapping):
            raise self.bad(name, self.values[name], "an object")
        return Section(self.values[name], self.source, self.asked)

    def child(self, name: str) -> Section:
        """The named object, or an empty one where there is anything else."""
        value = self.get(name)
        return Section(value if isinstance(value, Mapping) else {}, self.source, self.asked)

    def merged(self, overrides: Mapping[str, Any]) -> Section:
        if not overrides:
            return self
        result = Section({}, self.source, self.asked)
        result.values = {**self.values, **overrides}
        return result

    def bad(self, name: str | None, value: Any, expected: str) -> ValueError:
        return ValueError(f"In {self.source}, {quoted(name)} is {quoted(value)}; expected {expected}.")

    def _whole(self, name: str | None, value: Any, minimum: int) -> int:
        number = as_number(value, default=math.nan)
        if not (minimum <= number <= MAX_SIZE and number.is_integer()):
            raise self.bad(name, value, f"a whole number from {minimum} to {MAX_SIZE}")
        return int(number)

    def sequence(self, *names: str) -> Sequence[Any] | None:
        value = self.get(*names)
        if value is not None and not isinstance(value, list | tuple):
            raise self.bad(self.find(*names), value, "a list")
        return value


def as_number(value: Any, default: float) -> float:
    if isinstance(value, Mapping):  # how transformers writes the floats that JSON lacks
        value = value.get("__float__")
    try:
        return float(default if isinstance(value, bool) else value)
    except OverflowError:
        return math.inf
    except (TypeError, ValueError):
        return float(default)


def whole_number(name: str, value: object, limit: int) -> int | None:
    """Of an argument that may be left out."""
    number = as_number(value, default=0)
    if value is not None and not (1 <= number <= limit and number.is_integer()):
        raise ValueError(f"{name} must be a whole number from 1 to {limit}, not {quoted(value)}.")
    return None if value is None else int(number)
