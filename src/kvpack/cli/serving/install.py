"""`kvpack install llama.cpp`: builds llama.cpp and kvpack's backend for it."""

import argparse
from dataclasses import asdict

from kvpack.cli.console.output import print_json, print_text
from kvpack.integrations.llama_cpp.installation import install

EXAMPLE = "kvpack install llama.cpp"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("engine", type=str.lower, choices=["llama.cpp"], help="vLLM and SGLang are extras of kvpack, for pip")
    add("--source", metavar="DIR", help="your own checkout of llama.cpp (default: download a pinned release)")
    add("--json", action="store_true", help="print the paths as JSON")


def run(args: argparse.Namespace) -> None:
    done = install(args.source)
    if args.json:
        return print_json(asdict(done))
    print_text(done.programs, "Programs: ")
    print_text(done.backend, "Backend:  ")
    print_text("kvpack serve MODEL.gguf --kv-cache-dtype pack4", "Next:     ")
