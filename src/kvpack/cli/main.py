"""Parses the command line, and turns refusals into one message and exit code 2."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence
from importlib import import_module

import kvpack
from kvpack.cli.output import printable
from kvpack.extras import MissingExtra, require_transformers
from kvpack.notices import logger

REFUSED = 2
INTERRUPTED = 130
BROKEN_PIPE = 141

# Only the chosen command's module is imported, and it imports torch inside `run`, so that `--help` answers at once.
COMMANDS = {
    "generate": "Generate text with a quantized cache",
    "plan": "Choose the cache format and attention backend for a checkpoint, and say why",
    "serve": "Plan for vLLM, say why, and start `vllm serve` with the right flags",
    "methods": "List the cache formats",
    "bench": "Time decode attention, or a whole model, beside torch",
    "eval": "Measure what cache formats cost in quality",
    "calibrate": "Measure a model's cache scales and head statistics",
    "tune": "Find the smallest mix of formats within a quality budget",
}
RUN_MODELS = ("generate", "bench", "eval", "calibrate", "tune")


class NoticeFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        label = "warning: " if record.levelno >= logging.WARNING else ""
        return f"kvpack: {label}{printable(super().format(record))}"


def build_parser(chosen: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="kvpack", description="Quantized KV caches for LLM inference.")
    parser.add_argument("--version", action="version", version=f"kvpack {kvpack.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, description=f"{summary}.", formatter_class=argparse.RawDescriptionHelpFormatter
        )
        if name == chosen:
            module = import_module(f"kvpack.cli.{name}")
            module.add_arguments(command)
            command.add_argument("--verbose", action="store_true", help="log debugging details to stderr")
            command.epilog = f"example:\n  {module.EXAMPLE}"
            command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(NoticeFormatter())
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG if "--verbose" in words else logging.INFO)
    try:
        args = build_parser(words[0] if words else None).parse_args(words)
        if args.command in RUN_MODELS and args.model:
            require_transformers()
        args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:
        # Python would otherwise complain once more while it flushes stdout at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BROKEN_PIPE
    except (ValueError, OSError, MemoryError, MissingExtra) as error:
        logger.debug("The refusal came from here:", exc_info=True)
        print(f"kvpack: error: {printable(str(error) or type(error).__name__)}", file=sys.stderr)
        return REFUSED
    except KeyboardInterrupt:
        print("kvpack: interrupted", file=sys.stderr)
        return INTERRUPTED
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
    return 0
