"""Lays out a table within a width. rich would cut numbers short, and takes too long to import for `kvpack plan`."""

import textwrap
from collections.abc import Iterator
from itertools import zip_longest
from typing import NamedTuple

GAP = "  "
#: Words are not wrapped into a narrower column than this.
NARROWEST_WORDS = 24


class Column(NamedTuple):
    header: str
    cells: list[str]
    holds_words: bool

    def width(self, wrap_header: bool = False, wrap_words: bool = False) -> int:
        header = max(map(len, self.header.split()), default=0) if wrap_header else len(self.header)
        cells = max(map(len, self.cells), default=0)
        return max(header, min(cells, NARROWEST_WORDS) if wrap_words and self.holds_words else cells)


def table_lines(columns: list[Column], keys: int, width: int) -> Iterator[str]:
    for number, part in enumerate(_parts(columns, keys, width)):
        if number:
            yield ""
        widths = _widths(part, width)
        headers = [_wrapped(column.header, room)[::-1] for column, room in zip(part, widths, strict=True)]
        lines = [*reversed(list(zip_longest(*headers, fillvalue=""))), tuple("-" * room for room in widths)]
        for row in zip(*(column.cells for column in part), strict=True):
            lines += zip_longest(*map(_wrapped, row, widths), fillvalue="")
        for line in lines:
            cells = zip(line, part, widths, strict=True)
            yield GAP.join(
                f"{cell:{'<' if column.holds_words else '>'}{room}}" for cell, column, room in cells
            ).rstrip()


def _parts(columns: list[Column], keys: int, width: int) -> list[list[Column]]:
    groups: list[list[Column]] = []
    for column in columns[keys:]:
        if column.header or not groups:
            groups.append([])
        groups[-1].append(column)
    parts = [columns[:keys]]
    for group in groups:
        if len(parts[-1]) > keys and _total([column.width(True, True) for column in parts[-1] + group]) > width:
            parts.append(columns[:keys])
        parts[-1] += group
    return parts


def _widths(columns: list[Column], width: int) -> list[int]:
    """Takes room from the column that has the most to spare, in its header before its words."""
    widths = [column.width() for column in columns]
    for wrap_words in (False, True):
        least = [column.width(True, wrap_words) for column in columns]
        while _total(widths) > width and widths != least:
            index = max(range(len(columns)), key=lambda index: widths[index] - least[index])
            widths[index] = max(least[index], widths[index] - (_total(widths) - width))
    return widths


def _total(widths: list[int]) -> int:
    return sum(widths) + len(GAP) * (len(widths) - 1)


def _wrapped(text: str, width: int) -> list[str]:
    return [text] if len(text) <= width else textwrap.wrap(text, width, break_on_hyphens=False)
