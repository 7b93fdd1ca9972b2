"""`kvpack eval`: what cache formats cost in recall and in prose, side by side, with a verdict."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvpack.cli.console.output import print_json, print_text, printable
from kvpack.cli.measuring.eval_report import Row, fields, print_report
from kvpack.cli.measuring.subject import (
    DEFAULT_STEPS,
    add_measuring_arguments,
    add_tasks_argument,
    decode_steps,
    open_measured_model,
    passages_for,
    positive_number,
    trials_of,
)
from kvpack.cli.options.calibration import add_calibration_arguments
from kvpack.evaluation.passages import Text
from kvpack.evaluation.questions import Question, question_trials, read_questions
from kvpack.methods import CacheSpec, is_auto
from kvpack.methods.spellings import normalized
from kvpack.mixes.tasks import TASKS, Trial
from kvpack.mixes.text import encoder_of, start_tokens
from kvpack.planning import is_fit
from kvpack.plumbing.notices import logger, progress_bar
from kvpack.plumbing.plotting import check_plot_path

if TYPE_CHECKING:
    from kvpack.evaluation.baselines import Baseline
    from kvpack.evaluation.evaluate import Candidate
    from kvpack.inference.loading import ModelSource
    from kvpack.planning import Plan

EXAMPLE = "kvpack eval HuggingFaceTB/SmolLM2-135M-Instruct --kv-cache-dtype fp8 --kv-cache-dtype mix4 --plot kl.png"

DEFAULT_FORMATS = ("fp8_e4m3", "int8", "mix4", "pack4", "pack3", "pack2")
BASELINE_NAMES = ("q8_0", "q4_0")
EXACT_ROWS_NAMES = ("fp8+exact", "q8_0+exact", "q4_0+exact")
#: The exit code when a format is over `--max-kl`. A refusal is 2.
OVER_BUDGET = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--kv-cache-dtype",
        action="append",
        metavar="FORMAT",
        help=f"a format, a plan file, or a baseline with our exact rows ({', '.join(EXACT_ROWS_NAMES)}); repeat it to "
        f"compare several (default: {', '.join(DEFAULT_FORMATS)})",
    )
    add_tasks_argument(parser, "all three, or none with --questions")
    parser.add_argument(
        "--questions", metavar="FILE", help="JSON Lines or CSV with a question, an answer and a context (or --text)"
    )
    parser.add_argument(
        "--max-kl", type=positive_number, metavar="X", help="exit with 1 if a format's mean KL is higher on any task"
    )
    add_measuring_arguments(parser, passages=6, steps=DEFAULT_STEPS)
    add_calibration_arguments(parser)
    parser.add_argument(
        "--without-queries", action="store_true", help="store the prompt without showing the cache its queries"
    )
    parser.add_argument("--no-baselines", action="store_true", help="leave out llama.cpp's q8_0 and q4_0")
    parser.add_argument("--plot", metavar="FILE", help="draw KL against bits, matches by depth, and the worst tokens")


def run(args: argparse.Namespace) -> int:
    given = args.kv_cache_dtype or DEFAULT_FORMATS
    named = {_baseline_name(name) for name in given} & {*BASELINE_NAMES, *EXACT_ROWS_NAMES}
    requests = [_request(name) for name in given if _baseline_name(name) not in named]
    if args.plot is not None:
        check_plot_path(args.plot)
    text = Text.held_out() if args.text is None else Text.read(args.text)
    shared_context = None if args.text is None else "\n".join(text.sections)
    questions = [] if args.questions is None else read_questions(args.questions, shared_context)

    from kvpack.evaluation.evaluate import compare
    from kvpack.evaluation.verdict import judge, sample_warnings

    source = open_measured_model(args)
    plans = [source.plan(each, log=isinstance(each, str), context=args.context) for each in requests]
    labels = {plan.kv_cache_dtype: _label(each, plan) for each, plan in zip(requests, plans, strict=True)}
    plans = list({plan.kv_cache_dtype: plan for plan in plans}.values())
    _candidates(args, plans, log=False)
    trials, protocol = _trials(args, source, text, questions)
    baselines = _baselines(source.plan(source.dtype_name), named | set(() if args.no_baselines else BASELINE_NAMES))
    if not plans and not named & {baseline.name for baseline in baselines}:
        raise ValueError("None of the formats that were named fits this model's heads. Try --kv-cache-dtype pack4.")

    model = source.load()  # a hub model's scales arrive with its weights
    candidates: list[Candidate | Baseline] = [*_candidates(args, plans, log=True), *baselines]
    _measure_mixes(model, plans)
    with progress_bar("Comparing", len(trials) * (len(candidates) + 1)) as advance:
        exact, results = compare(model, trials, candidates, advance)

    rows = []
    for result in results:
        name = result.kv_cache_dtype
        verdict = judge(result, exact, results, args.max_kl) if name in labels or name in named else None
        rows.append(Row(labels.get(name, f"{name} (llama.cpp)" if name in BASELINE_NAMES else name), result, verdict))
    passed = None if args.max_kl is None else all(row.verdict.passed for row in rows if row.verdict)
    warnings, decode = list(sample_warnings(exact)), source.tokenizer.decode
    if args.json:
        about = {"model": args.model, "dtype": source.dtype_name, "text": args.text, "questions": args.questions}
        outcome = {"confidence": 0.95, "max_kl": args.max_kl, "passed": passed, "warnings": warnings}
        figures = {"exact": fields(Row("exact", exact), decode), "results": [fields(row, decode) for row in rows]}
        print_json(about | protocol | outcome | figures)
    else:
        print_text(f"{args.model} in {source.dtype_name}")
        if count := protocol["passages"]:
            print_text(f"{count} passage{'s' * (count > 1)} of {text.name}, at {protocol['context']:,} tokens")
        print_report(Row("exact", exact), rows, decode, warnings)
    if args.plot is not None:
        from kvpack.evaluation.plot import plot_results

        title = f"{Path(args.model).name} at {protocol['context']:,} tokens"
        plot_results(args.plot, printable(title), [printable(row.label) for row in rows], results, exact)
    return OVER_BUDGET if passed is False else 0


def _baseline_name(name: str) -> str:
    return normalized(name).replace("fp8_e4m3+", "fp8+")


def _request(name: str) -> CacheSpec | str:
    """The names that only a plan can resolve stay text."""
    return name if is_auto(name) or is_fit(name) else CacheSpec.parse(name)


def _trials(
    args: argparse.Namespace, source: ModelSource, text: Text, questions: list[Question]
) -> tuple[list[Trial], dict[str, Any]]:
    """Also what the report says about them."""
    tokenizer = source.tokenizer
    trials = question_trials(questions, encoder_of(tokenizer), start_tokens(tokenizer), source.positions)
    source.check_tokens(max(part) for trial in trials for part in (trial.prompt, *(t.tokens for t in trial.tails)))
    if not (tasks := args.tasks or (() if questions else TASKS)):
        return trials, {"context": max(len(trial.prompt) for trial in trials), "steps": None, "passages": 0}
    passages = passages_for(source, text, args.context, args.passages)
    steps = decode_steps(args.steps, len(passages[0]), DEFAULT_STEPS)
    protocol = {"context": len(passages[0]), "steps": steps, "passages": len(passages)}
    return trials_of(source, passages, steps, tasks) + trials, protocol


def _measure_mixes(model: Any, plans: list[Plan]) -> None:
    """Beforehand, since that has a progress bar of its own."""
    from kvpack.evaluation.replay import unquantized
    from kvpack.integrations.transformers.enabling.mixes import resolved

    for plan in [plan for plan in plans if plan.spec.needs_measuring][:1]:
        with unquantized(model):
            resolved(model, plan)


def _label(spec: CacheSpec | str, plan: Plan) -> str:
    return Path(spec.plan_file).name if isinstance(spec, CacheSpec) and spec.plan_file else plan.kv_cache_dtype


def _candidates(args: argparse.Namespace, plans: list[Plan], log: bool) -> list[Candidate]:
    """Only the first format that takes scales, and the first that takes statistics, report on them."""
    from kvpack.calibration import load_calibration
    from kvpack.evaluation.evaluate import Candidate

    scaled = [p for p in plans if any(f.keys.static_scale or f.values.static_scale for f in p.spec.formats)]
    balanced = [p for p in plans if args.calibration and any(f.keys.statistics for f in p.spec.formats)]
    reporting = (scaled[:1] + balanced[:1] or plans[:1]) if log else []
    files = {"quantization_param_path": args.quantization_param_path, "calibration": args.calibration}
    return [
        Candidate(plan.spec, load_calibration(plan, log=plan in reporting, **files), not args.without_queries)
        for plan in plans
    ]


def _baselines(plan: Plan, names: set[str]) -> list[Baseline]:
    from kvpack.evaluation.baselines import BASELINES, BLOCK, WITH_EXACT_ROWS

    wanted = [baseline for baseline in (*BASELINES, *WITH_EXACT_ROWS) if baseline.name in names]
    widths = {width for shape in plan.cache_shapes if shape for width in shape[1:] if width % BLOCK}
    if widths and any(baseline.in_blocks for baseline in wanted):
        logger.info("Leaving out q8_0 and q4_0: their blocks of %d do not divide a head of %d.", BLOCK, min(widths))
        return [baseline for baseline in wanted if not baseline.in_blocks]
    return wanted
