"""What planning reads on the Hugging Face hub. huggingface_hub is imported only when it is needed."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kvpack.plumbing.json_files import MAX_JSON_BYTES
from kvpack.plumbing.text import one_line, quoted

ANSWER_SECONDS = 15


class Unreachable(ValueError):
    """The hub gave no answer about a file, and the local cache does not have it."""


def download(repository: str, filename: str, revision: str | None) -> str | None:
    """The local path of a file, or None if the repository has none of that name."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url
    from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError

    try:
        with _quiet():
            # Asking first gives the size, and fails at once where a download would retry for minutes.
            url = hf_hub_url(repository, filename, revision=revision)
            if (get_hf_file_metadata(url, timeout=ANSWER_SECONDS).size or 0) <= MAX_JSON_BYTES:
                return str(hf_hub_download(repository, filename, revision=revision))
    except Exception as error:  # each version of the hub's HTTP library has errors of its own
        absent = _status(error) == 404 and not isinstance(error, (RepositoryNotFoundError, RevisionNotFoundError))
        if (path := cached(repository, filename, revision)) or absent:
            return path
        raise _failure(error, repository, revision) from None
    raise ValueError(f"The {filename} of {quoted(repository)} is over the limit of {MAX_JSON_BYTES // 2**20} MiB.")


def listing(repository: str, revision: str | None) -> tuple[dict[str, int], str | None]:
    """The size of each file. Where the hub does not answer, they are those in the local cache, whose folder follows."""
    from huggingface_hub import HfApi, constants

    try:
        with _quiet():
            found = HfApi().model_info(repository, revision=revision, timeout=ANSWER_SECONDS, files_metadata=True)
        return {file.rfilename: file.size or 0 for file in found.siblings or ()}, None
    except Exception as error:
        root, commit = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}"), revision or "main"
        named = root / "refs" / commit
        folder = root / "snapshots" / (named.read_text().strip() if named.is_file() else commit)
        if not folder.is_dir():
            raise _failure(error, repository, revision) from None
    files = (file for file in folder.rglob("*") if file.is_file())
    return {str(file.relative_to(folder)): file.stat().st_size for file in files}, str(folder)


def read_range(repository: str, filename: str, revision: str | None, start: int, end: int) -> bytes:
    """A part of a large file. Nothing is kept in the cache."""
    from huggingface_hub import get_session, hf_hub_url, utils

    url, data = hf_hub_url(repository, filename, revision=revision), bytearray()
    headers = utils.build_hf_headers() | {"Range": f"bytes={start}-{end - 1}"}
    try:
        with _quiet(), get_session().stream("GET", url, headers=headers, timeout=ANSWER_SECONDS) as answer:
            utils.hf_raise_for_status(answer)
            skipped = 0 if answer.status_code == 206 else start  # a mirror may send the whole file
            for chunk in answer.iter_bytes():
                data += chunk
                if len(data) >= skipped + end - start:
                    return bytes(data[skipped : skipped + end - start])
            raise EOFError("its answer was cut short")
    except Exception as error:
        raise _failure(error, repository, revision) from None


def _status(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _failure(error: Exception, repository: str, revision: str | None) -> Unreachable:
    from huggingface_hub import errors

    name, status = quoted(repository), _status(error)
    if isinstance(error, errors.RevisionNotFoundError):
        cause = f"The model {name} has no revision {quoted(revision)}."
    elif isinstance(error, errors.HFValidationError):
        cause = f"The model {name} was not found: it is neither a local path nor a hub name such as 'Qwen/Qwen3-8B'."
    elif isinstance(error, errors.GatedRepoError):
        cause = f"The model {name} is gated. Accept its terms on the hub, then run `hf auth login`."
    elif isinstance(error, errors.RepositoryNotFoundError) or status == 404:
        cause = f"The model {name} was not found: it is no local path, and on the hub it is missing or private."
    elif isinstance(error, errors.OfflineModeIsEnabled):
        cause = f"The model {name} is neither a local path nor cached, and HF_HUB_OFFLINE keeps the hub offline."
    elif status in (401, 403):
        cause = f"The hub denied access to {name} (HTTP {status}): it may be gated or private. Try `hf auth login`."
    else:
        detail = one_line(str(error).strip().partition("\n")[0] or type(error).__name__)[:200].rstrip(".")
        cause = f"Cannot reach the hub for {name}, which is neither a local path nor cached: {detail}."
    return Unreachable(cause)


def cached(repository: str, filename: str, revision: str | None) -> str | None:
    """Like `download`, from the local cache alone."""
    from huggingface_hub import try_to_load_from_cache

    try:
        path = try_to_load_from_cache(repository, filename, revision=revision)
    except (ValueError, OSError):
        return None
    return path if isinstance(path, str) else None


def commit_of(path: str) -> str:
    """The cache keeps each commit's files in a folder of its name."""
    return os.path.basename(os.path.dirname(path))


@contextmanager
def _quiet() -> Iterator[None]:
    """A refusal is one line, and files this small need no progress bar."""
    from huggingface_hub import utils

    log = logging.getLogger("huggingface_hub")
    level, had_bars = log.level, not utils.are_progress_bars_disabled()
    log.setLevel(logging.ERROR)
    if had_bars:
        utils.disable_progress_bars()
    try:
        yield
    finally:
        log.setLevel(level)
        if had_bars:
            utils.enable_progress_bars()
