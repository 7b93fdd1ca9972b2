"""The one style of all plots. matplotlib is optional, and is imported only when a plot is asked for."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kvpack.plumbing.file_kinds import PLOT, PLOT_SIGNATURE
from kvpack.plumbing.files import atomic_path, check_writable

PICTURE_TYPES = ("png", "svg", "pdf", "jpg", "jpeg", "webp")
#: Okabe and Ito's colours, which stay apart for colour-blind readers.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")

_STYLE: Any = {
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "font.size": 9,
    "grid.color": "#E6E6E6",
    "legend.frameon": False,
    "savefig.dpi": 110,
}


def check_plot_path(path: str | os.PathLike[str]) -> None:
    """Refuse a plot that could not be drawn or saved, before the work that it would show."""
    if _picture_type(path) not in PICTURE_TYPES:
        raise ValueError(f"Cannot draw '{path}': name a file that ends in one of .{', .'.join(PICTURE_TYPES)}.")
    check_writable(path, PLOT)
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise ValueError("--plot needs matplotlib. Install it with: pip install 'kvpack[plot]'") from None


@contextmanager
def figure(path: str | os.PathLike[str], columns: int = 1, rows: int = 1) -> Iterator[list[Any]]:
    """Yields matplotlib axes, row by row, and saves the picture if the block finishes. Needs no display."""
    check_plot_path(path)
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.rcsetup import cycler

    with matplotlib.rc_context(_STYLE | {"axes.prop_cycle": cycler(color=COLORS)}):
        picture = Figure(figsize=(5.4 * columns, 4.0 * rows), layout="constrained")
        yield list(picture.subplots(rows, columns, squeeze=False).flat)
        with atomic_path(path, PLOT) as temporary, open(temporary, "wb") as file:
            picture.savefig(file, format=_picture_type(path))
            file.write(PLOT_SIGNATURE)


def literal(text: str) -> str:
    """A label that matplotlib will not read as a formula."""
    return text.replace("$", r"\$")


def _picture_type(path: str | os.PathLike[str]) -> str:
    return Path(path).suffix.lower().removeprefix(".") or "png"
