"""`kvpack eval`: what cache formats cost in recall and in prose, side by side, with a verdict."""

from __future__ import annotations

import argparse
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvpack.cli.console.output import print_json, print_text, printable
from kvpack.cli.measuring.eval_report import Row, fields, print_report
from kvpack.cli.measuring.subject import (
    DEFAULT_STEPS,
    Subject,
    add_measuring_arguments,
    add_tasks_argument,
    decode_steps,
    open_subject,
    passages_for,
    positive_number,
    trials_of,
)
from kvpack.cli.options.calibration import add_calibration_arguments
from kvpack.measuring.evaluation.questions import ANSWER_TOKENS, Question, question_trials, read_questions
from kvpack.measuring.passages import Text
from kvpack.measuring.tasks import REPORTED_TASKS, Trial
from kvpack.methods import CacheSpec, is_auto
from kvpack.methods.spellings import normalized
from kvpack.planning import is_fit
from kvpack.plumbing.notices import logger, progress_bar
from kvpack.plumbing.plotting import check_plot_path

if TYPE_CHECKING:
    from kvpack.cache.config import LayerCalibration
    from kvpack.measuring.baselines import Baseline
    from kvpack.measuring.reader import Candidate, Reader
    from kvpack.planning import Plan

EXAMPLE = "kvpack eval HuggingFaceTB/SmolLM2-135M-Instruct --kv-cache-dtype fp8 --kv-cache-dtype mix4 --plot kl.png"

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
        "compare several (default: fp8, int8, mix4, pack4, pack3 and pack2, as far as the host has them)",
    )
    add_tasks_argument(parser, REPORTED_TASKS, "all, or none with --questions")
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
    given = args.kv_cache_dtype or ()
    named = {_baseline_name(name) for name in given} & {*BASELINE_NAMES, *EXACT_ROWS_NAMES}
    requests = [_request(name) for name in given if _baseline_name(name) not in named]
    if args.plot is not None:
        check_plot_path(args.plot)
    text = Text.held_out() if args.text is None else Text.read(args.text)
    shared_context = None if args.text is None else "\n".join(text.sections)
    questions = [] if args.questions is None else read_questions(args.questions, shared_context)

    from kvpack.measuring.evaluation.compare import compare
    from kvpack.measuring.evaluation.verdict import judge, rounds_something, sample_warnings

    source = open_subject(args)
    requests = requests if given else list(map(_request, source.default_formats))
    plans = [source.plan(each, log=isinstance(each, str), context=args.context) for each in requests]
    labels = {plan.kv_cache_dtype: _label(each, plan) for each, plan in zip(requests, plans, strict=True)}
    plans = list({plan.kv_cache_dtype: plan for plan in plans}.values())
    _calibrations(args, plans, log=False)
    trials, protocol = _trials(args, source, text, questions)
    baselines = _baselines(
        unquantized := source.plan(source.dtype_name), named | set(() if args.no_baselines else BASELINE_NAMES)
    )
    if not plans and not named & {baseline.name for baseline in baselines}:
        raise ValueError("None of the formats that were named fits this model's heads. Try --kv-cache-dtype pack4.")

    with source.reading() as reader:  # a hub model's scales arrive with its weights
        candidates = _candidates(args, source, reader, plans) + [baseline.candidate() for baseline in baselines]
        with progress_bar("Comparing", len(trials) * (len(candidates) + 1)) as advance:
            exact, results = compare(reader, trials, candidates, advance)
    exact = replace(exact, kv_cache_dtype=source.dtype_name)

    rows = []
    for result, candidate, plan in zip(results, candidates, plans + [unquantized] * len(baselines), strict=True):
        name, rounded = result.kv_cache_dtype, rounds_something(candidate.spec, plan, exact.longest)
        verdict = judge(result, exact, results, args.max_kl, rounded) if name in labels or name in named else None
        rows.append(Row(labels.get(name, f"{name} (llama.cpp)" if name in BASELINE_NAMES else name), result, verdict))
    passed = None if args.max_kl is None else all(row.verdict.passed for row in rows if row.verdict)
    warnings, decode = list(sample_warnings(exact)), source.tokenizer.decode
    if args.json:
        about = {"model": args.model, "dtype": source.dtype_name, "text": args.text, "questions": args.questions}
        outcome = {"confidence": 0.95, "max_kl": args.max_kl, "passed": passed, "warnings": warnings}
        figures = {"exact": fields(Row("exact", exact), decode), "results": [fields(row, decode) for row in rows]}
        print_json(outcome | about | protocol | figures)
    else:
        count, about_run = protocol["passages"], f"{args.model} in {source.dtype_name}"
        about_run += f", on {count} passage{'s' * (count > 1)} of {text.name}" if count else ""
        budget = "" if args.max_kl is None else f", within --max-kl {args.max_kl:g}"
        print_text(f"Verdict on {about_run}, at {protocol['context']:,} tokens{budget}")
        print_report(Row("exact", exact), rows, decode, warnings, protocol["context"])
    if args.plot is not None:
        from kvpack.measuring.evaluation.plot import plot_results

        title = f"{Path(args.model).name} at {protocol['context']:,} tokens"
        plot_results(args.plot, printable(title), [printable(row.label) for row in rows], results, exact)
    return OVER_BUDGET if passed is False else 0


def _baseline_name(name: str) -> str:
    return normalized(name).replace("fp8_e4m3+", "fp8+")


def _request(name: str) -> CacheSpec | str:
    """The names that only a plan can resolve stay text."""
    return name if is_auto(name) or is_fit(name) else CacheSpec.parse(name)


def _trials(
    args: argparse.Namespace, source: Subject, text: Text, questions: list[Question]
) -> tuple[list[Trial], dict[str, Any]]:
    """Also what the report says about them."""
    trials = question_trials(questions, source.tokenizer, source.positions, args.steps or ANSWER_TOKENS)
    source.check_tokens(max(part) for trial in trials for part in (trial.prompt, *(w.cue for w in trial.writings)))
    if not (tasks := args.tasks or (() if questions else REPORTED_TASKS)):
        return trials, {"context": max(len(trial.prompt) for trial in trials), "steps": None, "passages": 0}
    passages = passages_for(source, text, args.context, args.passages)
    steps = decode_steps(args.steps, len(passages[0]), DEFAULT_STEPS)
    protocol = {"context": len(passages[0]), "steps": steps, "passages": len(passages)}
    return trials_of(source, passages, steps, tasks) + trials, protocol


def _label(spec: CacheSpec | str, plan: Plan) -> str:
    return Path(spec.plan_file).name if isinstance(spec, CacheSpec) and spec.plan_file else plan.kv_cache_dtype


def _candidates(args: argparse.Namespace, source: Subject, reader: Reader, plans: list[Plan]) -> list[Candidate]:
    from kvpack.measuring.mixes.survey import widths_for
    from kvpack.measuring.reader import Candidate

    stored = [source.plan(widths_for(reader, plan)) if plan.spec.needs_measuring else plan for plan in plans]
    return [
        Candidate(plan.spec, calibration, not args.without_queries, asked.kv_cache_dtype)
        for asked, plan, calibration in zip(plans, stored, _calibrations(args, stored, log=True), strict=True)
    ]


def _calibrations(args: argparse.Namespace, plans: list[Plan], log: bool) -> list[tuple[LayerCalibration, ...]]:
    """Only the first format that takes scales, and the first that takes statistics, report on them."""
    from kvpack.calibration import load_calibration

    scaled = [p for p in plans if any(f.keys.static_scale or f.values.static_scale for f in p.spec.formats)]
    balanced = [p for p in plans if args.calibration and any(f.keys.statistics for f in p.spec.formats)]
    reporting = (scaled[:1] + balanced[:1] or plans[:1]) if log else []
    files = {"quantization_param_path": args.quantization_param_path, "calibration": args.calibration}
    return [load_calibration(plan, log=plan in reporting, **files) for plan in plans]


def _baselines(plan: Plan, names: set[str]) -> list[Baseline]:
    from kvpack.measuring.baselines import BASELINES, BLOCK, WITH_EXACT_ROWS

    wanted = [baseline for baseline in (*BASELINES, *WITH_EXACT_ROWS) if baseline.name in names]
    widths = {width for shape in plan.cache_shapes if shape for width in shape[1:] if width % BLOCK}
    if widths and any(baseline.in_blocks for baseline in wanted):
        logger.info("Leaving out q8_0 and q4_0: their blocks of %d do not divide a head of %d.", BLOCK, min(widths))
        return [baseline for baseline in wanted if not baseline.in_blocks]
    return wanted
