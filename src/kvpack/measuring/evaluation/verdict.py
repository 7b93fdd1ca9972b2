"""What the figures of an evaluation allow one to say."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kvpack.measuring.evaluation.results import Result, TaskResult
from kvpack.methods import CacheSpec
from kvpack.methods.pages import PAGE_TOKENS, sealed_tokens
from kvpack.planning import Plan

#: With fewer right answers, losing none still allows a loss of one in ten (the rule of three).
FEWEST_ANSWERS = 30
FEWEST_TOKENS = 200
#: Formats are ranked against those that most engines offer.
YARDSTICKS = {"fp8_e4m3": "FP8", "q8_0": "q8_0"}


class Verdict(NamedTuple):
    #: Whether something was quantized, and the mean KL is within the budget on every task. None without a budget.
    passed: bool | None
    finding: str
    #: By yardstick, the range of the tasks' typical KLs beside its own.
    against: dict[str, str]

    @property
    def sentence(self) -> str:
        return "; ".join([self.finding, *(f"against {name} it is {how}" for name, how in self.against.items())]) + "."


def rounds_something(spec: CacheSpec, plan: Plan, longest: int) -> bool:
    """Whether a sequence of that length reads any row that these formats have rounded."""
    return any(
        method.name not in (plan.model_dtype, "float32")
        and (not method.exact_rows or (sealed_tokens(longest - 1) and (layer.geometry.window or longest) > PAGE_TOKENS))
        for layer in plan.layers
        if layer.format is not None
        for method in (spec.for_layer(layer.index).keys, spec.for_layer(layer.index).values)
    )


def judge(result: Result, exact: Result, others: Sequence[Result], max_kl: float | None, rounded: bool) -> Verdict:
    if not rounded:
        finding = "NOT TESTED: nothing was quantized. Name a quantized format, on a context of over 128 tokens"
        return Verdict(None if max_kl is None else False, finding, {})
    # Not a number is the worst of all.
    name, worst = max(result.parts.items(), key=lambda item: (not item[1].kl_mean.value >= 0, item[1].kl_mean.value))
    finding, passed = f"a mean KL of {worst.kl_mean.value:.2g} on {name}", None
    if max_kl is not None:
        passed = worst.kl_mean.value <= max_kl
        doubtful = result.parts.values() if passed else [worst]
        doubt = any(task.kl_mean.low <= max_kl < task.kl_mean.high for task in doubtful)
        finding = f"{'PASSES' if passed else 'FAILS'}, with {finding}{', though the interval spans the budget' * doubt}"
    if right := sum(task.matched for task in exact.parts.values()):
        lost = sum(task.answers_lost for task in result.parts.values())
        answers = f"loses {lost or 'none'} of {right} right answers"
        finding = answers if max_kl is None else f"{finding}; {answers}"
    against = {
        YARDSTICKS[other.kv_cache_dtype]: _against(result, other)
        for other in others
        if other.kv_cache_dtype in YARDSTICKS and other is not result
    }
    return Verdict(passed, finding, against)


def _against(result: Result, yardstick: Result) -> str:
    """From the task on which it does worst to the one on which it does best."""
    gains = sorted(_gain(task, yardstick.tasks[name]) for name, task in result.tasks.items())
    (worst, worse), (best, better) = _times(gains[0]), _times(gains[-1])
    if (worst, worse) == (best, better):
        return f"{best}{better}"
    if worse == better:
        return f"{worst} to {best}{better}" if gains[0] > 1 else f"{best} to {worst}{worse}"
    return f"{worst}{worse} to {best}{better}"


def _gain(task: TaskResult, yardstick: TaskResult) -> float:
    """How many times closer it is. 1 where the intervals overlap, and 0 where it has no figure."""
    own, other = task.kl_typical, yardstick.kl_typical
    if own.low <= other.high and other.low <= own.high:
        return 1
    return other.value / max(own.value, 1e-30) if own.value >= 0 else 0


def _times(gain: float) -> tuple[str, str]:
    if gain == 1:
        return "level", ""
    factor = gain if gain > 1 else 1 / max(gain, 1e-30)
    return f"{factor:.{int(factor < 10)}f}x" if factor < 1e4 else "far", " closer" if gain > 1 else " further"


def sample_warnings(exact: Result) -> Iterator[str]:
    more = "Add questions" if [*exact.tasks] == ["questions"] else "Raise --passages (with a longer --text) or --steps"
    right, answers = (sum(getattr(task, name) for task in exact.parts.values()) for name in ("matched", "answers"))
    if answers and right < FEWEST_ANSWERS:
        yield (
            f"The sample is too small to count lost answers: the exact model gets {right} of {answers} right, "
            f"and {FEWEST_ANSWERS} are needed. {more}, or go by the KL."
        )
    if few := [name for name, task in exact.tasks.items() if task.tokens < FEWEST_TOKENS]:
        yield f"The sample is too small on {', '.join(few)}: a task needs {FEWEST_TOKENS} tokens. {more}."
