"""`kvpack serve --engine sglang`: plans for SGLang, says why, and replaces itself with its server."""

import argparse
import os
import sys
from importlib.util import find_spec

from kvpack.cli.console.output import print_json
from kvpack.cli.planning.plan import shell_word
from kvpack.planning import plan
from kvpack.plumbing.notices import logger

_PLANNED = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size", "without", "dtype", "revision")


def is_installed() -> bool:
    return find_spec("sglang") is not None


def run(args: argparse.Namespace) -> None:
    if args.calibration is not None:
        raise ValueError("SGLang takes no --calibration. The plugin measures the heads when it starts.")
    options = {name: getattr(args, name) for name in _PLANNED}
    decided = plan(args.model, args.devices, args.kv_cache_dtype or "auto", "sglang", log=False, **options)
    for reason in decided.reasons:
        (logger.warning if reason in decided.warnings else logger.info)("%s", reason)
    ours = [*(f"{name}={value}" for name, value in decided.environment.items()), *decided.command]
    line = " ".join(map(shell_word, [*ours, *args.rest]))
    if args.json:
        print_json(decided.to_dict() | {"command": line})
    elif args.dry_run:
        print(line)
    elif not is_installed():
        raise ValueError("SGLang is not installed. Use: pip install '.[sglang]', in kvpack's checkout.")
    else:
        if decided.spec.needs_measuring:
            from kvpack.mixes.checkpoints import measure_mix

            measure_mix(decided)  # the plugin then finds it stored
        # The other arguments may hold an API key.
        logger.info("Running %s%s", " ".join(map(shell_word, ours)), " and your other arguments" * bool(args.rest))
        words = [sys.executable, *decided.command[1:], *args.rest]
        os.execve(sys.executable, words, os.environ | decided.environment)
