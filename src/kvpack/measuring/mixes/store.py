"""Measurements on disk, in `mixes/` under the cache folder. Any file there may be deleted, and is then made again.

A file is JSON: a format version, the key that it answers to, the measurement, and the measurement's SHA-256.
"""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvpack.methods.pages import Side
from kvpack.methods.plan_file import MAX_FILE_BYTES, Statistics
from kvpack.plumbing.files import atomic_path, cache_folder
from kvpack.plumbing.json_files import read_json_object
from kvpack.plumbing.notices import logger, warn_once
from kvpack.plumbing.text import one_line

#: Raise this when the layout, the tasks or the encoder change: older measurements are then made again.
FORMAT_VERSION = 3


@dataclass(frozen=True)
class Measurement:
    """One measurement serves a mix of any size."""

    #: The names of the methods that were tried.
    methods: list[str]
    #: (layer, side) -> [tasks, kv_heads, methods]: the KL that each would add. Layers that are not fused are missing.
    harms: dict[tuple[int, Side], NDArray[np.float64]]
    statistics: Statistics
    #: False if the model was known to give none, which the same weights may do when they are loaded another way.
    tried_gradients: bool


_unwritten: dict[Path, Measurement] = {}


def key_of(*facts: Any) -> str:
    return _digest(facts)[:32]


def recall(key: str) -> Measurement | None:
    if (path := _path(key)) in _unwritten:
        return _unwritten[path]
    try:
        return read_measurement(path, key) if path.exists() else None
    except (ValueError, OSError) as error:
        logger.warning("Measuring again. %s", one_line(error))
        return None


def keep(key: str, measurement: Measurement) -> None:
    """Two processes may do this at once: each replaces the file whole, and either's measurement is good."""
    path = _path(key)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_measurement(path, key, measurement)
        _unwritten.pop(path, None)
    except (ValueError, OSError):
        _unwritten[path] = measurement
        warn_once(
            f"Cannot write to '{one_line(path.parent)}', so this measurement lasts only as long as the process. "
            "Set KVPACK_CACHE_DIR to a writable folder."
        )


def write_measurement(path: Path, key: str, measurement: Measurement) -> None:
    harms = [[layer, side, table.tolist()] for (layer, side), table in measurement.harms.items()]
    fields = vars(measurement) | {"harms": harms}
    document = {"format_version": FORMAT_VERSION, "key": key, "sha256": _digest(fields), "measurement": fields}
    with atomic_path(path) as temporary:
        temporary.write_text(json.dumps(document), encoding="utf-8")


def read_measurement(path: Path, key: str) -> Measurement:
    document = read_json_object(path, MAX_FILE_BYTES)
    if (document.get("format_version"), document.get("key")) != (FORMAT_VERSION, key):
        raise ValueError(f"'{one_line(path)}' is from another version of kvpack, or for other weights.")
    fields = document.get("measurement")
    if not isinstance(fields, dict) or document.get("sha256") != _digest(fields):
        raise ValueError(f"'{one_line(path)}' is damaged.")
    harms = {(layer, side): np.array(table, np.float64) for layer, side, table in fields["harms"]}
    return Measurement(fields["methods"], harms, tuple(fields["statistics"]), fields["tried_gradients"])


def _path(key: str) -> Path:
    return cache_folder() / "mixes" / f"{key}.json"


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()
