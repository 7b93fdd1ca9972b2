"""What eval, calibrate and tune share: a model, a text, and every refusal made before the weights load."""

from __future__ import annotations

import argparse
import math
from typing import TYPE_CHECKING, Any

from kvpack import planning
from kvpack.cli.arguments import positive_int
from kvpack.cli.model_options import add_model_arguments, set_threads
from kvpack.evaluation.passages import DEFAULT_CONTEXT, Text, cut_passages

if TYPE_CHECKING:
    from kvpack.evaluation.estimates import Estimate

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
        type=positive_int,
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


class Subject:
    """The model to measure, as far as it is known without its weights."""

    def __init__(self, args: argparse.Namespace) -> None:
        from kvpack.inference import loading

        set_threads(args)
        self._args = args
        self.config = loading.load_config(args.model)
        self.device = loading.choose_device(args.device)
        # 16-bit arithmetic has noise of its own, which would hide the error of the 8-bit formats.
        dtype = "float32" if args.dtype == "auto" and self.device.type == "cpu" else args.dtype
        self.dtype = loading.choose_dtype(self.config, dtype, self.device)
        self.dtype_name = str(self.dtype).removeprefix("torch.")
        self._tokenizer = loading.load_tokenizer(args.model)

    def plan(self, kv_cache_dtype: Any, log: bool = False) -> planning.Plan:
        devices = "cpu" if self.device.type == "cpu" else None
        return planning.plan(self._args.model, devices, kv_cache_dtype, dtype=self.dtype_name, log=log)

    def passages(self, text: Text, most: int, least: int = 1, context: int | None = None) -> list[list[int]]:
        config = self.config.get_text_config(decoder=True)
        limit = getattr(config, "max_position_embeddings", None)
        limit = limit if isinstance(limit, int) and limit > 0 else None
        context = context or self._args.context
        passages = cut_passages(text, self._tokenizer, context=context, limit=limit, most=most, least=least)
        if (largest := max(map(max, passages))) >= (known := getattr(config, "vocab_size", None) or math.inf):
            raise ValueError(f"The tokenizer is not this model's: it gave the id {largest}, and the model has {known}.")
        return passages

    def steps(self, context: int, default: int) -> int:
        steps = self._args.steps or min(default, context // 2)
        if steps < FEWEST_STEPS or context - steps < SHORTEST_PROMPT:
            raise ValueError(
                f"Cannot take {steps} decode steps in a context of {context} tokens: --steps must be at least "
                f"{FEWEST_STEPS}, and --context at least {SHORTEST_PROMPT} more than that."
            )
        return steps

    def load(self) -> Any:
        from kvpack.inference.loading import load_weights

        return load_weights(self._args.model, self.dtype, self.device)


def estimate_fields(name: str, found: Estimate | None) -> dict[str, Any]:
    return {name: found and found.value, f"{name}_interval": found and [found.low, found.high]}


def significant(number: float, digits: int = 3) -> str:
    """In plain decimals, down to the noise of float32."""
    if not math.isfinite(number) or number == 0:
        return f"{number:g}"
    if not 1e-6 <= abs(number) < 1e6:
        return f"{number:.0e}"
    return f"{number:.{max(digits - 1 - math.floor(math.log10(abs(number))), 0)}f}"
