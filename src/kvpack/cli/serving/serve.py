"""`kvpack serve`: chooses the engine, whose own module plans for it and starts it."""

import argparse
from typing import Any

from kvpack.cli.options.arguments import positive_int
from kvpack.cli.serving import sglang as serve_sglang
from kvpack.cli.serving import transformers as serve_transformers
from kvpack.cli.serving import vllm as serve_vllm
from kvpack.plumbing.notices import logger

EXAMPLE = "kvpack serve HuggingFaceTB/SmolLM2-135M-Instruct --kv-cache-dtype mix4"

ENGINES = {"vllm": serve_vllm, "sglang": serve_sglang, "transformers": serve_transformers}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub name or a folder; unknown arguments after it go to the engine")
    engine_help = "default: vllm or, for a real start, the first of these that is installed"
    add("--engine", type=str.lower, choices=list(ENGINES), help=engine_help)
    add("--kv-cache-dtype", metavar="FORMAT", help="auto (default), fit, a format, a mix such as mix4, or a plan file")
    add("--calibration", metavar="FILE", help="head statistics for a pack format (default: measure them at start-up)")
    add("--devices", help="the devices of all machines, such as 2xV100,T4 (default: detect this machine's)")
    for name, short in serve_vllm.SIZES.items():
        add(
            f"--{name.replace('_', '-')}",
            short,
            type=positive_int,
            metavar="N",
            help="as in vLLM; with no size, all devices take part",
        )
    add("--without", action="append", metavar="LIBRARY", help="a library that the engine lacks, such as flashinfer")
    add("--dtype", help="what the model runs in: auto (default), float16, bfloat16 or float32")
    add("--revision", help="a branch, tag or commit of a hub model")
    add("--dry-run", action="store_true", help="print the command instead of running it")
    add("--json", action="store_true", help="as --dry-run, but print the plan and the command as JSON")
    parse, own_help = parser.parse_known_args, parser.format_help

    def keep_the_rest(words: list[str], namespace: Any = None) -> tuple[argparse.Namespace, list[str]]:
        args, rest = parse([_dashed(word) for word in words], namespace)
        args.rest = [word for word in rest if word != "--"]
        return args, []

    def format_help() -> str:
        return f"{own_help()}\n{serve_transformers.own_parser().format_help()}"

    # An abbreviation of ours could be a flag of the engine's.
    vars(parser).update(parse_known_args=keep_the_rest, format_help=format_help, allow_abbrev=False)


def run(args: argparse.Namespace) -> None:
    ENGINES[args.engine or _installed_engine(args)].run(args)


def _installed_engine(args: argparse.Namespace) -> str:
    if args.dry_run or args.json or serve_vllm.is_installed():
        return "vllm"
    if serve_sglang.is_installed():
        logger.warning("vLLM is not installed, so this is SGLang's server. --engine chooses.")
        return "sglang"
    if args.devices not in (None, "cpu"):  # a rig that was named is not for transformers
        return "vllm"
    if not serve_transformers.is_installed():
        raise ValueError(
            f"No server is installed. For one that runs on any machine, use: {serve_transformers.INSTALL}. "
            "For GPUs, there are the extras vllm and sglang."
        )
    logger.warning("vLLM is not installed, so this is transformers' server. --engine chooses.")
    return "transformers"


def _dashed(word: str) -> str:
    """vLLM takes underscores for dashes in a flag's name."""
    name = word.partition("=")[0].partition(".")[0]
    return name.replace("_", "-") + word[len(name) :] if word.startswith("--") else word
