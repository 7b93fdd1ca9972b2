"""`kvpack doctor`: checks and times this machine's kernels. It needs no checkout and no network."""

from __future__ import annotations

import argparse
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict
from itertools import chain
from typing import TYPE_CHECKING, Any

from kvpack.cli.console.output import print_json, print_text
from kvpack.cli.options.arguments import token_count
from kvpack.cli.timing.bench_tables import print_case, print_machine, print_model, print_steps
from kvpack.methods import LayerFormat, available_methods
from kvpack.plumbing.extras import MissingExtra, require_transformers
from kvpack.plumbing.file_kinds import FileKind, json_kind, text_kind
from kvpack.plumbing.files import atomic_path, check_writable
from kvpack.plumbing.notices import progress_bar

if TYPE_CHECKING:
    import torch

EXAMPLE = "kvpack doctor --output report.txt"

TITLE, REPORT_VERSION = "kvpack doctor, report version", 1
_KINDS = (text_kind("", TITLE), json_kind("", "report_version", "checks"))
REPORT = FileKind("a report of `kvpack doctor`", lambda path: any(kind.recognizes(path) for kind in _KINDS))
DEFAULT_FORMATS = ("pack4", "mix4", "int8", "fp8_e4m3")
SHORT_CONTEXT, STEP_CONTEXT, ROUNDS, LARGEST_BATCH = 512, 8192, 5, 16
FAILED = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--kv-cache-dtype",
        action="append",
        metavar="FORMAT",
        help=f"repeat for several, or say 'all' (default: {', '.join(DEFAULT_FORMATS)})",
    )
    parser.add_argument("--device", default="auto", help="a torch device (default: a GPU if there is one)")
    parser.add_argument("--context", type=token_count, help="the longest to time (default: 4096, and on a GPU 32768)")
    parser.add_argument("--checks-only", action="store_true", help="leave out the benchmarks")
    parser.add_argument("--json", action="store_true", help="print the report as JSON, at the end")
    parser.add_argument("--output", metavar="FILE", help="also write the report here, anew after each part")


class Report:
    """Each part is printed and saved when it is done, so that a crash or a time limit loses only the rest."""

    def __init__(self, as_json: bool, path: str | None) -> None:
        self.as_json, self.path, self.text = as_json, path, ""
        self.data: dict[str, Any] = {"report_version": REPORT_VERSION, "machine": {}, "checks": [], "attention": []}
        self.data |= {"steps": [], "model": None, "problems": [], "notes": [], "finished": False}

    @contextmanager
    def part(self) -> Iterator[None]:
        with redirect_stdout(io.StringIO()) as printed:
            yield
        self.text += printed.getvalue()
        if not self.as_json:
            print(printed.getvalue(), end="", flush=True)
        if self.path:
            with atomic_path(self.path, REPORT) as temporary, open(temporary, "w") as file, redirect_stdout(file):
                print_json(self.data) if self.as_json else print(self.text, end="")

    def say(self, kind: str, text: str) -> None:
        with self.part():
            self.data[kind].append(text)
            print_text(f"\n{text}")


def run(args: argparse.Namespace) -> int:
    names = args.kv_cache_dtype or DEFAULT_FORMATS
    if "all" in (name.strip().lower() for name in names):
        names = [*(method.name for method in available_methods()), "mix4"]
    formats = list(dict.fromkeys(map(LayerFormat.parse, names)))
    if args.output:
        check_writable(args.output, REPORT)

    from kvpack.backends.faults import is_cuda_fault
    from kvpack.backends.torch_names import choose_device, named_dtype
    from kvpack.bench.doctor import start_anew
    from kvpack.bench.machine import describe_machine, half_dtype

    device, report = choose_device(args.device), Report(args.json, args.output)
    dtype = named_dtype("float32" if device.type == "cpu" else half_dtype(device))
    context = args.context or (32768 if device.type == "cuda" else 4096)
    with report.part():
        machine, compilers = describe_machine(device), start_anew(device)
        report.data["machine"] = machine | compilers
        print(f"{TITLE} {REPORT_VERSION}, kvpack {machine['kvpack']}")
        print_machine(machine)
        if compilers:
            print_text(", ".join(f"{name} {fact or 'absent'}" for name, fact in compilers.items()))

    # A mix has no widths without a real model, and a list of widths fits only some models.
    timed = [each for each in formats if not (each.needs_measuring or each.keys.head_bits or each.values.head_bits)]
    parts: dict[str, Callable[[], None]] = {"The checks": lambda: _check(report, formats, dtype, device)}
    if timed and not args.checks_only:
        parts["The steps that write"] = lambda: _time_steps(report, timed[0], context, dtype, device)
        parts["The attention benchmark"] = lambda: _time_attention(report, timed, context, dtype, device)
        parts["The whole model"] = lambda: _time_model(report, timed[0].name, context, dtype, device)
    for name, part in parts.items():
        try:
            part()
        except (MissingExtra, MemoryError) as obstacle:
            report.say("notes", f"{name} was left out: {obstacle}")
        except BrokenPipeError:
            raise
        except Exception as error:  # whatever goes wrong is what the report is for
            report.say("problems", f"{name} stopped with {type(error).__name__}: {error}")
            if is_cuda_fault(error):
                break

    problems = report.data["problems"]
    with report.part():
        report.data["finished"] = True
        print_text(
            f"\n{len(problems)} problem{'s' * (len(problems) > 1)} found." if problems else "\nNo problem found."
        )
    if args.json:
        print_json(report.data)
    return FAILED if problems else 0


def _check(report: Report, formats: list[LayerFormat], dtype: torch.dtype, device: torch.device) -> None:
    from kvpack.bench.doctor import check_format

    with report.part():
        print_text("\nAgainst the torch reference. On a GPU, each line may take a minute to compile.")
    for each in chain.from_iterable(check_format(layer_format, dtype, device) for layer_format in formats):
        figures = "" if each.error is None else f", off by {each.error:.3%}"
        figures += "" if each.ms is None else f", {each.ms:.3f} ms"
        status = "passed, used" if each.status == "used" else each.status
        line = f"{each.format}, {each.call}, {each.kernels} kernels: {status}{figures}"
        line += f": {each.reason}." if each.reason else ""
        with report.part():
            report.data["checks"].append(asdict(each))
            if each.reason:
                report.data["problems" if each.status == "failed" else "notes"].append(line)
            print_text(line)


def _time_steps(report: Report, layer: LayerFormat, longest: int, dtype: torch.dtype, device: torch.device) -> None:
    from kvpack.bench.doctor import decoding_kernels
    from kvpack.bench.steps import measure_steps

    subject, kernels = decoding_kernels(layer, dtype, device)
    with progress_bar("Timing steps", 1):
        timings = [
            timing
            for batch in ((1, LARGEST_BATCH, 128) if device.type == "cuda" else (1,))
            for timing in measure_steps(subject, kernels, batch, min(longest, STEP_CONTEXT), ROUNDS, device)
        ]
    with report.part():
        report.data["steps"] = [asdict(timing) for timing in timings]
        print_steps(layer.name, timings)


def _time_attention(
    report: Report, formats: list[LayerFormat], longest: int, dtype: torch.dtype, device: torch.device
) -> None:
    import torch

    from kvpack.bench.attention import Case, check_case, measure_case
    from kvpack.bench.gpu import gpu_peers

    def fitting(context: int, batch: int) -> Case:
        case = Case(32, 8, 128, context, batch, torch.get_num_threads())
        try:
            check_case(case, formats, device)
        except ValueError as error:
            if batch == 1:
                raise MemoryError(str(error)) from error
            return fitting(context, batch // 2)
        return case

    on_gpu = device.type == "cuda"
    for context in sorted({min(SHORT_CONTEXT, longest), longest}) if on_gpu else [longest]:
        case = fitting(context, LARGEST_BATCH if on_gpu else 1)
        with progress_bar("Timing attention", 1):
            result = measure_case(case, formats, dtype, device, ROUNDS, *[gpu_peers] * on_gpu)
        with report.part():
            report.data["attention"].append(asdict(result))
            print_case(result)


def _time_model(report: Report, name: str, longest: int, dtype: torch.dtype, device: torch.device) -> None:
    require_transformers()
    import torch

    from kvpack.bench.model import STEPS_PER_TURN, measure_model
    from kvpack.bench.random_model import SHAPES, random_checkpoint
    from kvpack.bench.runner import Setup

    shape, contexts = SHAPES.get(device.type, SHAPES["cpu"]), sorted({min(SHORT_CONTEXT, longest), longest})
    with random_checkpoint(shape, dtype, longest + (ROUNDS + 1) * STEPS_PER_TURN) as folder:
        setup = Setup(folder, dtype, device, torch.get_num_threads(), beams=1, chunk_tokens=None)
        with progress_bar("Timing a whole model", 1):
            timings = measure_model(setup, [name], contexts, ROUNDS, lambda turns: None)
    with report.part():
        report.data["model"] = {"shape": shape._asdict(), "caches": [asdict(timing) for timing in timings]}
        print_text(f"\nA random Llama of {shape}")
        print_model(timings)
