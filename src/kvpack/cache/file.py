"""The container of a saved cache: a safetensors file with a format name, a version and a checksum.

Its metadata has `format`, `version`, `contents` (JSON) and `checksum`, a CRC-32 of the contents and of every tensor's
name, dtype, shape and bytes. Nothing is allocated for a size that the file merely claims.
"""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from kvpack.plumbing.file_kinds import CACHE_FORMAT, SAVED_CACHE
from kvpack.plumbing.files import FilePath, atomic_path
from kvpack.plumbing.text import one_line, quoted

VERSION = 3
MAX_HEADER_BYTES = 16 * 2**20
_LENGTH_BYTES = 8


class CacheFile(NamedTuple):
    contents: dict[str, Any]
    tensors: dict[str, Tensor]
    version: int = VERSION


def write_cache_file(path: FilePath, file: CacheFile) -> None:
    contents = json.dumps(file.contents, separators=(",", ":"))
    checksum = _checksum(contents, file.tensors)
    metadata = {"format": CACHE_FORMAT, "version": str(file.version), "contents": contents, "checksum": checksum}
    with atomic_path(path, SAVED_CACHE) as temporary:
        save_file(file.tensors, temporary, metadata)


def read_cache_file(path: FilePath) -> CacheFile:
    """The tensors may be mapped from the file: copy what is to be kept."""
    try:
        _check_header(path)
        with safe_open(os.fspath(path), "pt") as file:
            metadata, tensors = file.metadata(), {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if metadata.get("checksum") != _checksum(metadata.get("contents", ""), tensors):
            raise ValueError("it is corrupted: its checksum does not match")
        return CacheFile(_parse(metadata.get("contents", "").encode()), tensors, int(metadata["version"]))
    except OSError as error:
        raise refusal(path, error.strerror or str(error)) from error
    except (SafetensorError, RuntimeError, TypeError, OverflowError) as error:
        raise refusal(path, f"it is corrupted ({one_line(error)[:200]})") from error
    except ValueError as error:
        raise refusal(path, str(error)) from error


def refusal(path: FilePath, cause: str) -> ValueError:
    return ValueError(f"Cannot load the cache file '{one_line(path)}': {cause.rstrip('.')}.")


def _check_header(path: FilePath) -> None:
    """safetensors would refuse most of this too, but without telling the causes apart."""
    if not os.path.isfile(path):  # opening a pipe would wait for ever
        raise ValueError("it is not a regular file" if os.path.exists(path) else "there is no such file")
    size = os.path.getsize(path)
    with open(path, "rb") as file:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        if size <= _LENGTH_BYTES:
            raise ValueError(f"it is truncated: it has only {size} bytes")
        if file.read(1) != b"{":
            raise ValueError("it is not a kvpack cache, nor any safetensors file")
        if length > MAX_HEADER_BYTES:
            raise ValueError(f"it is corrupted: its header claims {length} bytes, and the limit is {MAX_HEADER_BYTES}")
        if (data_start := _LENGTH_BYTES + length) > size:
            raise ValueError(f"it is truncated: it has {size} bytes, and its header alone needs {data_start}")
        file.seek(_LENGTH_BYTES)
        header = _parse(file.read(length))

    metadata = header.pop("__metadata__", None)
    if not isinstance(metadata, dict) or metadata.get("format") != CACHE_FORMAT:
        raise ValueError("it is a safetensors file, but not a kvpack cache")
    if (version := metadata.get("version")) not in [str(known) for known in range(1, VERSION + 1)]:
        if isinstance(version, str) and version.isascii() and version.isdigit() and int(version[:9]) > VERSION:
            raise ValueError(f"its format version {version[:20]} is newer than this kvpack's {VERSION}. Upgrade kvpack")
        raise ValueError(f"it is corrupted: its format version is {quoted(version)}")
    try:
        end = data_start + max((entry["data_offsets"][1] for entry in header.values()), default=0)
    except (LookupError, TypeError):
        raise ValueError("it is corrupted: its header does not say where its tensors are") from None
    if end > size:
        raise ValueError(f"it is truncated: it has {size} of {quoted(end)} bytes")


def _parse(text: bytes) -> dict[str, Any]:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict):
        raise ValueError("it is corrupted: its header is not a JSON object")
    return document


def _checksum(contents: str, tensors: Mapping[str, Tensor]) -> str:
    crc = zlib.crc32(contents.encode())
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), crc)
        if tensor.numel():
            crc = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, crc)
    return f"crc32:{crc:08x}"
