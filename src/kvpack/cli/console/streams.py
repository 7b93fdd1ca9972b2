"""Makes stdout, stderr and every library's log safe for other people's text, for as long as a command runs."""

import io
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from typing import Any

from kvpack.cli.console.output import print_text, printable
from kvpack.plumbing.notices import logger

# transformers colours some of its own reports.
_COLORS = re.compile(r"\x1b\[[0-9;]*m")


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = "warning: " if record.levelno >= logging.WARNING else ""
        try:
            print_text(f"kvpack: {label}{self.format(record)}", file=sys.stderr)
        except OSError:
            self.handleError(record)


@contextmanager
def guarded_streams() -> Iterator[None]:
    make_record, format_warning = logging.getLogRecordFactory(), warnings.formatwarning

    def make_safe_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        if record.name != logger.name:
            try:
                message = record.getMessage()
            except (TypeError, ValueError):  # logging reports a wrong format itself, later
                return record
            if (safe := printable(_COLORS.sub("", message))) != message:  # uvicorn's formatter needs its arguments
                record.msg, record.args = safe, ()
        return record

    with ExitStack() as undo:
        if sys.stderr is None:  # print() would put notices among the results
            undo.enter_context(redirect_stderr(undo.enter_context(open(os.devnull, "w"))))
        if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors in ("strict", "surrogateescape"):
            sys.stdout.reconfigure(errors="backslashreplace")
        undo.callback(logging.setLogRecordFactory, make_record)
        logging.setLogRecordFactory(make_safe_record)
        undo.callback(setattr, warnings, "formatwarning", format_warning)
        warnings.formatwarning = lambda *args, **kwargs: printable(format_warning(*args, **kwargs))
        undo.callback(logger.removeHandler, handler := _Notices())
        logger.addHandler(handler)
        undo.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.INFO)
        yield
