"""The small files of a checkpoint on the Hugging Face hub. huggingface_hub is imported only when they are needed."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

from kvpack.plumbing.json_files import MAX_JSON_BYTES
from kvpack.plumbing.text import one_line, quoted

ANSWER_SECONDS = 15


class Unreachable(ValueError):
    """The hub gave no answer about a file, and the local cache does not have it."""


def download(repository: str, filename: str, revision: str | None) -> str | None:
    """The local path of a file, or None if the repository has none of that name."""
    from huggingface_hub import errors, hf_hub_download

    name = quoted(repository)
    try:
        # Asking first gives the size, and fails at once where a download would retry for minutes.
        size = _size(repository, filename, revision)
        if size <= MAX_JSON_BYTES:
            with _quiet():
                return str(hf_hub_download(repository, filename, revision=revision))
        cause = f"The {filename} of {name} is larger than the limit of {MAX_JSON_BYTES // 2**20} MiB."
    except errors.RevisionNotFoundError:
        cause = f"The model {name} has no revision {quoted(revision)}."
    except errors.HFValidationError:
        cause = f"The model {name} was not found: it is neither a local path nor a hub name such as 'Qwen/Qwen3-8B'."
    except Exception as error:  # each version of the hub's HTTP library has errors of its own
        if path := cached(repository, filename, revision):
            return path
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, errors.GatedRepoError):
            cause = f"The model {name} is gated. Accept its terms on the hub, then run `hf auth login`."
        elif isinstance(error, errors.RepositoryNotFoundError):
            cause = f"The model {name} was not found: it is no local path, and on the hub it is missing or private."
        elif isinstance(error, errors.OfflineModeIsEnabled):
            cause = f"The model {name} is neither a local path nor cached, and HF_HUB_OFFLINE keeps the hub offline."
        elif status == 404:
            return None
        elif status in (401, 403):
            cause = f"The hub denied access to {name} (HTTP {status}): it may be gated or private. Try `hf auth login`."
        else:
            detail = one_line(str(error).strip().partition("\n")[0] or type(error).__name__)[:200].rstrip(".")
            cause = f"Cannot reach the hub for {name}, which is neither a local path nor cached: {detail}."
        raise Unreachable(cause) from None
    raise ValueError(cause)


def cached(repository: str, filename: str, revision: str | None) -> str | None:
    """Like `download`, from the local cache alone."""
    from huggingface_hub import try_to_load_from_cache

    try:
        path = try_to_load_from_cache(repository, filename, revision=revision)
    except (ValueError, OSError):
        return None
    return path if isinstance(path, str) else None


def file_size(repository: str, filename: str, revision: str | None) -> int | None:
    """Asks for the size alone. None if it cannot be had."""
    try:
        return _size(repository, filename, revision)
    except Exception:
        return None


def _size(repository: str, filename: str, revision: str | None) -> int:
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    with _quiet():
        url = hf_hub_url(repository, filename, revision=revision)
        return get_hf_file_metadata(url, timeout=ANSWER_SECONDS).size or 0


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
