"""`kvpack tune`: the smallest mix of formats by layer that meets a quality budget."""

from __future__ import annotations

import argparse
import shlex
from typing import TYPE_CHECKING, Any

from kvpack.cli.calibration_options import add_calibration_arguments
from kvpack.cli.measuring import (
    add_measuring_arguments,
    decode_steps,
    estimate_fields,
    open_measured_model,
    passages_for,
    positive_number,
    significant,
)
from kvpack.cli.output import print_json, print_table, print_text, printable, progress_bar
from kvpack.evaluation.passages import Text
from kvpack.evaluation.space import SearchSpace
from kvpack.file_kinds import PLAN
from kvpack.files import check_writable
from kvpack.methods import CacheSpec, KVCacheQuantMethodBase, LayerFormat, get_kv_cache_quant_method, write_plan_file
from kvpack.methods.spec import layer_ranges

if TYPE_CHECKING:
    from kvpack.cache.config import LayerCalibration
    from kvpack.evaluation.tune import Mix, Tuned
    from kvpack.inference.loading import ModelSource

EXAMPLE = "kvpack tune HuggingFaceTB/SmolLM2-135M-Instruct --max-kl 0.005 --output plan.json"

DEFAULT_CANDIDATES = ("pack2", "pack3", "pack4", "pack8")
DEFAULT_STEPS = 384


def add_arguments(parser: argparse.ArgumentParser) -> None:
    budget = parser.add_mutually_exclusive_group(required=True)
    budget.add_argument("--max-kl", type=positive_number, metavar="X", help="the most mean KL, in nats per token")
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
    add_measuring_arguments(parser, passages=6, steps=DEFAULT_STEPS)
    add_calibration_arguments(parser)


def run(args: argparse.Namespace) -> None:
    methods = [get_kv_cache_quant_method(name) for name in args.kv_cache_dtype or DEFAULT_CANDIDATES]
    check_writable(args.output, PLAN)
    if args.passages < 2:
        raise ValueError("--passages must be at least 2, not 1: one to search on and one to confirm on.")
    text = None if args.text is None else Text.read(args.text)

    from kvpack.evaluation.tune import Tuner

    source = open_measured_model(args)
    plan = source.plan(source.dtype_name)
    space = SearchSpace(plan, methods)
    if args.bits is not None:
        space.size_of_bits(args.bits)
    _calibration(args, source, methods, log=False)
    search, held_out = _split(source, text, args.context, args.passages)
    steps = decode_steps(args.steps, len(search[0]), DEFAULT_STEPS)

    model = source.load()
    calibration = _calibration(args, source, methods, log=True)
    with progress_bar("Tuning", Tuner.work(len(search), len(held_out), args.max_kl)) as advance:
        tuned = Tuner(model, space, calibration, steps, advance).run(search, held_out, args.max_kl, args.bits)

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
        **estimate_fields("search_kl_mean", tuned.search_kl),
        "confirmations": tuned.confirmations,
        "uniform": tuned.uniform and _fields(tuned.uniform),
    }
    write_plan_file(args.output, tuned.chosen.spec.name, plan.cache_shapes, measured)
    if args.json:
        print_json({"output": args.output, **measured})
    else:
        _print_report(args, tuned, sorted(space.layers), measured)


def _calibration(
    args: argparse.Namespace, source: ModelSource, methods: list[KVCacheQuantMethodBase], log: bool
) -> tuple[LayerCalibration, ...]:
    """Loaded as for the candidate that takes the most of it. Formats ignore what they have no use for."""
    from kvpack.calibration import load_calibration

    method = max(methods, key=lambda entry: (entry.static_scale, entry.statistics))
    files = {"quantization_param_path": args.quantization_param_path, "calibration": args.calibration}
    return load_calibration(source.plan(CacheSpec(LayerFormat(method, method))), log=log, **files)


def _split(
    source: ModelSource, text: Text | None, context: int | None, most: int
) -> tuple[list[list[int]], list[list[int]]]:
    """The passages to search on, and other ones to confirm on."""
    if text is not None:
        passages = passages_for(source, text, context, most, least=2)
        return passages[::2], passages[1::2]
    search = passages_for(source, Text.for_searching(), context, most - most // 2)
    return search, passages_for(source, Text.held_out(), len(search[0]), most // 2)


def _fields(mix: Mix) -> dict[str, Any]:
    return {"kv_cache_dtype": mix.spec.name, "page_bits_per_value": mix.bits, **estimate_fields("kl_mean", mix.kl)}


def _print_report(args: argparse.Namespace, tuned: Tuned, layers: list[int], measured: dict[str, Any]) -> None:
    by_format: dict[tuple[str, str], list[int]] = {}
    for index in layers:
        entry = tuned.chosen.spec.for_layer(index)
        by_format.setdefault((entry.keys.name, entry.values.name), []).append(index)
    rows = [[*names, ", ".join(layer_ranges(indices))] for names, indices in sorted(by_format.items())]
    print_table(["keys", "values", "layers"], rows, left=(0, 1, 2))
    print()

    chosen, uniform = tuned.chosen, tuned.uniform
    figures = [("tuned", "search", chosen.bits, tuned.search_kl), ("tuned", "held out", chosen.bits, chosen.kl)]
    if uniform is not None:
        figures.append((f"all {uniform.spec.name}", "held out", uniform.bits, uniform.kl))
    rows = [
        [name, text, f"{bits:.2f}", significant(kl.value), f"{significant(kl.low)}-{significant(kl.high)}"]
        for name, text, bits, kl in figures
    ]
    print_table(["plan", "text", "bits in pages", "mean KL", "95% interval"], rows, left=(0, 1))
    print_text(
        f"\nSearched on {measured['search_passages']} and confirmed on {measured['held_out_passages']} other passages "
        f"of {measured['context']:,} tokens, with {measured['steps']} decode steps each."
    )
    if tuned.confirmations > 1:
        print_text(f"The held-out text turned down {tuned.confirmations - 1} smaller before this mix met the budget.")
    files = {"--kv-cache-dtype": args.output, "--calibration": args.calibration}
    files["--quantization-param-path"] = args.quantization_param_path
    flags = " ".join(f"{flag} {shlex.quote(path)}" for flag, path in files.items() if path is not None)
    print_text(f"Wrote {args.output}. Use it with:")
    print(printable(f"  {flags}"))  # on one line, to be pasted
