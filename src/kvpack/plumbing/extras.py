"""Optional dependencies. A missing or unsupported one gets one line that says what to install."""

#: As in pyproject.toml.
TRANSFORMERS_VERSIONS = ">=5.24.1,<6"
#: Continuous batching extends private classes, so it is held to the releases that it was tested with.
BATCHING_VERSIONS = ">=5.27.1,<5.28"


class MissingExtra(ImportError):
    pass


def require_batching() -> None:
    require_transformers(BATCHING_VERSIONS, "Continuous batching on packed pages")


def require_transformers(versions: str = TRANSFORMERS_VERSIONS, purpose: str = "Running a model") -> None:
    if lack := lack_of_transformers(versions):
        raise MissingExtra(f"{purpose} {lack}. On Python 3.11 or newer, use: pip install 'transformers{versions}'")


def lack_of_transformers(versions: str = TRANSFORMERS_VERSIONS) -> str | None:
    """The end of a sentence that says what is wrong, if anything is."""
    # Imported here, because every command loads this module and `kvpack plan` has to answer at once.
    from importlib import metadata

    from packaging.specifiers import SpecifierSet

    try:
        installed = metadata.version("transformers")
    except metadata.PackageNotFoundError:
        installed = None
    if installed is None or not SpecifierSet(versions).contains(installed, prereleases=True):
        return f"needs transformers{versions}, but {installed or 'none'} is installed"
    return None
