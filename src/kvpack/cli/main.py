"""Parses the command line, and turns refusals into one message and exit code 2."""

import argparse
import logging
import os
import re
import sys
import textwrap
from collections.abc import Sequence
from importlib import import_module

import kvpack
from kvpack.cli.console.output import line_width, print_text
from kvpack.cli.console.streams import guarded_streams
from kvpack.cli.options.flags import Parser
from kvpack.planning import is_gguf
from kvpack.plumbing.extras import MissingExtra, require_transformers
from kvpack.plumbing.notices import logger

REFUSED = 2
INTERRUPTED = 130
BROKEN_PIPE = 141

# Only the chosen command's module is imported, and it imports torch inside `run`, so that `--help` answers at once.
COMMANDS = {
    "generate": ("generating", "Generate text with a quantized cache"),
    "plan": ("planning", "Choose the cache format and attention backend for a checkpoint, and say why"),
    "serve": ("serving", "Start an OpenAI-compatible endpoint on llama.cpp, vLLM, SGLang or transformers"),
    "install": ("serving", "Build llama.cpp and its kvpack backend, for GGUF files"),
    "methods": ("planning", "List the cache formats"),
    "bench": ("timing", "Time decode attention, or a whole model, beside torch"),
    "eval": ("measuring", "Measure what cache formats cost in quality"),
    "calibrate": ("measuring", "Measure a model's cache scales and head statistics"),
    "tune": ("measuring", "Find the smallest mix of formats within a quality budget"),
    "doctor": ("timing", "Check and time this machine's kernels"),
}
RUN_MODELS = ("generate", "bench", "eval", "calibrate", "tune")
#: These hand the flags that they do not know to an engine.
PASS_FLAGS_ON = ("serve",)


def build_parser(chosen: str | None) -> Parser:
    parser = Parser(prog="kvpack", description="Quantized KV caches for LLM inference.")
    parser.add_argument("--version", action="version", version=f"kvpack {kvpack.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (folder, summary) in COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, description=f"{summary}.", formatter_class=argparse.RawDescriptionHelpFormatter
        )
        if name == chosen:
            module = import_module(f"kvpack.cli.{folder}.{name}")
            module.add_arguments(command)
            command.add_argument("--verbose", action="store_true", help="log debugging details to stderr")
            command.respells = name not in PASS_FLAGS_ON
            command.epilog = _epilog(command, module.EXAMPLE)
            command.set_defaults(run=module.run)
    return parser


def _epilog(command: Parser, example: str) -> str:
    def wrapped(text: str, line_end: str, indent: str) -> str:
        lines = textwrap.wrap(
            text, line_width() - 4, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
        )
        return f"{line_end}\n  ".join(lines).replace("\0", " ")

    # Only before a flag can a shell's line surely be broken.
    parts = ["example:\n  " + wrapped(re.sub(" (?!-)", "\0", example), " \\", "  ")]
    by_flag: dict[str, list[str]] = {}
    for alias, flag in command.aliases().items() if command.respells else ():
        by_flag.setdefault(flag, []).append(alias)
    if by_flag:
        width = max(map(len, by_flag)) + 2
        lines = [wrapped(f"{flag:{width}}{', '.join(names)}", "", " " * width) for flag, names in by_flag.items()]
        parts.insert(0, "\n  ".join(["other names, as in vLLM, SGLang and llama.cpp:", *lines]))
    return "\n\n".join(parts)


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    with guarded_streams():
        try:
            return _run(words)
        except BrokenPipeError:
            _drop_output()
            return BROKEN_PIPE
        except (ValueError, OSError, MemoryError, MissingExtra) as error:
            logger.debug("The refusal came from here:", exc_info=True)
            print_text(f"kvpack: error: {str(error) or type(error).__name__}", file=sys.stderr)
            _flush_or_drop_output()
            return REFUSED
        except KeyboardInterrupt:
            print("kvpack: interrupted", file=sys.stderr)
            return INTERRUPTED


def _run(words: list[str]) -> int:
    """A command that is a check returns its exit code."""
    if sys.stdout is None:
        raise ValueError("stdout is closed, so the results would be lost. Send them to a file, or to /dev/null.")
    parser = build_parser(words[0] if words else None)
    if words and words[0] not in COMMANDS and not words[0].startswith("-"):
        parser.refuse_command(words[0], COMMANDS)
    args = parser.parse_args(words)
    if args.verbose:
        logger.setLevel(logging.DEBUG)
    if args.command in RUN_MODELS and args.model and not is_gguf(args.model):
        require_transformers()
    code = args.run(args)
    sys.stdout.flush()
    return code or 0


def _flush_or_drop_output() -> None:
    try:
        if sys.stdout is not None:
            sys.stdout.flush()
    except OSError:
        _drop_output()


def _drop_output() -> None:
    """Python would otherwise complain once more while it flushes stdout at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
