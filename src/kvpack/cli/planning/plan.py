"""`kvpack plan`: the decision, its reasons, and what each format would cost."""

import argparse
import os
import re
import shlex
from dataclasses import asdict

from kvpack.cli.console.output import format_bytes, print_json, print_table, print_text
from kvpack.cli.options.arguments import positive_int, token_count
from kvpack.planning import Plan, plan
from kvpack.planning.comparison import Comparison, FormatRow
from kvpack.planning.engines import ENGINES
from kvpack.planning.hardware.devices import describe_devices
from kvpack.planning.planner import MAX_MEMORY
from kvpack.planning.quality import MEASURED_ON
from kvpack.planning.room import USABLE_SHARE
from kvpack.plumbing.text import one_line, quoted

EXAMPLE = "kvpack plan Qwen/Qwen3-8B --devices 4090 --context 32k --batch 4 --engine vllm"

SCOPE = "This judges the cache alone: whether the weights' format runs on these devices is not checked."
_PLAN_OPTIONS = (
    *("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"),
    *("without", "dtype", "revision", "context", "batch", "memory", "weights"),
)
_UNITS = {"": 2**30, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}


def memory_size(text: str) -> int:
    """Cards are sold in binary gigabytes, so GB means GiB."""
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]{1,9})?)\s*(?:([kmgt])(?:i?b|i)?|(b))?", text.strip().lower())
    size = int(float(match[1]) * (1 if match[3] else _UNITS[match[2] or ""])) if match else 0
    if match and not (match[2] or match[3]) and size > 2**44:
        raise argparse.ArgumentTypeError(f"a bare number is in GiB; give {quoted(text)} a unit, such as B or MiB")
    if not 0 < size <= MAX_MEMORY:
        raise argparse.ArgumentTypeError(f"expected a size such as 24GB or 512MiB, up to 1024TiB, not {quoted(text)}")
    return size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub name, a folder, a config.json or a GGUF")
    add("--devices", help="the visible devices in order, such as 2xV100,T4 or sm_90 or M3 or cpu (default: detect)")
    add("--kv-cache-dtype", default="auto", metavar="FORMAT", help="auto (default), fit, a format, or a plan file")
    add("--engine", metavar="NAME", help="transformers (default), vllm, sglang, or llama.cpp (default for a GGUF)")
    for kind, meaning in (
        ("tensor", "devices that share each layer's heads; with any size, only the first devices take part"),
        ("pipeline", "stages that the layers are split into"),
        ("data", "copies of the model"),
    ):
        add(f"--{kind}-parallel-size", type=positive_int, metavar="N", help=meaning)
    add("--without", action="append", metavar="LIBRARY", help="a library that the engine lacks, such as flashinfer")
    add("--dtype", default="auto", help="what the model runs in: auto (default), float16, bfloat16 or float32")
    add("--revision", help="a branch, tag or commit of a hub model")
    add("--context", type=token_count, metavar="N", help="tokens in a sequence, such as 32k (default: up to 8192)")
    add("--batch", type=token_count, metavar="N", help="sequences at a time (default: 1)")
    add("--memory", type=memory_size, metavar="SIZE", help="of each device, such as 24GB (default: the card's own)")
    add("--weights", type=memory_size, metavar="SIZE", help="of all the weights, such as 140GB (default: their files')")
    add("--json", action="store_true", help="print JSON, which --kv-cache-dtype also accepts as a plan file")


def run(args: argparse.Namespace) -> None:
    options = {name: getattr(args, name) for name in _PLAN_OPTIONS}
    decided = plan(args.model, args.devices, args.kv_cache_dtype, args.engine, compare=True, **options)
    comparison, better = decided.comparison, decided.recommended
    assert comparison is not None
    if args.json:
        commands = {"command": command_line(decided) or (better and command_line(better))}
        commands["recommended_command"] = command_line(better or decided) if _recommends(decided, args) else None
        print_json(decided.to_dict() | asdict(comparison) | commands | {"obstacle": decided.obstacle, "scope": SCOPE})
        return
    _print_decision(decided)
    if _recommends(decided, args):
        print_text(f"{comparison.recommended}, the most faithful format that fits {comparison.request}", "Advice    ")
    _print_reasons(decided)
    _print_commands(decided)
    _print_comparison(decided, comparison)


def _recommends(decided: Plan, args: argparse.Namespace) -> bool:
    return bool((args.context or args.batch) and decided.comparison and decided.comparison.recommended)


def command_line(decided: Plan) -> str | None:
    """To paste into a shell. None if it is known not to start."""
    variables = [f"{name}={shell_word(value)}" for name, value in decided.environment.items()]
    return None if decided.obstacle else " ".join([*variables, *map(shell_word, decided.command)])


def shell_word(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    # Control characters must reach the program, but not the terminal.
    escaped = (chr(byte) if 32 <= byte < 127 and byte not in b"\\'" else f"\\x{byte:02x}" for byte in os.fsencode(word))
    return f"$'{''.join(escaped)}'"


def _print_decision(decided: Plan) -> None:
    sizes = (decided.tensor_parallel_size, decided.pipeline_parallel_size, decided.data_parallel_size)
    split = [f"{kind} parallel {n}" for kind, n in zip(("tensor", "pipeline", "data"), sizes, strict=True) if n > 1]
    origin = " (from the checkpoint)" if decided.cache_dtype_from_checkpoint else ""
    print_text(f"{one_line(decided.checkpoint.name)} in {decided.model_dtype}", "Model     ")
    print_text("; ".join([describe_devices(decided.devices), *split]), "Devices   ")
    print_text(f"{decided.kv_cache_dtype}{origin}", "KV cache  ")
    print_text(f"{decided.backend}, in {ENGINES[decided.engine].title} {decided.engine_version}", "Backend   ")


def _print_reasons(decided: Plan) -> None:
    print("\nReasons")
    for reason in decided.reasons:
        if reason not in decided.warnings:  # those have just gone to stderr
            print_text(reason, "  - ")
    if decided.rejected:
        print("Rejected")
    for why in dict.fromkeys(decided.rejected.values()):
        print_text(f"{', '.join(name for name, other in decided.rejected.items() if other == why)}: {why}", "  - ")


def _print_commands(decided: Plan) -> None:
    """A command stays on one line, so that it can be pasted."""
    if line := command_line(decided):
        print(f"Run\n  {line}")
    else:
        print_text(f"There is no command for {decided.kv_cache_dtype}: {decided.obstacle}.")
    if (better := decided.recommended) and (line := command_line(better)):
        print(f"Run with {better.kv_cache_dtype}\n  {line}")
    print()


def _print_comparison(decided: Plan, comparison: Comparison) -> None:
    headers = ["  format", "quality", "backend", "B/token", "size", "max batch", "max tokens"]
    rows = [
        [
            ("* " if row.kv_cache_dtype == decided.kv_cache_dtype else "  ") + _clipped(row.kv_cache_dtype),
            row.quality or "-",
            row.backend,
            f"{row.bytes_per_token:,.0f}",
            format_bytes(row.cache_bytes),
            _fitting(row, row.sequences_that_fit),
            _fitting(row, row.tokens_that_fit),
        ]
        for row in comparison.formats
    ]
    print(f"For {comparison.request}")
    print_table(headers, rows, left=(0, 1, 2))
    weights = comparison.weights
    taken = "weights of unknown size, counted as none"
    if weights:
        taken = f"{format_bytes(weights.size)} of weights{' (estimated from the config)' if weights.estimated else ''}"
    if comparison.memory_bytes is None:
        print_text(f"Pass --memory to see what fits beside {taken}.")
    else:
        replica = " for each replica" if decided.data_parallel_size > 1 else ""
        print_text(f"Room{replica}: {USABLE_SHARE:.0%} of {format_bytes(comparison.memory_bytes)}, less {taken}.")
    print_text(f"Quality was measured on {MEASURED_ON}; `kvpack eval` measures this model.")
    if decided.engine != "kvpack":
        print_text("The engine reserves a fixed share of memory: a smaller format holds more tokens, but frees none.")
    print_text(SCOPE)


def _fitting(row: FormatRow, count: int | None) -> str:
    return "?" if row.fits is None else "no limit" if count is None else f"{count:,}"


def _clipped(name: str) -> str:
    return name if len(name) <= 16 else f"{name[:13]}..."
