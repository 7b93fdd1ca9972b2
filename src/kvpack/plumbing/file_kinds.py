"""The kinds of file that kvpack writes, told by their contents. `files.atomic_path` replaces only like with like."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

#: What a saved cache has as `format` in its safetensors metadata, and the key of a calibration's document there.
CACHE_FORMAT = "kvpack-cache"
CALIBRATION_KEY = "kvpack_calibration"
#: Ends each plot. Picture formats ignore what follows their data, and in SVG this is a comment.
PLOT_SIGNATURE = b"<!-- drawn by kvpack -->\n"

MAX_JSON_BYTES = 512 * 2**20
MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit


class FileKind(NamedTuple):
    #: With its article, as in "a plan file".
    name: str
    recognizes: Callable[[Path], bool]


def text_kind(name: str, first_words: str) -> FileKind:
    """A kind of text file that always begins alike, such as a report with its title."""
    start = first_words.encode()
    return FileKind(name, lambda path: _read(path, 0, len(start)) == start)


def json_kind(name: str, *keys: str) -> FileKind:
    """A kind of JSON object that always has these keys."""
    return FileKind(name, lambda path: _has_keys(path, *keys))


def _read(path: Path, start: int, count: int) -> bytes:
    try:
        with open(path, "rb") as file:
            file.seek(start)
            return file.read(count)
    except OSError:
        return b""


def _json_object(data: bytes) -> dict[str, Any]:
    try:
        document = json.loads(data)
    except (ValueError, RecursionError):
        return {}
    return document if isinstance(document, dict) else {}


def _has_keys(path: Path, *keys: str) -> bool:
    size = os.path.getsize(path)
    return size <= MAX_JSON_BYTES and set(keys) <= {key.strip().lower() for key in _json_object(_read(path, 0, size))}


def _safetensors_metadata(path: Path) -> dict[str, Any]:
    """From the header alone, so that a file of ours that was cut short still counts as ours."""
    length = int.from_bytes(_read(path, 0, 8), "little")
    metadata = _json_object(_read(path, 8, length)).get("__metadata__") if length <= MAX_HEADER_BYTES else None
    return metadata if isinstance(metadata, dict) else {}


def _is_calibration(path: Path) -> bool:
    return CALIBRATION_KEY in _safetensors_metadata(path) or _has_keys(path, "format_version", "kv_cache", "layers")


def _is_plot(path: Path) -> bool:
    return _read(path, max(os.path.getsize(path) - len(PLOT_SIGNATURE), 0), len(PLOT_SIGNATURE)) == PLOT_SIGNATURE


PLAN = json_kind("a plan file", "format_version", "kv_cache_dtype", "cache_shapes")
CALIBRATION = FileKind("a file from `kvpack calibrate`", _is_calibration)
SAVED_CACHE = FileKind("a kvpack cache", lambda path: _safetensors_metadata(path).get("format") == CACHE_FORMAT)
PLOT = FileKind("a plot", _is_plot)
