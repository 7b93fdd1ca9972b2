"""Finds a GGUF model, on disk or on the hub, and reads its header. No tensor is read."""

import math
import mmap
import os
import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from kvpack.planning.model import hub
from kvpack.plumbing.text import one_line, quoted

MAX_HEADER_BYTES = 128 * 2**20

_ON_HUB = re.compile(r"([\w.-]+/[\w.-]+)(?::([\w.-]+)|/(?:(?:blob|resolve)/([^/]+)/)?(.+\.gguf))?", re.IGNORECASE)
_HUB_PREFIX = re.compile(r"^(https://)?(huggingface|hf)\.co/|\?download=true$")
_SPLIT = re.compile(r"-[0-9]{5}-of-([0-9]{5})(\.gguf)$", re.IGNORECASE)
#: Files that are published beside a model: projectors, draft models and importance matrices.
_COMPANION = re.compile(r"mmproj|imatrix|(mtp|eagle3|dflash|dspark)-")
_STRING, _ARRAY = 8, 9
_SCALARS = dict(zip((*range(8), 10, 11, 12), "BbHhIif?Qqd", strict=True))
#: Longer lists are the tokenizer's, and are skipped.
_LONGEST_LIST = 4096
#: The bits of a weight, by ggml's number for its type.
_TYPE_BITS = {
    **{0: 32, 1: 16, 2: 4.5, 3: 5, 6: 5.5, 7: 6, 8: 8.5, 10: 2.625, 11: 3.4375, 12: 4.5, 13: 5.5, 14: 6.5625},
    **{16: 2.0625, 17: 2.3125, 18: 3.0625, 19: 1.5625, 20: 4.5, 21: 3.4375, 22: 2.5625, 23: 4.25, 29: 1.75, 30: 16},
    **{34: 1.6875, 35: 2.0625, 39: 4.25, 40: 4.5, 41: 1.125, 42: 2.25, 43: 8},
}


@dataclass(frozen=True)
class Gguf:
    #: Of the first part: absolute, or within `repository`.
    path: str
    metadata: Mapping[str, Any]
    #: The names of the tensors. On the hub, only the first part's.
    tensors: frozenset[str]
    weight_bytes: int
    repository: str | None = None
    revision: str | None = None


def is_gguf(name: object) -> bool:
    """Whether a model's name stands for a GGUF. The hub is not asked."""
    if not isinstance(name, str | os.PathLike) or "\0" in (text := os.fsdecode(name)):
        return False
    if (path := existing_path(text)) is None:
        match = _ON_HUB.fullmatch(text := _HUB_PREFIX.sub("", text.strip()))
        return text.lower().endswith("gguf") or bool(match and match[2])
    try:
        if os.path.isdir(path):
            names = [entry.lower() for entry in os.listdir(path)]
            return any(entry.endswith(".gguf") for entry in names) and not {"config.json", "params.json"} & {*names}
        if path.lower().endswith(".gguf") or not os.path.isfile(path):
            return path.lower().endswith(".gguf")
        with open(path, "rb") as file:  # Ollama's files have no suffix
            return file.read(4) == b"GGUF"
    except OSError:
        return False


def read_gguf(name: str, revision: str | None = None) -> Gguf:
    """`name` is a file or any of its parts, a folder with one model, `owner/repo/file.gguf` or `owner/repo[:QUANT]`."""
    if path := existing_path(name):
        try:
            return _from_disk(os.path.abspath(path))
        except OSError as error:
            raise ValueError(f"Cannot read '{one_line(error.filename or path)}': {error.strerror}.") from error
    match = _ON_HUB.fullmatch(_HUB_PREFIX.sub("", name.strip()))
    # "models/tiny.gguf" is a path with a slip in it, and the hub need not hear of it.
    if not match or match[1].lower().endswith(".gguf") or (match[4] and os.path.isdir(match[1].partition("/")[0])):
        raise ValueError(f"The model '{one_line(name[:1000])}' was not found: no such file or folder.")
    return _from_hub(match[1], match[4], match[2], revision or match[3])


def existing_path(name: str) -> str | None:
    return next(filter(os.path.exists, (name, os.path.expanduser(name.strip()))), None)


def gguf_parts(path: str) -> list[str]:
    """All the files of the model that this one is a part of."""
    if not (split := _SPLIT.search(path)):
        return [path]
    return [f"{path[: split.start()]}-{n:05}-of-{split[1]}{split[2]}" for n in range(1, max(int(split[1]), 1) + 1)]


def _models(paths: list[str]) -> list[str]:
    """The first part of each."""
    files = [path for path in sorted(paths) if path.lower().endswith(".gguf")]
    return [path for path in files if gguf_parts(path)[0] == path and not _COMPANION.search(os.path.basename(path))]


def _from_disk(path: str) -> Gguf:
    if os.path.isdir(path):
        if len(models := _models(os.listdir(path))) != 1:
            raise ValueError(f"The folder '{one_line(path)}' holds {len(models)} GGUF models. Name one{_of(models)}.")
        path = os.path.join(path, models[0])
    parts, headers = gguf_parts(path), []
    for part in parts:
        if not os.path.isfile(part):
            raise ValueError(f"The model has {len(parts)} part(s), and '{one_line(part)}' is missing. Download it.")
        with open(part, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            data = mmap.mmap(file.fileno(), min(size, MAX_HEADER_BYTES), access=mmap.ACCESS_READ) if size else b""
        headers.append(_whole(_parse(data, part, size), part, size, len(parts)))
    tensors = frozenset(name for header in headers for name in header.tensors)
    return replace(headers[0], tensors=tensors, weight_bytes=sum(header.weight_bytes for header in headers))


def _from_hub(repository: str, path: str | None, quant: str | None, revision: str | None) -> Gguf:
    sizes, folder = hub.listing(repository, revision)
    models = _models(list(sizes))
    if path is None:  # as llama.cpp's -hf chooses
        tags = [re.escape(quant)] if quant else ["Q4_K_M", "Q8_0", ".*"]
        found = (model for tag in tags for model in models if re.search(f"(^|[-./]){tag}[.-]", model, re.IGNORECASE))
        path = next(found, None)
    if path is None or not set(parts := gguf_parts(path)) <= set(sizes):
        where = "The local cache of" if folder else "The repository"
        wanted = quoted(path or quant) if path or quant else "model"
        raise ValueError(f"{where} {quoted(repository)} has no whole GGUF {wanted}. Name another{_of(models)}.")
    if folder:
        model = _from_disk(os.path.join(folder, parts[0]))
    else:
        data, header, size, name = b"", None, sizes[parts[0]], f"{repository}/{parts[0]}"
        while header is None and len(data) < (end := min(2**22 + 2 * len(data), size, MAX_HEADER_BYTES)):
            data += hub.read_range(repository, parts[0], revision, len(data), end)
            header = _parse(data, name, size)
        header = _whole(header, name, size, len(parts))
        model = replace(header, weight_bytes=header.weight_bytes + sum(sizes[part] for part in parts[1:]))
    return replace(model, path=parts[0], repository=repository, revision=revision)


def _of(models: list[str]) -> str:
    return f": {', '.join(map(quoted, models[:30]))}" if models else ""


def _cut_short(name: str, size: int, needed: str) -> ValueError:
    return ValueError(f"'{one_line(name)}' is cut short or damaged: it has {size:,} bytes, and {needed}.")


def _whole(header: Gguf | None, name: str, size: int, parts: int) -> Gguf:
    if header is None:
        raise _cut_short(name, size, "its header does not end within them")
    if (header.metadata.get("split.count") or 1) != parts:
        raise ValueError(
            f"'{one_line(name)}' is one of {quoted(header.metadata.get('split.count', 1))} parts, which its name does "
            "not say. llama.cpp finds parts by their names, such as model-00001-of-00003.gguf."
        )
    return header


def _parse(data: "bytes | mmap.mmap", name: str, size: int) -> Gguf | None:
    """One part, of `size` bytes. None if its header goes on past `data`."""
    if data[:4] != b"GGUF"[: len(data)]:
        pointer = ", but a Git LFS pointer: run `git lfs pull`" if data[:12] == b"version http" else ""
        raise ValueError(f"'{one_line(name)}' is not a GGUF file{pointer}.")
    cursor = _Cursor(data)
    try:
        _, version, tensor_count, key_count = cursor.take("4sIQQ")
        if version not in (2, 3):
            raise ValueError(f"'{one_line(name)}' is big-endian or of GGUF version {version}; llama.cpp reads 2 and 3.")
        metadata = {cursor.string(): cursor.value(*cursor.take("I")) for _ in range(key_count)}
        names, end = [], 0
        for _ in range(tensor_count):
            names.append(cursor.string())
            *shape, kind, offset = cursor.take(f"{min(*cursor.take('I'), 4)}QIQ")
            end = max(end, offset + int(math.prod(shape) * _TYPE_BITS.get(kind, 1) / 8))
        start = cursor.position + -cursor.position % metadata.get("general.alignment", 32)
    except (struct.error, OverflowError):
        return None
    except (KeyError, TypeError, ZeroDivisionError):
        raise ValueError(f"'{one_line(name)}' is damaged before byte {cursor.position:,}. Get it again.") from None
    if names and start + end > size:
        raise _cut_short(name, size, f"its tensors need {start + end:,}")
    return Gguf(name, metadata, frozenset(names), end)


class _Cursor:
    def __init__(self, data: "bytes | mmap.mmap") -> None:
        self.data, self.position = data, 0

    def take(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{layout}", self.data, self.position)
        self.position += struct.calcsize(f"<{layout}")
        return values

    def string(self) -> str:
        return str(self.take(f"{self.take('Q')[0]}s")[0], "utf-8", "replace")

    def value(self, kind: int) -> Any:
        if kind != _ARRAY:
            return self.string() if kind == _STRING else self.take(_SCALARS[kind])[0]
        kind, count = self.take("IQ")
        if kind != _STRING and count <= _LONGEST_LIST:
            return list(self.take(f"{count}{_SCALARS[kind]}"))
        if kind != _STRING:
            self.take(f"{count * struct.calcsize(_SCALARS[kind])}x")
            return None
        # A tokenizer has up to a million strings, so this loop is most of the time that a plan takes.
        length_at, data, position = struct.Struct("<Q").unpack_from, self.data, self.position
        for _ in range(count):
            position += 8 + length_at(data, position)[0]
        self.position = position
        return None
