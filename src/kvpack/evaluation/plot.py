"""Draws quality against bits, and attention error by layer."""

import os
from collections.abc import Sequence
from itertools import cycle, product
from typing import Any

from kvpack.evaluation.evaluate import Result
from kvpack.plotting import COLORS, figure, literal

# A logarithmic axis has no place for a format that loses nothing.
SMALLEST_KL = 1e-9
#: Where a point's name may stand, best first: an offset in points, and the alignment.
NAME_PLACES = ((7, 2, "left", "bottom"), (-7, 2, "right", "bottom"), (7, -2, "left", "top"), (-7, -2, "right", "top"))
#: A longer name, such as a mix's, would hide other points, and is only in the legend.
LONGEST_NAME = 24


def plot_results(path: str | os.PathLike[str], title: str, labels: Sequence[str], results: Sequence[Result]) -> None:
    with figure(path, columns=2) as (by_bits, by_layer):
        points = []
        for label, result, (marker, color) in zip(labels, results, cycle(product("osD^", COLORS)), strict=False):
            kl, low, high = (max(number, SMALLEST_KL) for number in result.kl_mean)
            points.append((result.page_bits_per_value, kl))
            simulated = result.backend == "simulated"
            by_bits.hlines(kl, result.page_bits_per_value, result.bits_per_value, color, ":", linewidth=1)
            by_bits.plot(result.bits_per_value, kl, "|", color=color)
            by_bits.errorbar(
                result.page_bits_per_value,
                kl,
                [[kl - low], [high - kl]],
                color=color,
                marker=marker,
                markerfacecolor="white" if simulated else color,
                linestyle="",
                label=literal(label),
            )
            layers, errors = list(result.layer_errors), [100 * error for error in result.layer_errors.values()]
            by_layer.plot(layers, errors, "--" if simulated else "-", color=color, marker=marker, markersize=2.5)
        by_bits.set(title=literal(title), yscale="log", ylabel="Mean KL from the exact model (lower is better)")
        by_bits.set_xlabel("Bits per value in pages (dotted: with exact rows, at this context)")
        by_bits.margins(0.08)
        by_layer.set(title="Attention error by layer", xlabel="Layer", ylabel="Error of the attention output (%)")
        by_layer.xaxis.get_major_locator().set_params(integer=True)
        if any(error > 0 for result in results for error in result.layer_errors.values()):
            by_layer.set_yscale("log")
            by_layer.yaxis.set_major_formatter("{x:g}")
        elif not any(result.layer_errors for result in results):
            by_layer.text(0.5, 0.5, "Not measured for this architecture", ha="center", transform=by_layer.transAxes)
        by_bits.figure.legend(loc="outside right upper")
        _name_points(by_bits, labels, points)


def _name_points(axes: Any, labels: Sequence[str], points: Sequence[tuple[float, float]]) -> None:
    """Each name takes the first place around its point that is free. A name with none is left to the legend."""
    from matplotlib.transforms import Bbox

    axes.figure.draw_without_rendering()
    taken = [Bbox([pixel, pixel]).padded(4) for pixel in axes.transData.transform(points)]
    for label, point in zip(labels, points, strict=True):
        for x, y, across, up in NAME_PLACES if len(label) <= LONGEST_NAME else ():
            name = axes.annotate(literal(label), point, (x, y), textcoords="offset points", ha=across, va=up)
            box = name.get_window_extent()
            if not box.count_overlaps(taken) and axes.bbox.count_contains(box.corners()) == 4:
                taken.append(box)
                break
            name.remove()
