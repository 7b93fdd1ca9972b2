"""The report of `kvpack eval`, as tables and as JSON."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from kvpack.cli.console.output import print_table, print_text
from kvpack.cli.measuring.subject import estimate_fields, significant

if TYPE_CHECKING:
    from kvpack.measuring.evaluation.estimates import Estimate
    from kvpack.measuring.evaluation.results import Result, TaskResult
    from kvpack.measuring.evaluation.verdict import Verdict

Decode = Callable[[list[int]], str]

#: The figures of the prose, and the speed: each one's field, heading and form.
FIGURES: tuple[tuple[str, str, Callable[[float], str]], ...] = (
    ("kl_mean", "mean KL", significant),
    ("kl_p99", "p99 KL", lambda kl: significant(kl, 2)),
    ("top_token_agreement", "same top %", lambda share: f"{100 * share:.1f}"),
    ("perplexity", "perplexity", lambda perplexity: significant(perplexity, 4)),
    ("perplexity_change", "change %", lambda change: f"{100 * change:+.2f}"),
    ("recall", "recall %", lambda share: f"{100 * share:.1f}"),
    ("tokens_per_second", "tokens/s", significant),
)


class Row(NamedTuple):
    label: str
    result: Result
    verdict: Verdict | None = None  # not for the exact model and the baselines


def fields(row: Row, decode: Decode) -> dict[str, Any]:
    result = row.result
    found: dict[str, Any] = {
        name: getattr(result, name) for name in ("kv_cache_dtype", "backend", "bits_per_value", "page_bits_per_value")
    }
    for name, _, _ in FIGURES:
        found |= estimate_fields(name, getattr(result, name))
    worst = [
        {"task": task, "kl": kl, "after": decode(after), "exact_top": decode([exact]), "top": decode([chosen])}
        for kl, task, after, exact, chosen in result.worst_tokens
    ]
    return found | {
        "layer_errors": result.layer_errors,
        "tasks": {name: _task_fields(task) for name, task in result.tasks.items()},
        "lookups_by_context": {length: _task_fields(task) for length, task in result.shorter.items()},
        "lost_questions": [lost._asdict() for lost in result.lost_questions],
        "worst_tokens": worst,
        "passed": row.verdict and row.verdict.passed,
        "verdict": row.verdict and row.verdict.sentence,
    }


def _task_fields(task: TaskResult) -> dict[str, Any]:
    found = {
        name: getattr(task, name)
        for name in ("tokens", "answers", "answers_lost", "answers_gained", "first_differences")
    }
    for name in ("kl_mean", "kl_typical", "exact_match"):
        found |= estimate_fields(name, getattr(task, name))
    return found | {"by_depth": [part._asdict() for part in task.by_depth]}


def print_report(exact: Row, rows: Sequence[Row], decode: Decode, warnings: Sequence[str], context: int) -> None:
    judged = [row for row in rows if row.verdict is not None]
    _print_verdicts([(label, result, verdict) for label, result, verdict in rows if verdict is not None])
    for warning in warnings:
        print_text(warning)
    for label, lost in ((row.label, lost) for row in judged for lost in row.result.lost_questions):
        print_text(f"\n{label} lost: {lost.question!r}")
        for name, text in (("expected", lost.accepted[0]), ("exact", lost.exact_answer), (label, lost.answer)):
            print_text(f"{name}: {text!r}", "  ")
    for name, task in exact.result.tasks.items():
        asked = f", and {task.answers} answer{'s' * (task.answers > 1)}" if task.answers else ""
        print(f"\n{name.capitalize()}: {task.tokens:,} tokens{asked}")
        _print_task(name, [exact, *rows] if task.answers else rows)
    if exact.result.shorter:
        print("\nLookups by context length: answers right, and typical KL")
        _print_lengths([exact, *rows], context)
    print("\nSize, speed and prose")
    _print_overview([exact, *rows])
    print("\nThe worst token of each format")
    _print_worst(judged, decode)
    print()
    print_text(
        "KL is from the exact model, in nats per token, with 95% intervals. Typical: the square of the mean root."
    )
    print_text("lost: right answers of the exact model that a format gets wrong. recall: answers not lost.")
    print_text("differs at: the earliest token that is not the exact model's, in texts that the model wrote.")
    print_text("bits: per value, with exact rows. Long contexts approach 'in pages'.")


def _print_verdicts(rows: Sequence[tuple[str, Result, Verdict]]) -> None:
    yardsticks = list(dict.fromkeys(name for *_, verdict in rows for name in verdict.against))
    cells = [
        [label, f"{result.page_bits_per_value:.2f}", verdict.finding, *(verdict.against.get(y, "") for y in yardsticks)]
        for label, result, verdict in rows
    ]
    headers = ["format", "bits", "verdict", *(f"against {name}" for name in yardsticks)]
    print_table(headers, cells, left=(0, 2, 3, 4))


def _print_lengths(rows: Sequence[Row], context: int) -> None:
    cells = []
    for label, result, _ in rows:
        tasks = result.shorter | ({context: result.tasks["lookups"]} if "lookups" in result.tasks else {})
        parts = [(f"{task.matched}/{task.answers}", significant(task.kl_typical.value, 2)) for task in tasks.values()]
        cells.append([label, *(cell for part in parts for cell in part)])
    print_table(["format", *(header for length in tasks for header in (f"{length:,}", ""))], cells)


def _print_task(name: str, rows: Sequence[Row]) -> None:
    tasks = [row.result.tasks[name] for row in rows]
    headers = ["format", "typical KL", "", "mean KL", *(["right", "lost"] if tasks[0].answers else [])]
    cells = [
        [row.label, *_cells(task.kl_typical), significant(task.kl_mean.value, 2)]
        + [str(task.matched), str(task.answers_lost)] * bool(task.answers)
        for row, task in zip(rows, tasks, strict=True)
    ]
    if tasks[0].first_differences:
        headers.append("differs at")
        for line, task in zip(cells, tasks, strict=True):
            firsts = [first + 1 for first in task.first_differences if first is not None]
            line.append(str(min(firsts, default="-")))
    print_table(headers, cells, left=(0, 2))
    if tasks[0].by_depth:
        print()
        depths = [f"{100 * part.start:.0f}-{part.stop:.0%}" for part in tasks[0].by_depth]
        matches = [[f"{part.matched}/{part.answers}" for part in task.by_depth] for task in tasks]
        print_table(["right, by depth", *depths], [[row.label, *line] for row, line in zip(rows, matches, strict=True)])


def _print_overview(rows: Sequence[Row]) -> None:
    figures = [figure for figure in FIGURES[1:] if getattr(rows[0].result, figure[0]) is not None]
    cells = [
        [
            *(label, result.backend, f"{result.bits_per_value:.2f}", f"{result.page_bits_per_value:.2f}"),
            *(form(found.value) if (found := getattr(result, name)) else "-" for name, _, form in figures),
        ]
        for label, result, _ in rows
    ]
    print_table(["format", "backend", "bits", "in pages", *(heading for _, heading, _ in figures)], cells, left=(0, 1))


def _print_worst(rows: Sequence[Row], decode: Decode) -> None:
    cells = [
        [row.label, task, significant(kl, 2), *(repr(decode(tokens)) for tokens in (after, [exact], [chosen]))]
        for row in rows
        for kl, task, after, exact, chosen in row.result.worst_tokens[:1]
    ]
    print_table(["format", "task", "KL", "after", "exact top", "its top"], cells, left=(0, 1, 3, 4, 5))


def _cells(found: Estimate) -> list[str]:
    interval = f"({significant(found.low, 2)}, {significant(found.high, 2)})"
    return [significant(found.value, 2), interval if found.low < found.high else ""]
