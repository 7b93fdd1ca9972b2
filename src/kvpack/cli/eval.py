"""`kvpack eval`: what cache formats cost in quality, side by side."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvpack.cli.calibration_options import add_calibration_arguments
from kvpack.cli.measuring import (
    add_measuring_arguments,
    decode_steps,
    estimate_fields,
    open_measured_model,
    passages_for,
    significant,
)
from kvpack.cli.output import print_json, print_table, print_text, printable, progress_bar
from kvpack.evaluation.passages import Text
from kvpack.methods import CacheSpec, is_auto
from kvpack.notices import logger
from kvpack.plotting import check_plot_path

if TYPE_CHECKING:
    from kvpack.evaluation.baselines import Baseline
    from kvpack.evaluation.evaluate import Candidate, Result
    from kvpack.planning import Plan

EXAMPLE = "kvpack eval HuggingFaceTB/SmolLM2-135M-Instruct --kv-cache-dtype fp8 --kv-cache-dtype pack4 --plot kl.png"

DEFAULT_FORMATS = ("fp8_e4m3", "int8", "pack4", "pack3", "pack2")
DEFAULT_STEPS = 192

#: Each figure's field, heading and form.
FIGURES: tuple[tuple[str, str, Callable[[float], str]], ...] = (
    ("kl_mean", "mean KL", significant),
    ("kl_p99", "p99 KL", lambda kl: significant(kl, 2)),
    ("top_token_agreement", "same top %", lambda share: f"{100 * share:.1f}"),
    ("perplexity", "perplexity", lambda perplexity: significant(perplexity, 4)),
    ("perplexity_change", "change %", lambda change: f"{100 * change:+.2f}"),
    ("recall", "recall %", lambda share: f"{100 * share:.1f}"),
    ("tokens_per_second", "tokens/s", significant),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--kv-cache-dtype",
        action="append",
        metavar="FORMAT",
        help=f"a format, a mix or a plan file; repeat it to compare several (default: {', '.join(DEFAULT_FORMATS)})",
    )
    add_measuring_arguments(parser, passages=6, steps=DEFAULT_STEPS)
    add_calibration_arguments(parser)
    parser.add_argument(
        "--without-queries", action="store_true", help="store the prompt without showing the cache its queries"
    )
    parser.add_argument("--no-baselines", action="store_true", help="leave out llama.cpp's q8_0 and q4_0")
    parser.add_argument("--plot", metavar="FILE", help="draw quality against bits, and error by layer")


def run(args: argparse.Namespace) -> None:
    # The baselines are in every report, so asking for one by name is no mistake.
    named = {name.strip().lower() for name in args.kv_cache_dtype or ()} & {"q8_0", "q4_0"}
    given = [name for name in args.kv_cache_dtype or DEFAULT_FORMATS if name.strip().lower() not in named]
    specs = [None if is_auto(name) else CacheSpec.parse(name) for name in given]
    if args.plot is not None:
        check_plot_path(args.plot)
    text = Text.held_out() if args.text is None else Text.read(args.text)

    from kvpack.evaluation.evaluate import evaluate

    source = open_measured_model(args)
    plans = [source.plan(spec, log=spec is None) for spec in specs]
    labels = {plan.kv_cache_dtype: _label(spec, plan) for spec, plan in zip(specs, plans, strict=True)}
    plans = list({plan.kv_cache_dtype: plan for plan in plans}.values())
    _candidates(args, plans, log=False)
    passages = passages_for(source, text, args.context, args.passages)
    steps = decode_steps(args.steps, len(passages[0]), DEFAULT_STEPS)
    baselines = _baselines(source.plan(source.dtype_name), named if args.no_baselines else None)

    model = source.load()  # a hub model's scales arrive with its weights
    candidates: list[Candidate | Baseline] = [*_candidates(args, plans, log=True), *baselines]
    with progress_bar("Measuring", len(passages) * (len(candidates) + 1)) as advance:
        exact, results = evaluate(model, passages, steps, candidates, advance)

    protocol = {"context": len(passages[0]), "steps": steps, "passages": len(passages)}
    names = [labels.get(result.kv_cache_dtype, f"{result.kv_cache_dtype} (llama.cpp)") for result in results]
    if args.json:
        about = {"model": args.model, "dtype": source.dtype_name, "text": args.text, **protocol, "confidence": 0.95}
        print_json(about | {"exact": _fields(exact), "results": [_fields(result) for result in results]})
    else:
        title = f"{args.model} in {source.dtype_name}, on {text.name}"
        _print_report(title, ["exact", *names], [exact, *results], **protocol)
    if args.plot is not None:
        from kvpack.evaluation.plot import plot_results

        title = f"{Path(args.model).name} at {protocol['context']:,} tokens"
        plot_results(args.plot, printable(title), [printable(name) for name in names], results)


def _label(spec: CacheSpec | None, plan: Plan) -> str:
    return Path(spec.plan_file).name if spec and spec.plan_file else plan.kv_cache_dtype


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


def _baselines(plan: Plan, only: set[str] | None) -> list[Baseline]:
    from kvpack.evaluation.baselines import BASELINES, BLOCK

    wanted = [baseline for baseline in BASELINES if only is None or baseline.name in only]
    widths = {width for shape in plan.cache_shapes if shape for width in shape[1:] if width % BLOCK}
    if wanted and widths:
        logger.info("Leaving out q8_0 and q4_0: their blocks of %d do not divide a head of %d.", BLOCK, min(widths))
        return []
    return wanted


def _fields(result: Result) -> dict[str, Any]:
    fields = {"kv_cache_dtype": result.kv_cache_dtype, "backend": result.backend}
    numbers = {"bits_per_value": result.bits_per_value, "page_bits_per_value": result.page_bits_per_value}
    for name, _, _ in FIGURES:
        numbers |= estimate_fields(name, getattr(result, name))
    return {**fields, **numbers, "layer_errors": result.layer_errors}


def _print_report(title: str, names: list[str], results: list[Result], context: int, steps: int, passages: int) -> None:
    print_text(title)
    print_text(
        f"{passages} passage{'s' * (passages > 1)} of {context:,} tokens; the last {steps} of each are decode steps\n"
    )
    for figures, sizes in ((FIGURES[:3], True), (FIGURES[3:], False)):
        rows = []
        for name, result in zip(names, results, strict=True):
            cells = [f"{result.bits_per_value:.2f}", f"{result.page_bits_per_value:.2f}"] if sizes else [result.backend]
            for field, _, form in figures:
                found = getattr(result, field)
                varies = found is not None and found.low < found.high
                cells += [
                    form(found.value) if found else "-",
                    f"({form(found.low)}, {form(found.high)})" * varies if found else "",
                ]
            rows.append([name, *cells])
        headers = ["format", *(["bits", "in pages"] if sizes else ["backend"])]
        intervals = range(len(headers) + 1, len(rows[0]), 2)
        headers += [heading for _, title, _ in figures for heading in (title, "")]
        print_table(headers, rows, left=[0, *intervals, *([] if sizes else [1])])
        print()
    print_text("In brackets: 95% confidence intervals. KL is from the exact model, in nats per token.")
    print_text(
        f"bits: per value at {context:,} tokens, with exact rows and unused room. Long contexts approach 'in pages'."
    )
    print_text(
        f"recall: tokens predicted right when the passage's opening is repeated, {context - steps:,} tokens later."
    )
