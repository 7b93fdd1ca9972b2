"""Decode attention in every format, beside torch and llama.cpp in the same run.

By default: 32 query heads and 8 KV heads of 128, at 4k and 32k tokens, against all six forms of llama.cpp.
With --grid: the worst ratio of each format over contexts, groups, head sizes and batches.
"""

import argparse
import itertools
from functools import partial

import ggml_peer
import torch
from llama_peer import FORMS

from kvpack.backends.isa import instruction_set, processor_name
from kvpack.bench.attention import Case, CaseResult, measure_case
from kvpack.cli.console.output import print_table
from kvpack.cli.timing.bench_tables import print_case
from kvpack.methods import LayerFormat, available_methods
from kvpack.plumbing.plotting import COLORS, figure

FORMATS = [LayerFormat(method, method) for method in available_methods() if method.kernel_format and method.bits <= 16]
# 4 bits on average over 8 KV heads, spread as a measured mix spreads them: most to a few heads' keys.
UNEVEN = LayerFormat.parse("pack8+6+5+5+4+4+3+3/pack4+4+4+3+3+3+3+2")
CONTEXTS, GROUPS, HEAD_SIZES, BATCHES = (512, 4096, 32768), (1, 3, 4, 8), (64, 128, 256), (1, 8)
# Few KV heads give torch's form and ours the least work per call, so fixed costs weigh most.
GRID_KV_HEADS = 2
# Flash attention over a quantized cache is several times slower than the other forms, and would only take time.
FAST_FORMS = [(name, flash) for name, flash in FORMS if name == "f16" or not flash]
PLOTTED = ("pack4", "pack8", "fp8_e4m3", "bfloat16", "torch bfloat16", "llama.cpp q8_0", "llama.cpp q4_0")


def measure(case: Case, formats: list[LayerFormat], forms: list[tuple[str, bool]], rounds: int) -> CaseResult:
    peers = partial(ggml_peer.peers, forms=forms)
    return measure_case(case, formats, torch.bfloat16, torch.device("cpu"), rounds, peers)


def grid(formats: list[LayerFormat], threads: int, rounds: int, contexts: list[int], batches: list[int]) -> None:
    speedups: dict[str, list[tuple[float, str]]] = {layer_format.name: [] for layer_format in formats}
    for context, group, head_dim, batch in itertools.product(contexts, GROUPS, HEAD_SIZES, batches):
        case = Case(group * GRID_KV_HEADS, GRID_KV_HEADS, head_dim, context, batch, threads)
        result = measure(case, formats, FAST_FORMS, rounds)
        where = f"{case.shape}, {context:,} tokens, batch {batch}, against {result.fastest_peer}"
        print(where, *(f"{timing.speedup:.2f}" for timing in result.formats), flush=True)
        for timing in result.formats:
            speedups[timing.name].append((timing.speedup, where))
    rows = []
    for name, found in speedups.items():
        found.sort()
        slower = sum(speedup < 1 for speedup, _ in found)
        rows.append([name, f"{found[len(found) // 2][0]:.2f}x", f"{slower}", f"{found[0][0]:.2f}x", found[0][1]])
    print_table(["format", "median", "cases slower", "worst", "where"], rows, left=(0, 4))


def plot(path: str, result: CaseResult) -> None:
    fastest_llama = min((t for t in result.peers if t.backend == "ggml"), key=lambda timing: timing.ms_per_layer)
    timings = [
        t for t in result.formats + result.peers if t.name in (*PLOTTED, fastest_llama.name, result.fastest_peer)
    ]
    timings.sort(key=lambda timing: timing.speedup)
    ours = [timing in result.formats for timing in timings]
    labels = [
        f"{'kvpack ' * mine}{t.name} ({t.bits_per_value:.1f} bits)" for t, mine in zip(timings, ours, strict=True)
    ]
    with figure(path) as (axes,):
        bars = axes.barh(labels, [t.speedup for t in timings], color=[COLORS[0 if mine else 1] for mine in ours])
        axes.bar_label(bars, fmt="{:.2f}x", padding=2)
        axes.margins(x=0.15)
        axes.grid(False, axis="y")
        axes.set_xlabel("Speed, as a multiple of the fastest peer's")
        case = result.case
        axes.figure.suptitle(
            f"Decode attention over {case.context:,} tokens, heads {case.shape}\n"
            f"{processor_name()}, {instruction_set()} kernels, {case.threads} threads"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--grid", action="store_true")
    parser.add_argument("--context", type=int, action="append")
    parser.add_argument("--batch", type=int, action="append", help="with --grid")
    parser.add_argument("--format", type=LayerFormat.parse, action="append")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--plot", metavar="FILE", help="draw the last context")
    args = parser.parse_args()
    print(f"{processor_name()}, {instruction_set()} kernels, torch {torch.__version__}")
    if args.grid:
        return grid(
            args.format or FORMATS,
            args.threads,
            args.rounds,
            args.context or list(CONTEXTS),
            args.batch or list(BATCHES),
        )
    for context in args.context or CONTEXTS[1:]:
        case = Case(32, 8, 128, context, 1, args.threads)
        print_case(result := measure(case, args.format or [*FORMATS, UNEVEN], FORMS, args.rounds))
    if args.plot:
        plot(args.plot, result)


if __name__ == "__main__":
    main()
