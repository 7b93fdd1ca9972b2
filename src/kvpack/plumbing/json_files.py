"""Reading the small JSON files that describe checkpoints and plans, within stated limits."""

import json
import os
from collections.abc import Mapping
from typing import Any

from kvpack.plumbing.files import read_text
from kvpack.plumbing.text import one_line, quoted

MAX_JSON_BYTES = 16 * 2**20
MAX_NESTING = 64


def read_json_object(path: str | os.PathLike[str], max_bytes: int = MAX_JSON_BYTES) -> dict[str, Any]:
    source = f"'{one_line(path)}'"
    if not os.path.isfile(path):  # opening a pipe would wait for ever
        raise ValueError(f"Cannot read {source}: {'not a regular' if os.path.exists(path) else 'no such'} file.")
    text = read_text(path, max_bytes).lstrip("\ufeff").strip()
    if text.startswith("version https://git-lfs"):
        raise ValueError(f"{source} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.")
    if not text:
        raise ValueError(f"{source} is empty; expected a JSON object.")
    if text.startswith("<"):
        raise ValueError(f"{source} is a web page, not JSON. Download the raw file.")
    try:
        document = json.loads(text, strict=False)
    except RecursionError:
        raise _too_deep(source) from None
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{source} is not valid JSON: {error.msg} (line {error.lineno}, column {error.colno})."
        ) from None
    except ValueError:
        raise ValueError(f"{source} is not valid JSON: it holds a number with thousands of digits.") from None
    if not isinstance(document, dict):
        raise ValueError(f"{source} holds {quoted(document)}; expected a JSON object.")
    check_nesting(document, source)
    return document


def check_nesting(document: Mapping[str, Any], source: str) -> None:
    level: list[Any] = [document]
    for _ in range(MAX_NESTING):
        children = (child for node in level for child in (node.values() if isinstance(node, Mapping) else node))
        level = list({id(child): child for child in children if isinstance(child, dict | list | tuple)}.values())
        if not level:
            return
    raise _too_deep(source)


def _too_deep(source: str) -> ValueError:
    return ValueError(f"{source} is nested deeper than the limit of {MAX_NESTING} levels.")
