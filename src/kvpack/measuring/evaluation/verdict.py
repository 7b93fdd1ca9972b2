"""What the figures of an evaluation allow one to say."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kvpack.measuring.evaluation.results import Result

#: With fewer right answers, losing none still allows a loss of one in ten (the rule of three).
FEWEST_ANSWERS = 30
FEWEST_TOKENS = 200
#: Formats are ranked against this one, which is what most engines offer.
YARDSTICK = "fp8_e4m3"


class Verdict(NamedTuple):
    #: Whether the mean KL is within the budget on every task. None without a budget.
    passed: bool | None
    sentence: str


def judge(result: Result, exact: Result, others: Sequence[Result], max_kl: float | None) -> Verdict:
    parts = []
    if right := sum(task.matched for task in exact.tasks.values()):
        lost = sum(task.answers_lost for task in result.tasks.values())
        parts.append(f"loses {lost or 'none'} of the {right} answers that the exact model gets right")
    yardstick = next((other for other in others if other.kv_cache_dtype == YARDSTICK), result)
    if yardstick is not result:
        parts.append(f"against FP8 it is {', '.join(_against(result, yardstick))}")
    # Not a number is the worst of all.
    name, worst = max(result.tasks.items(), key=lambda item: (not item[1].kl_mean.value >= 0, item[1].kl_mean.value))
    kl, passed = worst.kl_mean, None
    if max_kl is None:
        parts.append(f"its mean KL is highest on {name}, at {kl.value:.2g}")
    else:
        passed = kl.value <= max_kl
        outcome = "PASSES" if passed else "FAILS"
        doubt = ", though the interval spans the budget" * any(
            task.kl_mean.low <= max_kl < task.kl_mean.high for task in (result.tasks.values() if passed else [worst])
        )
        parts.insert(0, f"{outcome} --max-kl {max_kl:g}, with a mean KL of {kl.value:.2g} on {name}{doubt}")
    return Verdict(passed, "; ".join(parts) + ".")


def _against(result: Result, yardstick: Result) -> Iterator[str]:
    for name, task in result.tasks.items():
        own, other = task.kl_typical, yardstick.tasks[name].kl_typical
        if own.high < other.low:
            yield f"{_times(other.value, own.value)} closer on {name}"
        elif own.low <= other.high:
            yield f"level on {name}"
        else:
            yield f"{_times(own.value, other.value)} further on {name}"


def _times(larger: float, smaller: float) -> str:
    if not larger < 1e4 * smaller:
        return "far"
    return f"{larger / smaller:.{int(larger < 10 * smaller)}f}x"


def sample_warnings(exact: Result) -> Iterator[str]:
    for name, task in exact.tasks.items():
        more = "Add questions" if name == "questions" else "Raise --passages (with a longer --text) or --steps"
        if task.answers and task.matched < FEWEST_ANSWERS:
            yield (
                f"The sample is too small to count lost answers on {name}: the exact model gets {task.matched} of "
                f"{task.answers} right, and {FEWEST_ANSWERS} are needed. {more}, or go by the KL."
            )
        elif task.tokens < FEWEST_TOKENS:
            yield f"The sample is too small on {name}: {task.tokens} tokens, and {FEWEST_TOKENS} are needed. {more}."
