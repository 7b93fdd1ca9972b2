"""Pictures of benchmark results: a bar for each cache and context."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from kvpack.plumbing.plotting import figure, literal

if TYPE_CHECKING:
    from kvpack.bench.attention import CaseResult
    from kvpack.bench.model import ModelTiming

Bars = dict[int, dict[str, float]]  # context -> cache -> value


def plot_attention(path: str, results: Sequence[CaseResult], device_name: str) -> None:
    panels: dict[str, Bars] = {}
    for result in results:
        case = result.case
        title = f"Decode attention, {case.shape}, batch {case.batch}, {case.threads} threads\n{device_name}"
        panels.setdefault(title, {})[case.context] = {timing.name: timing.speedup for timing in result.formats}
    with figure(path, columns=len(panels)) as row:
        for axes, (title, bars) in zip(row, panels.items(), strict=True):
            _draw(axes, bars, title, "Speed, as a multiple of torch's fastest attention (dashed)")


def plot_model(path: str, timings: Sequence[ModelTiming], model: str) -> None:
    speeds: Bars = {}
    sizes: Bars = {}
    for timing in timings:
        speeds.setdefault(timing.context, {})[timing.name] = timing.speedup
        sizes.setdefault(timing.context, {})[timing.name] = timing.cache_bytes
    shares = {context: {name: size / row["stock"] for name, size in row.items()} for context, row in sizes.items()}
    with figure(path, columns=2) as (left, right):
        _draw(left, speeds, f"Decoding with {model}", "Tokens per second, as a multiple of the stock cache's")
        _draw(right, shares, "Cache size", "Bytes, as a multiple of the stock cache's")


def _draw(axes: Any, bars: Bars, title: str, label: str) -> None:
    names, height = list(next(iter(bars.values()))), 0.84 / len(bars)
    for index, (context, row) in enumerate(bars.items()):
        places = [place + (index - (len(bars) - 1) / 2) * height for place in range(len(names))]
        drawn = axes.barh(places, [row[name] for name in names], height, label=f"{context:,} tokens")
        axes.bar_label(drawn, fmt="{:.2f}x", padding=2, fontsize=7)
    axes.axvline(1, color="black", linestyle="--", linewidth=0.8)
    axes.set_yticks(range(len(names)), [literal(name) for name in names])
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.grid(False, axis="y")
    axes.set_title(literal(title))
    axes.set_xlabel(label)
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.14), ncols=min(len(bars), 3))
