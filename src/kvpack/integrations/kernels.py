"""The check of its kernels that an engine's plugin makes before any weights load."""

from collections.abc import Iterable
from importlib import import_module
from logging import Logger

from kvpack.backends.selection import BACKENDS


def require_kernels(backends: Iterable[str], needed_by: str, logger: Logger) -> None:
    """`logger` is the plugin's, which writes to its engine's log."""
    for name in set(backends):
        try:
            import_module(BACKENDS[name].module)
        except ImportError as error:
            raise ValueError(f"{needed_by} needs kvpack's {name} kernels: {error}") from error
        if BACKENDS[name].device_type != "cpu":
            logger.warning("kvpack's %s kernels have never run on a GPU. Check the output before you rely on it.", name)
