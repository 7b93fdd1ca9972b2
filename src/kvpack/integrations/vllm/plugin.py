"""The entry point that vLLM calls in each of its processes. It imports little, so that it has few ways to fail."""

import logging
import re
from importlib import import_module, metadata

#: The backend and the block manager extend classes that vLLM changes between minor versions.
TESTED_SERIES = (0, 36)
TESTED_RANGE = ">={0}.{1}.0,<{0}.{2}".format(*TESTED_SERIES, TESTED_SERIES[1] + 1)

# Under vLLM's logger, so that its handlers and its level apply.
logger = logging.getLogger("vllm.kvpack")


def why_not_vllm() -> str | None:
    """Why the plugin would stay off in this environment."""
    try:
        version = metadata.version("vllm")
    except metadata.PackageNotFoundError:
        return "vLLM is not installed"
    release = re.match(r"([0-9]+)\.([0-9]+)", version)
    if release and (int(release[1]), int(release[2])) == TESTED_SERIES:
        return None
    return f"vLLM {version} is outside the tested range, {TESTED_RANGE}"


def register() -> None:
    try:
        if not (problem := why_not_vllm()):
            import_module("kvpack.integrations.vllm.hooks").install()
    except Exception as error:  # vLLM must start whatever is wrong with us
        problem = f"it failed to load ({type(error).__name__}: {error})"
    if problem:
        logger.warning("kvpack is off: %s. vLLM runs as it would without it, and refuses the pack formats.", problem)
