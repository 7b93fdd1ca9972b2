"""The library's log. With no logging configured, Python prints its warnings to stderr and drops the rest."""

import logging
from functools import cache

logger = logging.getLogger("kvpack")


@cache
def warn_once(message: str) -> None:
    logger.warning("%s", message)
