"""Draws each task's KL against bits, exact matches by depth, the worst tokens, and attention error by layer."""

import os
from collections import Counter
from collections.abc import Sequence
from itertools import cycle, product
from typing import Any, NamedTuple

from kvpack.measuring.evaluation.results import Result
from kvpack.plumbing.plotting import COLORS, figure, literal

# A logarithmic axis has no place for a format that loses nothing.
SMALLEST_KL = 1e-9
#: Where a point's name may stand, best first: an offset in points, and the alignment.
NAME_PLACES = ((7, 2, "left", "bottom"), (-7, 2, "right", "bottom"), (7, -2, "left", "top"), (-7, -2, "right", "top"))
#: A longer name, such as a mix's, would hide other points, and is only in the legend.
LONGEST_NAME = 24


class _Series(NamedTuple):
    label: str
    result: Result
    style: dict[str, Any]


def plot_results(
    path: str | os.PathLike[str],
    title: str,
    labels: Sequence[str],
    results: Sequence[Result],
    exact: Result | None = None,
) -> None:
    series = []
    for label, result, (marker, color) in zip(labels, results, cycle(product("osD^", COLORS)), strict=False):
        simulated = result.backend == "simulated"
        style = {"color": color, "marker": marker, "markerfacecolor": "white" if simulated else color}
        series.append(_Series(label, result, style | {"linestyle": "--" if simulated else "-"}))
    tasks = list(results[0].tasks)
    columns = 3 if len(tasks) >= 3 else 2
    with figure(path, columns, rows=-(-(len(tasks) + 3) // columns)) as panels:
        points = [_draw_task(axes, task, series) for axes, task in zip(panels, tasks, strict=False)]
        by_depth, by_rank, by_layer, *spare = panels[len(tasks) :]
        _draw_depths(by_depth, series, exact)
        _draw_worst(by_rank, series)
        _draw_layers(by_layer, series)
        for axes in spare:
            axes.set_axis_off()
        by_depth.figure.suptitle(literal(title))
        by_depth.figure.legend(*by_depth.get_legend_handles_labels(), loc="outside right upper")
        for axes, drawn in zip(panels, points, strict=False):
            _name_points(axes, labels, drawn)


def _draw_task(axes: Any, task: str, series: Sequence[_Series]) -> list[tuple[float, float]]:
    points = []
    for _, result, style in series:
        kl, low, high = (max(number, SMALLEST_KL) for number in result.tasks[task].kl_typical)
        points.append((result.page_bits_per_value, kl))
        axes.errorbar(*points[-1], [[kl - low], [high - kl]], **style | {"linestyle": ""})
    axes.set(title=task.capitalize(), yscale="log", xlabel="Bits per value in pages")
    axes.set_ylabel("Typical KL from the exact model (lower is better)")
    axes.margins(0.1)
    return points


def _draw_depths(axes: Any, series: Sequence[_Series], exact: Result | None) -> None:
    reference = [_Series("exact", exact, {"color": "#BBBBBB", "linewidth": 6})] if exact else []
    for label, result, style in (*reference, *series):
        answers: Counter[float] = Counter()
        matched: Counter[float] = Counter()
        for part in (part for task in result.tasks.values() for part in task.by_depth):
            answers[middle := 50 * (part.start + part.stop)] += part.answers
            matched[middle] += part.matched
        shares = [100 * matched[depth] / answers[depth] for depth in sorted(answers)]
        axes.plot(sorted(answers), shares, label=literal(label), markersize=4, **style)
    axes.set(title="Exact match by depth", xlabel="Place of the answer in the prompt (%)", ylabel="Answers right (%)")
    axes.set(xlim=(0, 100), ylim=(-3, 103))


def _draw_worst(axes: Any, series: Sequence[_Series]) -> None:
    for _, result, style in series:
        worst = [max(token.kl, SMALLEST_KL) for token in result.worst_tokens]
        axes.plot(range(1, len(worst) + 1), worst, markersize=4, **style)
    axes.set(title="The worst tokens", xlabel="Rank", ylabel="KL of that token", yscale="log")
    axes.xaxis.get_major_locator().set_params(integer=True)


def _draw_layers(axes: Any, series: Sequence[_Series]) -> None:
    for _, result, style in series:
        errors = result.layer_errors
        axes.plot(list(errors), [100 * error for error in errors.values()], markersize=2.5, linewidth=1, **style)
    axes.set(title="Attention error by layer", xlabel="Layer", ylabel="Error of the attention output (%)")
    axes.xaxis.get_major_locator().set_params(integer=True)
    if any(error > 0 for each in series for error in each.result.layer_errors.values()):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
    elif not any(each.result.layer_errors for each in series):
        axes.text(0.5, 0.5, "Not measured for this architecture", ha="center", transform=axes.transAxes)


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
