"""`kvpack serve`: chooses the engine, whose own module plans for it and starts it."""

import argparse
import re
from typing import Any

from kvpack.cli.options.arguments import positive_int
from kvpack.cli.serving import llama_cpp as serve_llama_cpp
from kvpack.cli.serving import sglang as serve_sglang
from kvpack.cli.serving import transformers as serve_transformers
from kvpack.cli.serving import vllm as serve_vllm
from kvpack.planning import is_gguf
from kvpack.plumbing.notices import logger
from kvpack.plumbing.text import quoted

EXAMPLE = "kvpack serve HuggingFaceTB/SmolLM2-135M-Instruct --kv-cache-dtype mix4"

ENGINES = {"llama.cpp": serve_llama_cpp, "vllm": serve_vllm, "sglang": serve_sglang, "transformers": serve_transformers}
LOOPBACK = "127.0.0.1"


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

    add = parser.add_argument_group("the endpoint").add_argument
    add("--host", help=f"the address to listen on (default: {LOOPBACK}, which only this machine reaches)")
    add("--port", type=_port, help="default: the engine's, which is 8000 for transformers")
    add("--api-key", nargs="+", metavar="KEY", help="clients must send one of these as their bearer token")
    add("--served-model-name", nargs="+", metavar="NAME", help="what clients call the model (default: MODEL)")
    add("--trust-remote-code", action="store_true", help="let the engine run the checkpoint's own code")
    add("--prompt-cache", metavar="DIR", help="keep prompts in this folder, so that they outlive the server")
    add("--prompt-cache-size", type=_size, default="8GiB", metavar="SIZE", help="the folder's limit (default: 8GiB)")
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
    engine = args.engine or _installed_engine(args)
    if args.prompt_cache is not None and engine in ("vllm", "sglang"):
        raise ValueError(f"--prompt-cache works with --engine transformers and llama.cpp, not with {engine}.")
    for name in ("host", "api_key", "served_model_name", "prompt_cache"):
        # An unset shell variable would otherwise open the server to everyone.
        if (value := getattr(args, name)) == "" or (isinstance(value, list) and "" in value):
            raise ValueError(f"--{name.replace('_', '-')} is empty. Give it a value, or leave it out.")
    # The user's own words for the flags that every engine spells alike.
    args.endpoint_words = ["--trust-remote-code"] * args.trust_remote_code
    for name in ("host", "port", "api_key", "served_model_name"):
        if (value := getattr(args, name)) is not None:
            values = value if isinstance(value, list) else [str(value)]
            args.endpoint_words += [f"--{name.replace('_', '-')}", *values]
    args.host_is_named, args.host = args.host is not None, args.host or LOOPBACK
    ENGINES[engine].run(args)


def _installed_engine(args: argparse.Namespace) -> str:
    if is_gguf(args.model):
        return "llama.cpp"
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
    """vLLM takes underscores for dashes in a flag's name. argparse would take llama.cpp's -t for -tp."""
    if word == "-t":
        return "--threads"
    name = word.partition("=")[0].partition(".")[0]
    return name.replace("_", "-") + word[len(name) :] if word.startswith("--") else word


def _port(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 6 and int(text) < 2**16):
        raise argparse.ArgumentTypeError(f"expected a port from 0 to 65535, not {quoted(text)}")
    return int(text)


def _size(text: str) -> int:
    """In bytes. A bare number is refused, since other programs mean bytes, MiB or GiB by it."""
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,9})?)\s*([kmgt])(i?b?)", text.strip().lower())
    if not match or not float(match[1]):
        raise argparse.ArgumentTypeError(f"expected a size such as 500MB or 8GiB, not {quoted(text)}")
    return int(float(match[1]) * (1000 if match[3] == "b" else 1024) ** ("kmgt".index(match[2]) + 1))
