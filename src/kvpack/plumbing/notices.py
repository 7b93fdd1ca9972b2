"""The library's log. With no logging configured, Python prints its warnings to stderr and drops the rest."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

logger = logging.getLogger("kvpack")


@cache
def warn_once(message: str) -> None:
    logger.warning("%s", message)


@contextmanager
def progress_bar(description: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yields a function that advances the bar. Nothing is drawn unless stderr is a terminal, or in a notebook."""
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    console = Console(stderr=True)
    shown = console.is_jupyter or (sys.stderr is not None and sys.stderr.isatty())
    with Progress(console=console, transient=True, disable=not shown, redirect_stdout=False) as bar:
        task = bar.add_task(escape(description), total=total)
        yield lambda steps: bar.advance(task, steps)
