"""The small files of a checkpoint on the Hugging Face hub. huggingface_hub is imported only when they are needed."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

from kvpack.json_files import one_line, quoted


def download(repository: str, filename: str, revision: str | None) -> str | None:
    """The local path of a file, or None if the repository has none of that name."""
    from huggingface_hub import errors, hf_hub_download

    name = quoted(repository)
    try:
        with _quiet():
            return str(hf_hub_download(repository, filename, revision=revision))
    except errors.GatedRepoError:
        cause = f"The model {name} is gated. Accept its terms on the hub, then run `hf auth login`."
    except errors.RevisionNotFoundError:
        cause = f"The model {name} has no revision {quoted(revision)}."
    except errors.RepositoryNotFoundError:
        cause = f"The model {name} was not found: it is no local path, and on the hub it is missing or private."
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.HFValidationError:
        cause = f"The model {name} was not found: it is neither a local path nor a hub name such as 'Qwen/Qwen3-8B'."
    except Exception as error:  # each version of the hub's HTTP library has errors of its own
        if filename != "config.json" and isinstance(error, errors.LocalEntryNotFoundError):
            raise FileNotFoundError(filename) from None
        detail = one_line(str(error.__cause__ or error).strip().partition("\n")[0])[:160].rstrip(".")
        cause = (
            f"Cannot reach the model {name}: it is no local path and is not cached, and the hub did not give it "
            f"({detail}). Check the name and the connection, or pass a folder."
        )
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
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    try:
        with _quiet():
            return get_hf_file_metadata(hf_hub_url(repository, filename, revision=revision)).size
    except Exception:
        return None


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
