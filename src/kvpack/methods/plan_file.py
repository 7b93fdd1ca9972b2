"""Plan files: a kv_cache_dtype together with the cache geometry that it was chosen for.

`kvpack tune` writes them, and the output of `kvpack plan --json` is one too. Other keys are ignored. A tuned
file also has `statistics`: for each layer null, or the two fields that `calibration/file.py` describes.
"""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from kvpack.plumbing.file_kinds import PLAN
from kvpack.plumbing.files import atomic_path
from kvpack.plumbing.json_files import read_json_object
from kvpack.plumbing.text import one_line, quoted

FORMAT_VERSION = 1
MAX_FILE_BYTES = 512 * 2**20

#: (KV heads, key size, value size) of a layer, or None where the layer stores no keys and values.
CacheShape = tuple[int, int, int] | None
#: By layer, as a file holds them: `calibration.load_calibration` makes tensors of them.
Statistics = tuple[Mapping[str, Any] | None, ...]


def plan_file_fields(kv_cache_dtype: str, shapes: Sequence[CacheShape]) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "kv_cache_dtype": kv_cache_dtype,
        "cache_shapes": [list(shape) if shape else None for shape in shapes],
    }


def write_plan_file(
    path: str | os.PathLike[str],
    kv_cache_dtype: str,
    shapes: Sequence[CacheShape],
    measured: Mapping[str, Any] | None = None,
    statistics: Statistics | None = None,
) -> None:
    """`shapes` is `Plan.cache_shapes`. `measured` is kept for people to read, and never read back."""
    fields = plan_file_fields(kv_cache_dtype, shapes)
    lines = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in fields.items()]
    if measured is not None:
        lines.append('  "measured": ' + json.dumps(dict(measured), indent=2).replace("\n", "\n  "))
    if statistics is not None:
        lines.append(f'  "statistics": {json.dumps(statistics)}')
    with atomic_path(path, PLAN) as temporary:
        temporary.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def read_plan_file(path: str | os.PathLike[str]) -> tuple[str, tuple[CacheShape, ...], Statistics | None]:
    document = {key.strip().lower(): value for key, value in read_json_object(path, MAX_FILE_BYTES).items()}
    source = f"'{one_line(path)}'"
    if missing := [key for key in ("format_version", "kv_cache_dtype", "cache_shapes") if document.get(key) is None]:
        raise ValueError(
            f"{source} is not a plan file: it has no '{missing[0]}'. `kvpack tune` and `kvpack plan --json` write them."
        )
    if _whole(document["format_version"]) != FORMAT_VERSION:
        raise ValueError(
            f"The plan file {source} has format version {quoted(document['format_version'])}, and this kvpack reads "
            f"version {FORMAT_VERSION}. Upgrade kvpack, or make the plan again."
        )
    name, shapes = document["kv_cache_dtype"], document["cache_shapes"]
    if not isinstance(name, str):
        raise ValueError(f"In the plan file {source}, kv_cache_dtype is {quoted(name)}; expected text such as 'pack4'.")
    if not isinstance(shapes, list) or not all(shape is None or _is_shape(shape) for shape in shapes):
        raise ValueError(
            f"In the plan file {source}, cache_shapes must hold [KV heads, key size, value size] "
            "or null for each layer."
        )
    statistics = document.get("statistics")
    if statistics is not None and not (
        isinstance(statistics, list)
        and len(statistics) == len(shapes)
        and all(isinstance(entry, dict | None) for entry in statistics)
    ):
        raise ValueError(f"In the plan file {source}, statistics must hold an object or null for each layer.")
    sizes = tuple(shape and (_whole(shape[0]), _whole(shape[1]), _whole(shape[2])) for shape in shapes)
    return name, sizes, tuple(statistics) if statistics else None


def _is_shape(shape: Any) -> bool:
    return isinstance(shape, list) and len(shape) == 3 and all(_whole(size) > 0 for size in shape)


def _whole(value: Any) -> int:
    """The whole number that a value spells, or 0."""
    try:
        return int(float(value)) if float(value).is_integer() else 0
    except (TypeError, ValueError, OverflowError):
        return 0
