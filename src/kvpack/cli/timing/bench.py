"""`kvpack bench`: decode attention beside torch's or, given a model, the whole model beside the stock cache."""

from __future__ import annotations

import argparse
import itertools
import re
from collections.abc import Callable
from dataclasses import asdict

from kvpack.cli.console.output import print_json, print_text, progress_bar
from kvpack.cli.options.arguments import positive_int, thread_count, token_count
from kvpack.cli.timing.bench_tables import print_break_even, print_case, print_machine, print_model
from kvpack.methods import LayerFormat, available_methods
from kvpack.planning import is_fit

EXAMPLE = "kvpack bench --kv-cache-dtype pack4 --kv-cache-dtype fp8 --context 4096,32768 --plot speed.png"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def numbers(flag: str, meaning: str, each: Callable[[str], int] = positive_int) -> None:
        parser.add_argument(flag, type=_list_of(each), action="extend", metavar="N[,N]", help=meaning)

    parser.add_argument(
        "model", nargs="?", metavar="MODEL", help="a hub name or a folder; without one, attention alone"
    )
    parser.add_argument(
        "--kv-cache-dtype",
        action="append",
        metavar="FORMAT",
        help="repeat for several, or say 'all'; with a model, also 'fit' "
        "(default: bfloat16, pack8 and pack4; with a model, pack4)",
    )
    numbers(
        "--context",
        "tokens in the cache (default: 4096,32768, and on a GPU also 256,1024; with a model, 64,8000 where they fit)",
        token_count,
    )
    numbers("--threads", "CPU threads (default: torch's choice)", thread_count)
    parser.add_argument("--dtype", default="auto", help="of the model, or of the queries (default: auto, or bfloat16)")
    parser.add_argument("--device", default="cpu", help="a torch device (default: cpu)")
    parser.add_argument("--rounds", type=positive_int, default=9, help="turns that each candidate takes (default: 9)")
    parser.add_argument(
        "--shape",
        type=_shape,
        action="append",
        metavar="Q/KVxD",
        help="without a model: query heads, KV heads and head size; repeat for several (default: 32/8x128)",
    )
    numbers("--batch", "without a model: sequences (default: 1)")
    parser.add_argument("--beams", type=positive_int, help="with a model: decode this many beams, reordered each step")
    parser.add_argument(
        "--chunk", type=positive_int, help="with a model: read the prompt in chunks of this many tokens"
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--plot", metavar="FILE", help="draw the results")


def run(args: argparse.Namespace) -> None:
    for flag in ("shape", "batch") if args.model else ("beams", "chunk"):
        if getattr(args, flag):
            raise ValueError(f"--{flag} applies only {'without' if args.model else 'with'} a MODEL.")
    if args.plot:
        from kvpack.plumbing.plotting import check_plot_path

        check_plot_path(args.plot)
    _bench_model(args) if args.model else _bench_attention(args)


def _bench_attention(args: argparse.Namespace) -> None:
    if any(map(is_fit, args.kv_cache_dtype or ())):
        raise ValueError("--kv-cache-dtype fit needs a MODEL to fit. Name one, or a format such as pack4.")
    parsed = map(LayerFormat.parse, _format_names(args, ["bfloat16", "pack8", "pack4"]))
    formats = list({layer_format.name: layer_format for layer_format in parsed}.values())

    import torch

    from kvpack.backends.torch_names import choose_device, named_dtype
    from kvpack.bench.attention import Case, check_case, measure_case
    from kvpack.bench.gpu import break_even, gpu_peers
    from kvpack.bench.machine import describe_machine, half_dtype
    from kvpack.bench.plots import plot_attention

    device = choose_device(args.device)
    on_gpu = device.type == "cuda"
    dtype = named_dtype(args.dtype if args.dtype != "auto" else half_dtype(device) if on_gpu else "bfloat16")
    peers = {"other_peers": gpu_peers} if on_gpu else {}
    grid = itertools.product(
        args.shape or [(32, 8, 128)],
        args.batch or [1],
        args.threads or [torch.get_num_threads()],
        args.context or ([256, 1024, 4096, 32768] if on_gpu else [4096, 32768]),
    )
    cases = [Case(q, kv, width, context, batch, threads) for (q, kv, width), batch, threads, context in grid]
    for case in cases:
        check_case(case, formats, device)
    machine, results = describe_machine(device), []
    with progress_bar("Timing", len(cases)) as advance:
        for case in cases:
            results.append(measure_case(case, formats, dtype, device, args.rounds, **peers))
            advance(1)
    crossings = break_even(results) if on_gpu else []
    if args.json:
        report = {"machine": machine, "cases": [asdict(result) for result in results]}
        print_json(report | ({"break_even": [asdict(each) for each in crossings]} if on_gpu else {}))
    else:
        print_machine(machine)
        for result in results:
            print_case(result)
        if crossings:
            print_break_even(crossings)
    if args.plot:
        plot_attention(args.plot, results, machine["device"])


def _bench_model(args: argparse.Namespace) -> None:
    if len(args.threads or []) > 1:
        raise ValueError(f"With a MODEL, --threads takes one number, not {args.threads}.")

    import torch

    from kvpack.bench.machine import describe_machine
    from kvpack.bench.model import MOST_PROMPT_ROUNDS, STEPS_PER_TURN, measure_model
    from kvpack.bench.plots import plot_model
    from kvpack.bench.runner import Setup
    from kvpack.inference.loading import open_model

    asked_threads = args.threads[0] if args.threads else None
    source = open_model(args.model, dtype=args.dtype, device=args.device, threads=asked_threads, tokenizer=False)
    positions, dtype_name = source.positions or 2**31, source.dtype_name
    room = positions - args.rounds * STEPS_PER_TURN - 1
    contexts = sorted(set(args.context or [max(min(context, room), 1) for context in (64, 8000)]))
    if max(contexts) > room:
        raise ValueError(
            f"--context {max(contexts)} leaves no room to decode {args.rounds} rounds: the model has {positions} "
            f"positions. Use at most {max(room, 1)}, or fewer rounds."
        )
    needs = {"context": max(contexts) + args.rounds * STEPS_PER_TURN + 1, "batch": args.beams}
    plans = [source.plan(name, log=True, **needs) for name in _format_names(args, ["pack4"])]
    formats = list(dict.fromkeys(each.kv_cache_dtype for each in plans))
    threads = torch.get_num_threads()
    setup = Setup(args.model, source.dtype, source.device, threads, args.beams or 1, args.chunk)
    turns = args.rounds + min(args.rounds, MOST_PROMPT_ROUNDS)
    with progress_bar("Timing", len(contexts) * (len(formats) + 1) * turns) as advance:
        timings = measure_model(setup, formats, contexts, args.rounds, advance)
    machine = describe_machine(source.device)
    if args.json:
        run = {"model": args.model, "dtype": dtype_name, "threads": threads, "beams": setup.beams, "chunk": args.chunk}
        print_json({"machine": machine, **run, "caches": [asdict(timing) for timing in timings]})
    else:
        print_machine(machine)
        print_text(f"\n{args.model} in {dtype_name}, {threads} threads, {setup.beams} beam{'s' * (setup.beams > 1)}")
        print_model(timings)
    if args.plot:
        plot_model(args.plot, timings, args.model)


def _format_names(args: argparse.Namespace, default: list[str]) -> list[str]:
    names = args.kv_cache_dtype or default
    if "all" in (name.strip().lower() for name in names):
        return [method.name for method in available_methods()]
    return names


def _list_of(each: Callable[[str], int]) -> Callable[[str], list[int]]:
    return lambda text: [each(word) for word in text.split(",")]


def _shape(text: str) -> tuple[int, ...]:
    match = re.fullmatch(r"(\d{1,5})/(\d{1,5})x(\d{1,5})", "".join(text.lower().split()))
    shape = tuple(map(int, match.groups())) if match else (0, 0, 0)
    if not all(shape) or shape[0] % shape[1]:
        raise argparse.ArgumentTypeError(
            f"expected query heads / KV heads x head size, with whole groups, such as 32/8x128, not {text!r}"
        )
    return shape
