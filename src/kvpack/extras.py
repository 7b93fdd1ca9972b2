"""Optional dependencies. A missing or unsupported one gets one line that says what to install."""

#: As in pyproject.toml.
TRANSFORMERS_VERSIONS = ">=5.24.1,<6"


class MissingExtra(ImportError):
    pass


def require_transformers() -> None:
    # Imported here, because every command loads this module and `kvpack plan` has to answer at once.
    from importlib import metadata

    from packaging.specifiers import SpecifierSet

    try:
        installed = metadata.version("transformers")
    except metadata.PackageNotFoundError:
        installed = None
    if installed is None or not SpecifierSet(TRANSFORMERS_VERSIONS).contains(installed, prereleases=True):
        raise MissingExtra(
            f"Running a model needs transformers{TRANSFORMERS_VERSIONS}, but {installed or 'none'} is installed. "
            f"On Python 3.11 or newer, use: pip install 'transformers{TRANSFORMERS_VERSIONS}'"
        )
