"""`kvpack tune`: the smallest mix that meets a quality budget on your text, as a file that travels."""

from __future__ import annotations

import argparse
import shlex
from typing import TYPE_CHECKING, Any

from kvpack.cli.console.output import print_json, print_table, print_text, printable
from kvpack.cli.measuring.subject import (
    DEFAULT_STEPS,
    Subject,
    add_measuring_arguments,
    add_tasks_argument,
    decode_steps,
    estimate_fields,
    open_checkpoint,
    passages_for,
    positive_number,
    significant,
    trials_of,
)
from kvpack.cli.options.calibration import add_calibration_arguments
from kvpack.measuring.passages import Text
from kvpack.measuring.tasks import TASKS, joint_trial
from kvpack.methods import CacheSpec, KVCacheQuantMethodBase, LayerFormat, get_kv_cache_quant_method, write_plan_file
from kvpack.methods.builtin import PACK_METHODS
from kvpack.methods.spec import layer_ranges
from kvpack.plumbing.file_kinds import PLAN
from kvpack.plumbing.files import check_writable
from kvpack.plumbing.notices import progress_bar

if TYPE_CHECKING:
    from kvpack.cache.config import LayerCalibration
    from kvpack.measuring.tuning import ByTask, Mix, Tuned

EXAMPLE = "kvpack tune HuggingFaceTB/SmolLM2-135M-Instruct --max-kl 0.005 --output plan.json"

DEFAULT_CANDIDATES = tuple(method.name for method in PACK_METHODS.values())


def add_arguments(parser: argparse.ArgumentParser) -> None:
    budget = parser.add_mutually_exclusive_group(required=True)
    budget.add_argument("--max-kl", type=positive_number, metavar="X", help="the most mean KL on any task, in nats")
    budget.add_argument(
        "--bits", type=positive_number, metavar="B", help="the most bits per value, counting codes and scales"
    )
    parser.add_argument("--output", required=True, metavar="FILE", help="the plan file, which is a kv_cache_dtype")
    parser.add_argument(
        "--kv-cache-dtype",
        action="append",
        metavar="FORMAT",
        help=f"a format to choose from; repeat it for each (default: {', '.join(DEFAULT_CANDIDATES)})",
    )
    add_tasks_argument(parser, TASKS, "all three")
    add_measuring_arguments(parser, passages=6, steps=DEFAULT_STEPS)
    add_calibration_arguments(parser)


def run(args: argparse.Namespace) -> None:
    methods = [get_kv_cache_quant_method(name) for name in args.kv_cache_dtype or DEFAULT_CANDIDATES]
    if unusable := [method.name for method in methods if method.needs_measuring or method.head_bits]:
        raise ValueError(
            f"tune chooses among plain formats such as pack4, not {unusable[0]}. For a mix of some size, pass --bits."
        )
    check_writable(args.output, PLAN)
    if args.passages < 2:
        raise ValueError("--passages must be at least 2, not 1: one to search on and one to confirm on.")
    text = None if args.text is None else Text.read(args.text)

    from kvpack.measuring.mixes.space import SearchSpace
    from kvpack.measuring.tuning import Tuner

    source = open_checkpoint(args)
    plan = source.plan(source.dtype_name)
    space = SearchSpace(plan, methods)
    if args.bits is not None:
        space.size_of_bits(args.bits)
    _calibration(args, source, methods, log=False)
    search, held_out = _split(source, text, args.context, args.passages)
    steps = decode_steps(args.steps, len(search[0]), DEFAULT_STEPS)
    tasks, encode = args.tasks or TASKS, source.tokenizer.encode
    held_out_trials = trials_of(source, held_out, steps, tasks)
    # The seeds differ from those of the held-out trials, and so do the records.
    search_trials = [joint_trial(each, steps, encode, seed, tasks) for seed, each in enumerate(search, len(held_out))]

    work = Tuner.work(len(search_trials), len(held_out_trials), args.max_kl)
    with source.reading(prompts=len(search_trials) + len(held_out_trials)) as reader:
        calibration = _calibration(args, source, methods, log=True)
        with progress_bar("Tuning", work) as advance:
            tuner = Tuner(reader, space, calibration, advance)
            tuned = tuner.run(search_trials, held_out_trials, args.max_kl, args.bits)

    measured = {
        "model": args.model,
        "dtype": source.dtype_name,
        "text": args.text,
        "context": len(search[0]),
        "steps": steps,
        "search_passages": len(search),
        "held_out_passages": len(held_out),
        "max_kl": args.max_kl,
        "max_bits": args.bits,
        **_fields(tuned.chosen),
        **_kl_fields("search_kl_mean", tuned.search_kl),
        "confirmations": tuned.confirmations,
        "uniform": tuned.uniform and _fields(tuned.uniform),
    }
    write_plan_file(args.output, tuned.chosen.spec.name, plan.cache_shapes, measured, tuned.chosen.spec.statistics)
    if args.json:
        print_json({"output": args.output, **measured})
    else:
        _print_report(args, tuned, sorted({slot.layer for slot in space.slots}), measured)


def _calibration(
    args: argparse.Namespace, source: Subject, methods: list[KVCacheQuantMethodBase], log: bool
) -> tuple[LayerCalibration, ...]:
    """Loaded as for the candidate that takes the most of it. Formats ignore what they have no use for."""
    from kvpack.calibration import load_calibration

    method = max(methods, key=lambda entry: (entry.static_scale, entry.statistics))
    files = {"quantization_param_path": args.quantization_param_path, "calibration": args.calibration}
    return load_calibration(source.plan(CacheSpec(LayerFormat(method, method))), log=log, **files)


def _split(
    source: Subject, text: Text | None, context: int | None, most: int
) -> tuple[list[list[int]], list[list[int]]]:
    """The passages to search on, and other ones to confirm on."""
    if text is not None:
        passages = passages_for(source, text, context, most, least=2)
        return passages[::2], passages[1::2]
    search = passages_for(source, Text.for_searching(), context, most - most // 2)
    return search, passages_for(source, Text.held_out(), len(search[0]), most // 2)


def _fields(mix: Mix) -> dict[str, Any]:
    return {"kv_cache_dtype": mix.spec.name, "page_bits_per_value": mix.bits, **_kl_fields("kl_mean", mix.kl)}


def _kl_fields(name: str, kl: ByTask) -> dict[str, Any]:
    """As in `kvpack eval`, the plain name is the prose's."""
    return estimate_fields(name, kl.get("prose")) | {f"{name}_by_task": {task: kl[task].value for task in kl}}


def _print_report(args: argparse.Namespace, tuned: Tuned, layers: list[int], measured: dict[str, Any]) -> None:
    by_format: dict[tuple[str, str], list[int]] = {}
    for index in layers:
        entry = tuned.chosen.spec.for_layer(index)
        by_format.setdefault((entry.keys.name, entry.values.name), []).append(index)
    rows = [[", ".join(layer_ranges(indices)), *names] for names, indices in by_format.items()]
    print_table(["layers", "keys", "values"], rows, left=(0, 1, 2))
    print()

    chosen, uniform = tuned.chosen, tuned.uniform
    figures = [("tuned", "search", chosen.bits, tuned.search_kl), ("tuned", "held out", chosen.bits, chosen.kl)]
    if uniform is not None:
        figures.append((f"all {uniform.spec.name}", "held out", uniform.bits, uniform.kl))
    tasks = [task for task in TASKS if task in chosen.kl and task in tuned.search_kl]
    rows = [
        [name, text, f"{bits:.2f}", *(significant(kl[task].value) for task in tasks)]
        for name, text, bits, kl in figures
    ]
    print_table(["plan", "text", "bits in pages", *(f"KL on {task}" for task in tasks)], rows, left=(0, 1))
    print()
    print_text(
        f"Searched on {measured['search_passages']} and confirmed on {measured['held_out_passages']} other passages "
        f"of {measured['context']:,} tokens. KL is the mean, in nats per token."
    )
    if tuned.confirmations > 1:
        print_text(f"The held-out text turned down {tuned.confirmations - 1} smaller before this mix met the budget.")
    files = {"--kv-cache-dtype": args.output, "--calibration": args.calibration}
    files["--quantization-param-path"] = args.quantization_param_path
    flags = " ".join(f"{flag} {shlex.quote(path)}" for flag, path in files.items() if path is not None)
    print_text(f"Wrote {args.output}. Use it with:")
    print(printable(f"  {flags}"))  # on one line, to be pasted
