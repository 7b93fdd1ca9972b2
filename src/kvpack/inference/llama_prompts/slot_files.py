"""llama-server's slot files, without the zeros that pad packed pages to the size of its f16 cache.

A payload is a series of blocks: one byte, which is 0 for a whole block of zeros, or 1 before the block itself.
"""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

#: Part of each entry's identity.
FORMAT_VERSION = 1
_BLOCK = 2**13
_ZEROS = bytes(_BLOCK)


def squeezed(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        for block in iter(partial(file.read, _BLOCK), b""):
            yield b"\0" if block == _ZEROS else b"\1" + block


def expand(payload: BinaryIO, path: Path) -> None:
    with path.open("wb") as file:
        while mark := payload.read(1):
            file.write(payload.read(_BLOCK)) if mark[0] else file.seek(_BLOCK, os.SEEK_CUR)
        file.truncate()
