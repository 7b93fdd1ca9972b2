"""`kvpack plan`: the decision, its reasons, and what each format would cost."""

import argparse
import os
import re
import shlex
import shutil
import sys
import textwrap
from dataclasses import asdict

from kvpack.cli.arguments import positive_int
from kvpack.cli.output import format_bytes, print_json, print_table, printable
from kvpack.methods import CacheSpec, is_auto
from kvpack.notices import logger
from kvpack.planning import Plan
from kvpack.planning.capacity import USABLE_SHARE
from kvpack.planning.comparison import Comparison, FormatRow, compare_formats
from kvpack.planning.devices import describe_devices
from kvpack.planning.planner import conclude, gather
from kvpack.text import one_line, quoted

EXAMPLE = "kvpack plan Qwen/Qwen3-8B --devices 2xV100,T4 --tensor-parallel-size 2 --engine vllm"

SCOPE = "This judges the cache alone: whether the weights' format runs on these devices is not checked."
MAX_TOKENS = 2**32
_UNITS = {"": 2**30, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}


def memory_size(text: str) -> int:
    """Cards are sold in binary gigabytes, so GB means GiB."""
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]{1,9})?)\s*(?:([kmgt])(?:i?b|i)?|(b))?", text.strip().lower())
    size = int(float(match[1]) * (1 if match[3] else _UNITS[match[2] or ""])) if match else 0
    if match and not (match[2] or match[3]) and size > 2**44:
        raise argparse.ArgumentTypeError(f"a bare number is in GiB; give {quoted(text)} a unit, such as B or MiB")
    if not 0 < size <= 2**50:
        raise argparse.ArgumentTypeError(f"expected a size such as 24GB or 512MiB, up to 1024TiB, not {quoted(text)}")
    return size


def token_count(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,12}|[0-9]{1,3}(?:[,_][0-9]{3}){1,3})\s*([km]?)", text.strip().lower())
    count = int(match[1].replace(",", "")) * (_UNITS[match[2]] if match[2] else 1) if match else 0
    if not 0 < count <= MAX_TOKENS:
        raise argparse.ArgumentTypeError(
            f"expected a count such as 4096 or 32k, up to {MAX_TOKENS}, not {quoted(text)}"
        )
    return count


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub name, a folder or a config.json")
    add("--devices", help="the visible devices in order, such as 2xV100,T4 or sm_90 or gfx942 or cpu (default: detect)")
    add("--kv-cache-dtype", default="auto", metavar="FORMAT", help="auto (default), a format, or a plan file")
    add("--engine", default="kvpack", metavar="NAME", help="kvpack (default), vllm or sglang")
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
    add("--batch", type=token_count, default=1, metavar="N", help="sequences at a time (default: 1)")
    add("--memory", type=memory_size, metavar="SIZE", help="of each device, such as 24GB (default: the card's own)")
    add("--json", action="store_true", help="print JSON, which --kv-cache-dtype also accepts as a plan file")


def run(args: argparse.Namespace) -> None:
    request = None if is_auto(args.kv_cache_dtype) else CacheSpec.parse(args.kv_cache_dtype)
    sizes = (args.tensor_parallel_size, args.pipeline_parallel_size, args.data_parallel_size)
    facts = gather(args.model, args.devices, args.engine, sizes, args.without, args.dtype, args.revision)
    plan = conclude(facts, request, log=True)
    comparison = compare_formats(facts, plan, args.context, args.batch, args.memory)
    for warning in comparison.warnings:
        logger.warning("%s", warning)
    model = plan.checkpoint.name
    revision = ["--revision", args.revision] if args.revision and plan.checkpoint.hub_name else []
    if revision and not facts.engine.serves:
        logger.warning("`kvpack generate` loads the main branch: to run this revision, download it into a folder.")
        revision = []
    words = facts.engine.command(
        os.path.join(".", model) if model.startswith("-") else model, plan.engine_args + revision
    )
    command = " ".join(map(shell_word, words))
    if args.json:
        report = plan.to_dict() | asdict(comparison) | {"command": command, "scope": SCOPE}
        print_json(report | {key: getattr(plan, key) + comparison.warnings for key in ("reasons", "warnings")})
    else:
        _print_decision(plan, describe_devices(facts.deployment.rig.devices), facts.engine.title, command)
        _print_comparison(plan, comparison)


def shell_word(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    # Control characters must reach the program, but not the terminal.
    escaped = (chr(byte) if 32 <= byte < 127 and byte not in b"\\'" else f"\\x{byte:02x}" for byte in os.fsencode(word))
    return f"$'{''.join(escaped)}'"


def _paragraph(text: str, bullet: str = "") -> None:
    width = min(max(shutil.get_terminal_size((120, 24)).columns, 60), 120) if sys.stdout.isatty() else 10**6
    wrapper = textwrap.TextWrapper(width, bullet, " " * len(bullet), break_long_words=False, break_on_hyphens=False)
    print(wrapper.fill(printable(text)))


def _print_decision(plan: Plan, devices: str, engine: str, command: str) -> None:
    sizes = (plan.tensor_parallel_size, plan.pipeline_parallel_size, plan.data_parallel_size)
    split = [f"{kind} parallel {n}" for kind, n in zip(("tensor", "pipeline", "data"), sizes, strict=True) if n > 1]
    origin = " (from the checkpoint)" if plan.cache_dtype_from_checkpoint else ""
    _paragraph(f"{one_line(plan.checkpoint.name)} in {plan.model_dtype}", "Model     ")
    _paragraph("; ".join([devices, *split]), "Devices   ")
    _paragraph(f"{plan.kv_cache_dtype}{origin}", "KV cache  ")
    _paragraph(f"{plan.backend}, in {engine} {plan.engine_version}", "Backend   ")
    print("\nReasons")
    for reason in plan.reasons:
        if reason not in plan.warnings:  # those have just gone to stderr
            _paragraph(reason, "  - ")
    if plan.rejected:
        print("Rejected")
    for why in dict.fromkeys(plan.rejected.values()):
        _paragraph(f"{', '.join(name for name, other in plan.rejected.items() if other == why)}: {why}", "  - ")
    print(f"Run\n  {command}\n")


def _print_comparison(plan: Plan, comparison: Comparison) -> None:
    headers = ["  format", "backend", "bytes/token", f"{comparison.batch} x {comparison.context:,} tokens"]
    rows = [
        [
            ("* " if row.kv_cache_dtype == plan.kv_cache_dtype else "  ") + _clipped(row.kv_cache_dtype),
            row.backend,
            f"{row.bytes_per_token:,}",
            format_bytes(row.cache_bytes),
            _fitting(row, row.sequences_that_fit),
            _fitting(row, row.tokens_that_fit),
        ]
        for row in comparison.formats
    ]
    print_table([*headers, "sequences that fit", "tokens that fit"], rows, left=(0, 1))
    weights = comparison.weights
    taken = "weights of unknown size, counted as none"
    if weights:
        taken = f"{format_bytes(weights.size)} of weights{' (estimated from the config)' if weights.estimated else ''}"
    if comparison.memory_bytes is None:
        _paragraph(f"Pass --memory to see what fits beside {taken}.")
    else:
        replica = " for each replica" if plan.data_parallel_size > 1 else ""
        _paragraph(f"Room{replica}: {USABLE_SHARE:.0%} of {format_bytes(comparison.memory_bytes)}, less {taken}.")
    if plan.engine != "kvpack":
        _paragraph("The engine reserves a fixed share of memory: a smaller format holds more tokens, but frees none.")
    _paragraph(SCOPE)


def _fitting(row: FormatRow, count: int | None) -> str:
    return "?" if row.fits is None else "no limit" if count is None else f"{count:,}"


def _clipped(name: str) -> str:
    return name if len(name) <= 32 else f"{name[:29]}..."
