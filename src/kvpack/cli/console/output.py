"""Results go to stdout and all else to stderr. Text from users and checkpoints is never read as markup."""

import json
import math
import os
import re
import shutil
import sys
import textwrap
from collections.abc import Sequence
from typing import Any, TextIO

from kvpack.cli.console.tables import Column, table_lines
from kvpack.plumbing.notices import progress_bar as progress_bar

PIPE_WIDTH, NARROWEST, WIDEST_PROSE = 80, 40, 120

# Everything that can steer a terminal: control characters but tab and newline, and bidirectional overrides.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def print_json(report: Any) -> None:
    print(json.dumps(_without_nan(report), indent=2))


def _without_nan(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_text(text: str, label: str = "", file: TextIO | None = None) -> None:
    """Prose, with its later lines indented past `label`. A pipe gets whole lines, unless COLUMNS is set."""
    file = file or sys.stdout
    width = min(line_width(), WIDEST_PROSE) if file.isatty() or "COLUMNS" in os.environ else sys.maxsize
    wrapper = textwrap.TextWrapper(width, label, " " * len(label), break_long_words=False, break_on_hyphens=False)
    for line in printable(text).split("\n"):
        print(wrapper.fill(line), file=file)


def line_width() -> int:
    return max(shutil.get_terminal_size((PIPE_WIDTH, 24)).columns, NARROWEST)


def print_table(
    headers: Sequence[str], rows: Sequence[Sequence[str]], left: Sequence[int] = (0,), keys: int = 1
) -> None:
    """Aligned columns within the terminal's width, or 80 in a pipe. No cell is ever cut.

    Columns in `left` hold words. A table that is too wide first wraps its headers, then those words, and at last goes
    on below, repeating its first `keys` columns. A column without a header stays with the one before it.
    """
    cells = [[printable(cell) for cell in row] for row in (headers, *rows)]
    columns = [Column(header, body, index in left) for index, (header, *body) in enumerate(zip(*cells, strict=True))]
    print("\n".join(table_lines(columns, keys, line_width())))


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"
