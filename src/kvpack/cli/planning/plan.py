"""`kvpack plan`: whether a job fits, the command that runs it, and what each format would cost."""

import argparse
import os
import re
import shlex
import sys
from dataclasses import asdict

from kvpack.cli.console.output import format_bytes, print_json, print_table, print_text
from kvpack.cli.options.arguments import positive_int, token_count
from kvpack.planning import Plan, is_gguf, plan
from kvpack.planning.comparison import FormatRow
from kvpack.planning.engines import ENGINES
from kvpack.planning.planner import MAX_MEMORY
from kvpack.planning.quality import MEASURED_ON
from kvpack.plumbing.notices import logger
from kvpack.plumbing.text import one_line, quoted

EXAMPLE = "kvpack plan Qwen/Qwen3-8B --devices 4090 --context 32k --batch 4 --engine vllm"

SCOPE = "This judges the cache alone: whether the weights' format runs on these devices is not checked."
_PLAN_OPTIONS = (
    *("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"),
    *("without", "dtype", "revision", "context", "batch", "memory", "memory_share", "weights"),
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
    add("--engine", metavar="NAME", help="kvpack (default), transformers, vllm, sglang or llama.cpp (for a GGUF)")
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
    share = ("--memory-share", "--gpu-memory-utilization", "--mem-fraction-static")
    add(*share, type=float, metavar="X", help="of each device that the engine may take (default: the engine's own)")
    add("--weights", type=memory_size, metavar="SIZE", help="of all the weights, such as 140GB (default: their files')")
    add("--explain", action="store_true", help="also print the reasons, and the candidates that lost")
    add("--json", action="store_true", help="print JSON, which --kv-cache-dtype also accepts as a plan file")


def run(args: argparse.Namespace) -> None:
    options = {name: getattr(args, name) for name in _PLAN_OPTIONS}
    # Many users mean a server.
    engine = args.engine or ("transformers" if (args.batch or 1) > 1 and not is_gguf(args.model) else None)
    decided = plan(args.model, args.devices, args.kv_cache_dtype, engine, compare=True, log=args.json, **options)
    comparison, better = decided.comparison, decided.recommended
    assert comparison is not None and decided.verdict is not None
    if args.json:
        recommends = (args.context or args.batch) and comparison.recommended
        commands = {"command": command_line(decided) or (better and command_line(better))}
        commands["recommended_command"] = command_line(better or decided) if recommends else None
        answer = {"verdict": decided.verdict, "obstacle": decided.obstacle, "needs": decided.needs, "scope": SCOPE}
        print_json(decided.to_dict() | asdict(comparison) | commands | answer)
        return
    shown = better if better and (decided.obstacle or not comparison.row(decided.kv_cache_dtype).fits) else decided
    print_text(decided.verdict)
    if not decided.verdict.startswith("No") and (line := command_line(shown)):
        print(f"\n  {line}\n")  # on one line, so that it can be pasted
    if shown.needs:
        print_text(shown.needs)
    if engine != args.engine and shown.backend != "cpu":
        print_text("That is transformers' server. For many users on GPUs, plan with --engine vllm or --engine sglang.")
    _print_comparison(shown)
    if args.explain:
        _print_reasons(decided, shown)
    sys.stdout.flush()
    if decided.checkpoint_directive in decided.rejected:
        logger.info("%s", decided.reasons[0])
    for warning in dict.fromkeys([*decided.warnings, *shown.warnings]):
        if warning[1:] not in decided.verdict:
            logger.warning("%s", warning)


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


def _print_reasons(decided: Plan, shown: Plan) -> None:
    title = f"{ENGINES[decided.engine].title} {decided.engine_version}"
    print_text(f"\n{one_line(decided.checkpoint.name)} runs in {decided.model_dtype}, in {title}.\nReasons")
    for reason in dict.fromkeys([decided.reasons[0], *shown.reasons, SCOPE]):
        if reason not in shown.warnings:
            print_text(reason, "  - ")
    if shown.rejected:
        print("Rejected")
    for why in dict.fromkeys(shown.rejected.values()):
        print_text(f"{', '.join(name for name, other in shown.rejected.items() if other == why)}: {why}", "  - ")


def _print_comparison(shown: Plan) -> None:
    comparison = shown.comparison
    assert comparison is not None
    rows = [
        [
            ("* " if row.kv_cache_dtype == shown.kv_cache_dtype else "  ") + _clipped(row.kv_cache_dtype),
            row.quality or "-",
            row.backend,
            format_bytes(row.cache_bytes),
            _fitting(row, row.sequences_that_fit),
            _fitting(row, row.tokens_that_fit),
        ]
        for row in comparison.formats
    ]
    print_table(["  format", "quality", "backend", "size", "max batch", "max tokens"], rows, left=(0, 1, 2))
    weights, cost = comparison.weights, comparison.measuring
    if weights and comparison.memory_bytes and comparison.free_bytes is not None:
        print_text(
            f"The cache has {format_bytes(comparison.free_bytes)} of {format_bytes(comparison.memory_bytes)}, beside "
            f"{format_bytes(weights.size)} of weights{' (counted from the config)' * weights.estimated}. "
            "The rest is the engine's: see --memory-share."
        )
    print_text(f"Quality was measured on {MEASURED_ON}; `kvpack eval` measures this model.")
    if cost and any(row.kv_cache_dtype == "mix4" for row in comparison.formats):
        memory = f" and {format_bytes(cost.memory_bytes)}" if cost.memory_bytes else ""
        print_text(
            f"A mix is measured once, in about {cost.processor_seconds // 60 + 1:,} minutes of one CPU core{memory}."
        )


def _fitting(row: FormatRow, count: int | None) -> str:
    return "?" if row.fits is None else "no limit" if count is None else f"{count:,}"


def _clipped(name: str) -> str:
    return name if len(name) <= 16 else f"{name[:13]}..."
