"""What eval, calibrate and tune share: a model, a text, and every refusal made before the weights load."""

from __future__ import annotations

import argparse
import math
from typing import TYPE_CHECKING, Any

from kvpack.cli.arguments import positive_int, token_count
from kvpack.cli.model_options import add_model_arguments
from kvpack.evaluation.passages import DEFAULT_CONTEXT, Text, cut_passages

if TYPE_CHECKING:
    from kvpack.evaluation.estimates import Estimate
    from kvpack.inference.loading import ModelSource

FEWEST_STEPS = 8
SHORTEST_PROMPT = 24


def add_measuring_arguments(parser: argparse.ArgumentParser, passages: int, steps: int | None) -> None:
    add_model_arguments(parser, default_dtype="float32 on a CPU, and the checkpoint's on a GPU")
    parser.add_argument(
        "--text",
        metavar="FILE",
        help="your own text, in any encoding; form feeds separate sections (default: built in)",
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
            help=f"decode steps at the end of each passage (default: {steps})",
        )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def positive_number(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number above 0, such as 0.005 or 3.5, not {text!r}")
    return number


def open_measured_model(args: argparse.Namespace) -> ModelSource:
    from kvpack.inference.loading import open_model

    # 16-bit arithmetic has noise of its own, which would hide the error of the 8-bit formats.
    return open_model(args.model, dtype=args.dtype, device=args.device, threads=args.threads, cpu_dtype="float32")


def passages_for(source: ModelSource, text: Text, context: int | None, most: int, least: int = 1) -> list[list[int]]:
    passages = cut_passages(text, source.tokenizer, context=context, limit=source.positions, most=most, least=least)
    source.check_tokens(map(max, passages))
    return passages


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
