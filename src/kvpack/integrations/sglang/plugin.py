"""The entry point that SGLang calls in each of its processes. It imports little, so that it has few ways to fail."""

import logging
from importlib import import_module, metadata

from packaging.specifiers import SpecifierSet

#: As in pyproject.toml. The hooks wrap private methods.
TESTED_RANGE = ">=1.0.1,<1.1"

logger = logging.getLogger("sglang.kvpack")


def register() -> None:
    problem = None
    try:
        if SpecifierSet(TESTED_RANGE).contains(version := metadata.version("sglang"), prereleases=True):
            import_module("kvpack.integrations.sglang.hooks").install()
        else:
            problem = f"SGLang {version} is outside the tested range, {TESTED_RANGE}"
    except Exception as error:  # SGLang must start whatever is wrong with us
        problem = f"it failed to load ({type(error).__name__}: {error})"
    if problem:
        logger.warning("kvpack is off: %s. SGLang runs as it would without it, and refuses the pack formats.", problem)
