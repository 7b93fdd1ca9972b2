"""Reading the text that users save, and writing files so that neither a slip nor an interruption loses anything."""

import fcntl
import os
import re
import secrets
import shutil
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kvpack.plumbing.file_kinds import FileKind
from kvpack.plumbing.notices import logger
from kvpack.plumbing.text import one_line

FilePath = str | os.PathLike[str]

MAX_TEXT_BYTES = 64 * 2**20

# Short or mostly ASCII text fits many encodings equally well, and these are the ones that Windows writes.
_USUAL_ENCODINGS = ("cp1252", "utf_16_le")


def read_text(path: FilePath, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """The file's text in any common encoding, with \\n line endings."""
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
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:  # UTF-16 can pass for UTF-8
        text = _decode_other(data, source)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _decode_other(data: bytes, source: str) -> str:
    from charset_normalizer import from_bytes

    matches = from_bytes(data, preemptive_behaviour=False)
    best = matches.best()
    if best is not None and best.bom and "\0" not in str(best):
        return str(best).removeprefix("\ufeff")
    fitting = [name for each in matches if best and each.chaos <= best.chaos for name in each.could_be_from_charset]
    # A few accents in one line are too few for statistics.
    if len(data) < 64 and sum(byte >= 128 for byte in data) < len(data) / 2:
        fitting.append("cp1252")
    for encoding in sorted(fitting, key=lambda name: name not in _USUAL_ENCODINGS):
        with suppress(UnicodeDecodeError):
            if "\0" not in (text := data.decode(encoding)):
                logger.warning(
                    "'%s' is not UTF-8; reading it as %s. Save it as UTF-8 if that is wrong.", source, encoding
                )
                return text
    raise ValueError(f"'{source}' holds binary data, or text in an unknown encoding. Save it as UTF-8.")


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
        with _staging_folder(target) as folder:
            yield (temporary := folder / target.name)
            with open(temporary, "rb+") as file:
                os.fsync(file.fileno())
            with suppress(FileNotFoundError, PermissionError):  # no earlier file, or a file system without modes
                earlier = target.stat()
                os.chmod(temporary, earlier.st_mode)
                os.chown(temporary, earlier.st_uid if os.geteuid() == 0 else -1, earlier.st_gid)
            os.replace(temporary, target)
    except (OSError, SafetensorError) as error:
        if isinstance(error, OSError) and error.errno is None:  # the writer has worded it
            raise
        cause = f"Cannot write '{one_line(path)}': {getattr(error, 'strerror', error)}."
        raise (type(error) if isinstance(error, OSError) else OSError)(cause) from error


@contextmanager
def _staging_folder(target: Path) -> Iterator[Path]:
    """A private folder beside the target, since safetensors makes hidden files of its own beside what it writes.

    Only SIGKILL or a crash leaves it behind: in plain sight, and until the next write, which finds its lock free.
    """
    prefix = f"{target.name[:48]}.partial-"
    _remove_abandoned(target.parent, prefix)
    folder = target.with_name(prefix + secrets.token_hex(8))
    with _removed_on_exit(folder):
        while True:
            folder.mkdir(mode=0o700)
            with _locked(folder, fcntl.LOCK_EX):
                if folder.exists():  # another writer may have taken it for abandoned before it was locked
                    yield folder
                    return


def _remove_abandoned(parent: Path, prefix: str) -> None:
    with suppress(OSError):
        for name in filter(re.compile(re.escape(prefix) + "[0-9a-f]{16}").fullmatch, os.listdir(parent)):
            with _locked(parent / name, fcntl.LOCK_EX | fcntl.LOCK_NB) as is_abandoned:
                if is_abandoned:
                    shutil.rmtree(parent / name)


@contextmanager
def _locked(folder: Path, how: int) -> Iterator[bool]:
    """Yields whether the lock is held. Some file systems have no locks."""
    descriptor, held = None, False
    try:
        with suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            fcntl.flock(descriptor, how)
            held = True
        yield held
    finally:
        if descriptor is not None:
            os.close(descriptor)


@contextmanager
def _removed_on_exit(folder: Path) -> Iterator[None]:
    """Also on the signals that would end the process without unwinding it."""

    def remove_and_die(number: int, frame: object) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    endings = (signal.SIGTERM, signal.SIGHUP) if threading.current_thread() is threading.main_thread() else ()
    unhandled = [number for number in endings if signal.getsignal(number) == signal.SIG_DFL]
    try:
        for number in unhandled:
            signal.signal(number, remove_and_die)
        yield
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        for number in unhandled:
            signal.signal(number, signal.SIG_DFL)
