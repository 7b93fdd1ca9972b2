"""Reading the text that users save, and writing files so that neither a slip nor an interruption loses anything."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from kvpack.plumbing.file_kinds import FileKind
from kvpack.plumbing.text import one_line

FilePath = str | os.PathLike[str]

MAX_TEXT_BYTES = 64 * 2**20


def read_text(path: FilePath, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """The file's text in UTF-8, UTF-16 or UTF-32, with \\n line endings."""
    try:
        with open(path, "rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise ValueError(f"Cannot read '{one_line(path)}': {error.strerror}.") from error
    if len(data) > max_bytes:
        raise ValueError(f"'{one_line(path)}' is larger than the limit of {max_bytes / 2**20:g} MiB.")
    return decode_text(data, one_line(path))


def decode_text(data: bytes, source: str) -> str:
    """Like `read_text`, for bytes that came from `source`."""
    try:
        # A byte-order mark or zero bytes tell the three apart. Guessing among code pages would misread some texts.
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line, byte = data.count(b"\n", 0, error.start) + 1, error.object[error.start]
        raise ValueError(
            f"'{source}' is not {error.encoding.upper()} text: line {line} has the byte {byte:#04x}. "
            "Save it as UTF-8, or convert it, as in `iconv -f cp1252 -t utf-8`."
        ) from None
    if "\0" in text:
        raise ValueError(f"'{source}' holds binary data. Name a text file, in UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def cache_folder() -> Path:
    """Where kvpack keeps what it can make again. Whoever writes there creates the folder."""
    if chosen := os.environ.get("KVPACK_CACHE_DIR", "").strip():
        return Path(chosen).expanduser().absolute()
    from platformdirs import user_cache_path

    return user_cache_path("kvpack", appauthor=False)


def check_writable(path: FilePath, kind: FileKind | None = None) -> None:
    """Refuse an output path before the work that would fill it. A file that is there must be empty, or of `kind`."""
    if problem := _why_not_writable(os.fspath(path), kind):
        raise ValueError(f"Cannot write '{one_line(path)}': {problem}.")


def _why_not_writable(path: str, kind: FileKind | None) -> str | None:
    target = Path(os.path.realpath(path))
    folder = one_line(target.parent if os.path.islink(path) else Path(path).parent)
    if target.is_dir() or path.endswith(os.sep):
        return "it is a folder. Name a file inside it"
    if not target.parent.is_dir():
        return f"the folder '{folder}' does not exist"
    if not os.access(target.parent, os.W_OK):
        return f"the folder '{folder}' is read-only"
    if not os.path.exists(path):
        return None
    if not target.is_file():
        return "it is not a regular file"
    if kind is not None and target.stat().st_size and not kind.recognizes(target):
        contents = "tensors" if target.suffix.lower() == ".safetensors" else "data"
        return f"it is not {kind.name}, and holds other {contents}, which would be lost. Name a new file"
    return None if os.access(target, os.W_OK) else "it is read-only"


@contextmanager
def atomic_path(path: FilePath, kind: FileKind | None = None) -> Iterator[Path]:
    """Yields a temporary path to write. It replaces `path` only if the block finishes, and takes over its mode.

    Leave out `kind` only for a path that kvpack chose itself, as in `cache_folder()`.
    """
    from safetensors import SafetensorError

    check_writable(path, kind)
    target = Path(os.path.realpath(path))
    try:
        # A folder, since safetensors makes hidden files of its own beside what it writes.
        with TemporaryDirectory(prefix=f"{target.name[:48]}.partial-", dir=target.parent) as folder:
            yield (temporary := Path(folder, target.name))
            with open(temporary, "rb+") as file:
                os.fsync(file.fileno())
            with suppress(FileNotFoundError, PermissionError):  # no earlier file, or a file system without modes
                shutil.copymode(target, temporary)
                os.chown(temporary, target.stat().st_uid if os.geteuid() == 0 else -1, target.stat().st_gid)
            os.replace(temporary, target)
    except (OSError, SafetensorError) as error:
        if isinstance(error, OSError) and error.errno is None:  # the writer has worded it
            raise
        cause = f"Cannot write '{one_line(path)}': {getattr(error, 'strerror', error)}."
        raise (type(error) if isinstance(error, OSError) else OSError)(cause) from error
