"""What eval, calibrate and tune share: a model, a text, and every refusal made before the weights load."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol

from kvpack.cli.options.arguments import positive_int, token_count
from kvpack.cli.options.model import add_model_arguments
from kvpack.measuring.passages import DEFAULT_CONTEXT, Text, cut_passages
from kvpack.measuring.tasks import Trial, separate_trials
from kvpack.measuring.tokens import Tokenizer
from kvpack.planning.model.gguf import is_gguf
from kvpack.plumbing.notices import logger
from kvpack.plumbing.text import one_line

if TYPE_CHECKING:
    from kvpack.inference.measuring import Checkpoint
    from kvpack.measuring.evaluation.estimates import Estimate
    from kvpack.measuring.reader import Reader
    from kvpack.planning import Plan

DEFAULT_STEPS = 192
FEWEST_STEPS = 8
SHORTEST_PROMPT = 24


class Subject(Protocol):
    """A model in some host, as far as it is known without its weights."""

    dtype_name: str
    positions: int | None
    tokenizer: Tokenizer
    default_formats: tuple[str, ...]

    @property
    def plan(self) -> Callable[..., Plan]:
        """Takes a kv_cache_dtype, `log`, and the planner's options."""

    @property
    def check_tokens(self) -> Callable[[Iterable[int]], None]: ...

    def reading(self) -> AbstractContextManager[Reader]:
        """Loads the weights."""


def add_measuring_arguments(parser: argparse.ArgumentParser, passages: int, steps: int | None) -> None:
    add_model_arguments(parser, default_dtype="float32 on a CPU, and the checkpoint's on a GPU")
    parser.add_argument(
        "--text",
        metavar="FILE",
        help="your own text, in UTF-8 or UTF-16; form feeds separate sections (default: built in)",
    )
    parser.add_argument(
        "--context",
        type=token_count,
        metavar="N",
        help=f"tokens in a passage (default: {DEFAULT_CONTEXT}, or what the model and the text allow)",
    )
    parser.add_argument(
        "--passages",
        type=positive_int,
        default=passages,
        metavar="N",
        help=f"use at most this many (default: {passages})",
    )
    if steps is not None:
        parser.add_argument(
            "--steps",
            type=positive_int,
            metavar="N",
            help=f"decode steps in each run of a task (default: {steps})",
        )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def add_tasks_argument(parser: argparse.ArgumentParser, tasks: tuple[str, ...], default: str) -> None:
    def task_names(text: str) -> list[str]:
        names = text.lower().replace(",", " ").split()
        if not names or not set(names) <= set(tasks):
            raise argparse.ArgumentTypeError(f"expected some of {','.join(tasks)}, not {text!r}")
        return names

    parser.add_argument(
        "--tasks", type=task_names, metavar="A,B", help=f"some of {', '.join(tasks)} (default: {default})"
    )


def positive_number(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number above 0, such as 0.005 or 3.5, not {text!r}")
    return number


def open_checkpoint(args: argparse.Namespace) -> Checkpoint:
    if is_gguf(args.model):
        raise ValueError(
            f"'{one_line(args.model)}' is a GGUF, and this command needs the checkpoint that it was made from. "
            "`kvpack eval` and `--kv-cache-dtype mix4` take a GGUF as it is."
        )
    from kvpack.inference.loading import open_model
    from kvpack.inference.measuring import Checkpoint

    # 16-bit arithmetic has noise of its own, which would hide the error of the 8-bit formats.
    options = {"dtype": args.dtype, "device": args.device, "threads": args.threads, "cpu_dtype": "float32"}
    return Checkpoint(open_model(args.model, **options))


def open_subject(args: argparse.Namespace) -> Subject:
    if not is_gguf(args.model):
        return open_checkpoint(args)
    from kvpack.cli.measuring.gguf_subject import GgufSubject

    return GgufSubject(args)


def passages_for(source: Subject, text: Text, context: int | None, most: int, least: int = 1) -> list[list[int]]:
    passages = cut_passages(text, source.tokenizer, context=context, limit=source.positions, most=most, least=least)
    source.check_tokens(map(max, passages))
    return passages


def trials_of(source: Subject, passages: list[list[int]], steps: int, tasks: Iterable[str]) -> list[Trial]:
    encode, tasks = source.tokenizer.encode, list(tasks)
    trials = [
        trial for seed, each in enumerate(passages) for trial in separate_trials(each, steps, encode, seed, tasks)
    ]
    found = {"lengths" if tail.context else tail.task for trial in trials for tail in trial.tails}
    if missing := sorted(set(tasks) - found - {writing.task for trial in trials for writing in trial.writings}):
        sentence = f"A context of {len(passages[0])} tokens has no room for {' or '.join(missing)}"
        if not trials:
            raise ValueError(f"{sentence}. Pass a larger --context, such as {DEFAULT_CONTEXT}.")
        logger.warning("%s, so the report leaves that out.", sentence)
    source.check_tokens(max(trial.prompt) for trial in trials)
    return trials


def decode_steps(asked: int | None, context: int, default: int) -> int:
    steps = asked or min(default, context // 2)
    if steps < FEWEST_STEPS or context - steps < SHORTEST_PROMPT:
        raise ValueError(
            f"Cannot take {steps} decode steps in a context of {context} tokens: --steps must be at least "
            f"{FEWEST_STEPS}, and --context at least {SHORTEST_PROMPT} more than that."
        )
    return steps


def estimate_fields(name: str, found: Estimate | None) -> dict[str, Any]:
    return {name: found and found.value, f"{name}_interval": found and [found.low, found.high]}


def significant(number: float, digits: int = 3) -> str:
    """In plain decimals, down to the noise of float32."""
    if not math.isfinite(number) or number == 0:
        return f"{number:g}"
    if not 1e-6 <= abs(number) < 1e6:
        return f"{number:.0e}"
    return f"{number:.{max(digits - 1 - math.floor(math.log10(abs(number))), 0)}f}"
