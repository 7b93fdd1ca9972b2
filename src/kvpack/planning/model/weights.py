"""What can be learned about a checkpoint's weights without loading them: their size and their dtype."""

import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from kvpack.planning.model import hub
from kvpack.planning.model.checkpoint import Checkpoint
from kvpack.planning.model.geometry import ModelGeometry
from kvpack.planning.model.parameters import matrices
from kvpack.planning.model.section import Section, as_number
from kvpack.planning.model.weight_bits import WeightBits
from kvpack.plumbing.json_files import read_json_object

_INDEX = "model.safetensors.index.json"
_FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_SMALLEST_WEIGHT_FILE = 1024  # anything less is a Git LFS pointer


@dataclass(frozen=True)
class Weights:
    size: int  # bytes
    #: From the config's sizes, because no file gives it.
    estimated: bool


def stored_dtype(folder: str | None) -> str | None:
    """The commonest float type in the header of the first local weight file."""
    if not (files := _weight_files(folder, "*.safetensors")):
        return None
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(files[0], framework="numpy") as file:
            names = file.keys()
            dtypes = Counter(file.get_slice(name).get_dtype() for name in names)
    except (SafetensorError, OSError):
        return None
    return next((_FLOATS[dtype] for dtype, _ in dtypes.most_common() if dtype in _FLOATS), None)


def value_bytes(dtype: str) -> int:
    return 4 if dtype == "float32" else 2


def measure_weights(
    checkpoint: Checkpoint, geometry: ModelGeometry, stored: str | None, running: str
) -> Weights | None:
    """Their size in memory, where the checkpoint holds the dtype `stored` and the model runs in `running`."""
    plain = value_bytes(running)
    try:
        bits = WeightBits(checkpoint)
        if size := _size_on_disk(checkpoint):
            return Weights(size if bits.quantized else size * plain // value_bytes(stored or running), estimated=False)
        estimate = 0.0
        for matrix in matrices(checkpoint.config, geometry):
            estimate += matrix.size * ((matrix.linear and bits.of(matrix.name)) or 8 * plain) / 8
    except (ValueError, OSError):  # the plan is about the cache, and stands without this
        return None
    return Weights(int(estimate), estimated=True) if estimate >= 1 else None


def _weight_files(folder: str | None, pattern: str) -> list[Path]:
    files = sorted(Path(folder).glob(pattern)) if folder else []
    files = [file for file in files if file.is_file() and file.stat().st_size > _SMALLEST_WEIGHT_FILE]
    # Mistral ships its weights twice.
    return [file for file in files if not file.name.startswith("consolidated")] or files


def _size_on_disk(checkpoint: Checkpoint) -> int | None:
    index = os.path.join(checkpoint.folder, _INDEX) if checkpoint.folder else None
    files = _weight_files(checkpoint.folder, "*.safetensors") or _weight_files(checkpoint.folder, "pytorch_model*.bin")
    try:
        if checkpoint.hub_name and not any(file.name == "model.safetensors" for file in files):
            index = hub.download(checkpoint.hub_name, _INDEX, checkpoint.revision)
            if index is None:
                return hub.file_size(checkpoint.hub_name, "model.safetensors", checkpoint.revision)
        total = Section(read_json_object(index), _INDEX).child("metadata").get("total_size") if index else None
    except (ValueError, OSError):
        total = None
    if 0 < (size := as_number(total, default=0)) < 2**60:
        return int(size)
    return sum(file.stat().st_size for file in files)
