"""A private folder of payloads that are found by an identity and a prefix of tokens. It needs no torch.

Each entry is one file, named by the hashes of its identity and of its tokens. Numbers are little-endian:

    "kvpackpf"   uint32 version   uint32 count   SHA-256 of the identity   uint32 tokens[count]   payload   uint32 CRC

The CRC-32 covers all that comes before it. A file appears by a rename and never changes, and its time of modification
is that of its last use. So there is no index to damage and no lock to hold, and servers can share a folder.
"""

from __future__ import annotations

import hashlib
import os
import re
import struct
import time
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import BinaryIO, NamedTuple

from kvpack.plumbing.notices import logger, warn_once
from kvpack.plumbing.text import one_line

VERSION = 1
_MAGIC, _HEADER, _CRC = b"kvpackpf", struct.Struct("<8sII32s"), struct.Struct("<I")
_OURS = re.compile(r"[0-9a-f]{32}-[0-9a-f]{32}\.(prefix|partial)")
_PIECE_BYTES = 2**22


class Entry(NamedTuple):
    path: Path
    length: int  # of its tokens
    shared: int  # how many of them begin the prompt that it was found for


class PrefixFolder:
    """Only the constructor refuses. After that, whatever goes wrong on disk is a miss and a warning.

    An identity names all that a payload depends on but its tokens. A payload is `whole` if it serves only prompts that
    begin with all of its tokens, as a recurrent state does.
    """

    def __init__(self, path: str, limit: int) -> None:
        self.path, self.limit = Path(path).expanduser().absolute(), limit
        try:
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            if all(map(_OURS.fullmatch, os.listdir(self.path))):
                self.path.chmod(0o700)
            status = self.path.stat()
            if os.name == "posix" and (status.st_mode & 0o077 or status.st_uid != os.geteuid()):
                raise PermissionError(0, "other users can reach it, and prompts are private")
            for each in self._files(".partial"):  # a killed server's, or one that a live server will do without
                each.unlink(missing_ok=True)
            self._make_room()
        except OSError as error:
            raise ValueError(
                f"Cannot keep prompts in '{one_line(path)}': {error.strerror}. Name a new folder of your own."
            ) from None

    def find(self, identity: str, tokens: Sequence[int], whole: bool = False) -> Entry | None:
        """The entry that shares most with `tokens`."""
        usable = (e for e in self._entries(identity, tokens) if e.shared and (e.shared == e.length or not whole))
        return max(usable, key=lambda entry: (entry.shared, -entry.length), default=None)

    def read(self, entry: Entry, into: BinaryIO) -> bool:
        """Copies the payload. After False the entry is gone, and what was copied must not be used."""
        try:
            with entry.path.open("rb") as file:
                end = os.fstat(file.fileno()).st_size - _CRC.size
                crc = zlib.crc32(file.read(_HEADER.size + 4 * entry.length))
                while piece := file.read(max(min(end - file.tell(), _PIECE_BYTES), 0)):
                    crc = zlib.crc32(piece, crc)
                    into.write(piece)
                if file.read() == _CRC.pack(crc):
                    self.touch(entry)
                    return True
            logger.warning("A file of the prompt cache is damaged, so that prompt is read again.")
        except OSError as error:
            logger.warning("A file of the prompt cache cannot be read: %s.", error.strerror)
        with suppress(OSError):
            entry.path.unlink()
        return False

    def put(
        self, identity: str, tokens: Sequence[int], payload: Callable[[], Iterable[bytes]], whole: bool = False
    ) -> None:
        """`payload` gives the pieces. It is not called if an entry serves these tokens, which then counts as used."""
        related = list(self._entries(identity, tokens))
        for entry in related:
            if entry.shared == len(tokens) and (entry.length == len(tokens) or not whole):
                self.touch(entry)
                return
        key, packed = _digest(identity), struct.pack(f"<{len(tokens)}I", *tokens)
        partial = self.path / f"{key.hex()[:32]}-{uuid.uuid4().hex}.partial"
        try:
            self.path.mkdir(0o700, exist_ok=True)  # it may have been deleted to empty it
            with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                crc = 0
                for piece in chain([_HEADER.pack(_MAGIC, VERSION, len(tokens), key), packed], payload()):
                    crc = zlib.crc32(piece, crc)
                    file.write(piece)
                    if file.tell() + _CRC.size > self.limit:
                        raise OSError(0, "it is larger than --prompt-cache-size")
                file.write(_CRC.pack(crc))
            name = f"{key.hex()[:32]}-{hashlib.sha256(packed).hexdigest()[:32]}.prefix"
            path = partial.replace(self.path / name)
            self.touch(Entry(path, len(tokens), len(tokens)))
            for entry in () if whole else related:
                if entry.shared == entry.length and entry.path != path:
                    entry.path.unlink(missing_ok=True)
            self._make_room()
        except OSError as error:
            warn_once(f"A prompt was not saved in '{one_line(self.path)}': {error.strerror}.")
        finally:
            with suppress(OSError):
                partial.unlink()

    def touch(self, entry: Entry) -> None:
        """Counts it as used."""
        with suppress(OSError):  # the file system's own clock is too coarse to order the uses
            os.utime(entry.path, ns=(now := time.time_ns(), now))

    def _entries(self, identity: str, tokens: Sequence[int]) -> Iterator[Entry]:
        key = _digest(identity)
        for path in self._files(".prefix", key.hex()[:32]):
            with suppress(OSError, struct.error), path.open("rb") as file:
                magic, version, length, owner = _HEADER.unpack(file.read(_HEADER.size))
                if (magic, version, owner) == (_MAGIC, VERSION, key) and 4 * length < path.stat().st_size:
                    count = min(length, len(tokens))
                    yield Entry(path, length, common_prefix(struct.unpack(f"<{count}I", file.read(4 * count)), tokens))

    def _files(self, end: str = "", start: str = "") -> Iterator[Path]:
        with suppress(OSError):
            for name in os.listdir(self.path):
                if name.startswith(start) and name.endswith(end) and _OURS.fullmatch(name):
                    yield self.path / name

    def _make_room(self) -> None:
        files, total = [], 0
        for path in self._files():
            with suppress(FileNotFoundError):
                status = path.stat()
                files.append((status.st_mtime_ns, status.st_size, path))
        for _, size, path in sorted(files, reverse=True):
            if (total := total + size) > self.limit:
                path.unlink(missing_ok=True)


def common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    differing = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def _digest(identity: str) -> bytes:
    return hashlib.sha256(identity.encode(errors="surrogatepass")).digest()
