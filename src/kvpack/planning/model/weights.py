"""What can be learned about a checkpoint's weights without loading them: their size and their dtype."""

import os
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kvpack.planning.model import hub
from kvpack.planning.model.checkpoint import Checkpoint
from kvpack.planning.model.layers import value_bytes
from kvpack.planning.model.meta_device import count_bytes, weight_bits
from kvpack.planning.model.section import Section, as_number
from kvpack.plumbing.json_files import read_json_object

_INDEX = "model.safetensors.index.json"
_FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
#: The first that matches any file counts. Mistral ships its weights twice.
_WEIGHT_FILES = (
    r"(?!consolidated|adapter)[^/]*\.safetensors",
    r"consolidated[^/]*\.safetensors",
    r"pytorch_model[^/]*\.bin",
)
_SMALLEST_WEIGHT_FILE = 1024  # anything less is a Git LFS pointer


@dataclass(frozen=True)
class Weights:
    size: int  # bytes
    #: Counted on the model that transformers builds from the config, because no file gives it.
    estimated: bool = False


def stored_dtype(folder: str | None) -> str | None:
    """The commonest float type in the header of the first local weight file."""
    if not (names := [name for name in _weight_files(_local_sizes(folder)) if name.endswith(".safetensors")]):
        return None
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(os.path.join(folder or "", min(names)), framework="numpy") as file:
            names = file.keys()
            dtypes = Counter(file.get_slice(name).get_dtype() for name in names)
    except (SafetensorError, OSError):
        return None
    return next((_FLOATS[dtype] for dtype, _ in dtypes.most_common() if dtype in _FLOATS), None)


def measure_weights(checkpoint: Checkpoint, stored: str | None, running: str, understood: bool) -> Weights | None:
    """Their size in memory, where the checkpoint holds the dtype `stored` and the model runs in `running`.

    `understood` says that the config has no key that transformers' own model for it might ignore.
    """
    if checkpoint.gguf:
        return Weights(checkpoint.gguf.weight_bytes)
    if size := _size_of_files(checkpoint):
        widened = size * value_bytes(running) // value_bytes(stored or running)
        return Weights(size if weight_bits(checkpoint) else widened)
    size = count_bytes(checkpoint, value_bytes(running)) if understood else None
    return Weights(size, estimated=True) if size else None


def _local_sizes(folder: str | None) -> dict[str, int]:
    return {file.name: file.stat().st_size for file in (Path(folder).glob("*") if folder else ()) if file.is_file()}


def _weight_files(sizes: dict[str, int]) -> dict[str, int]:
    real = {name: size for name, size in sizes.items() if size > _SMALLEST_WEIGHT_FILE}
    matching = ({name: real[name] for name in real if re.fullmatch(pattern, name)} for pattern in _WEIGHT_FILES)
    return next(filter(None, matching), {})


def _whole_size(sizes: dict[str, int]) -> int:
    """Zero while some of the shards are missing."""
    files = _weight_files(sizes)
    shards = [int(found[1]) for name in files if (found := re.search(r"-of-([0-9]+)\.", name))]
    return sum(files.values()) if len(shards) >= max(shards, default=0) else 0


def _size_of_files(checkpoint: Checkpoint) -> int | None:
    """The files come before their index, whose total is that of 16-bit weights in some quantized checkpoints."""
    name, revision = checkpoint.hub_name, checkpoint.revision
    size = _whole_size(_local_sizes(checkpoint.folder))
    with suppress(ValueError):
        size = size or (_whole_size(hub.listing(name, revision)[0]) if name else 0)
    with suppress(ValueError, OSError):
        local = checkpoint.folder and os.path.join(checkpoint.folder, _INDEX)
        if not size and (index := hub.download(name, _INDEX, revision) if name else local):
            total = as_number(Section(read_json_object(index), _INDEX).child("metadata").get("total_size"), default=0)
            size = int(total) if 0 < total < 2**60 else 0
    return size
