"""Reading the text that users save, and writing files so that an interruption loses nothing."""

import codecs
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kvpack.notices import logger

FilePath = str | os.PathLike[str]

MAX_TEXT_BYTES = 64 * 2**20

# UTF-32 comes first, because its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: str | os.PathLike[str], max_bytes: int = MAX_TEXT_BYTES) -> str:
    """The file's text in any common encoding, with \\n line endings."""
    try:
        with open(path, "rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise ValueError(f"Cannot read '{path}': {error.strerror}.") from error
    if len(data) > max_bytes:
        raise ValueError(f"'{path}' is larger than the limit of {max_bytes / 2**20:g} MiB.")
    return decode_text(data, str(path))


def decode_text(data: bytes, source: str) -> str:
    """Like `read_text`, for bytes that came from `source`."""
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), None) or _guess_encoding(data, source)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise ValueError(f"'{source}' is not valid {encoding} at byte {error.start}. Save it as UTF-8.") from error
    if "\0" in text:
        raise ValueError(f"'{source}' holds binary data, not text.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _guess_encoding(data: bytes, source: str) -> str:
    even_zeros, odd_zeros = data[0::2].count(0), data[1::2].count(0)
    if max(even_zeros, odd_zeros) > len(data) // 16:
        return "utf-16-be" if even_zeros > odd_zeros else "utf-16-le"
    try:
        data.decode("utf-8")
    except UnicodeDecodeError:
        from charset_normalizer import from_bytes

        # Statistics cannot tell the Latin code pages apart on mostly ASCII text, and Windows-1252 is the usual one.
        mostly_ascii = sum(byte >= 128 for byte in data[:65536]) < min(len(data), 65536) / 4
        match = None if mostly_ascii else from_bytes(data).best()
        encoding = match.encoding if match else "cp1252"
        logger.warning("'%s' is not UTF-8; reading it as %s. Save it as UTF-8 if that is wrong.", source, encoding)
        return encoding
    return "utf-8"


def check_writable(path: str | os.PathLike[str]) -> None:
    """Refuse an output path before the work that would fill it."""
    target = Path(path)
    if target.is_dir():
        raise ValueError(f"Cannot write '{path}': it is a folder. Name a file inside it.")
    if not target.parent.is_dir():
        raise ValueError(f"Cannot write '{path}': the folder '{target.parent}' does not exist.")
    if not os.access(target.parent, os.W_OK):
        raise ValueError(f"Cannot write '{path}': the folder '{target.parent}' is read-only.")


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a temporary path to write. It replaces `path` only if the block finishes."""
    check_writable(path)
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise ValueError(f"Cannot write '{path}': it is not a regular file.")
    temporary = target.with_name(f".{target.name}.{secrets.token_hex(4)}{target.suffix}")
    try:
        yield temporary
        with open(temporary, "rb+") as file:
            os.fsync(file.fileno())
        os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)
