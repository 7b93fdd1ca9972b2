"""The entry point that SGLang calls in each of its processes. It imports little, so that it has few ways to fail."""

import logging
from importlib import import_module, metadata

from packaging.specifiers import SpecifierSet

#: As in pyproject.toml. The hooks wrap private methods.
TESTED_RANGE = ">=1.0.1,<1.1"
#: The variable that names a calibration file. SGLang's arguments have no room for a plugin's own.
CALIBRATION = "KVPACK_SGLANG_CALIBRATION"

logger = logging.getLogger("sglang.kvpack")


def why_not_sglang() -> str | None:
    """Why the plugin would stay off beside the SGLang that is installed."""
    tested = SpecifierSet(TESTED_RANGE).contains(version := metadata.version("sglang"), prereleases=True)
    return None if tested else f"SGLang {version} is outside the tested range, {TESTED_RANGE}"


def register() -> None:
    try:
        if not (problem := why_not_sglang()):
            import_module("kvpack.integrations.sglang.hooks").install()
    except Exception as error:  # SGLang must start whatever is wrong with us
        problem = f"it failed to load ({type(error).__name__}: {error})"
    if problem:
        logger.warning("kvpack is off: %s. SGLang runs as it would without it, and refuses the pack formats.", problem)
