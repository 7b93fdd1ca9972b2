"""What `kvpack serve` does alike for vLLM and for SGLang, between reading their flags and becoming their server."""

import argparse
import os
import sys
from typing import Any

from kvpack.cli.planning.plan import shell_word
from kvpack.planning import Plan
from kvpack.plumbing.notices import logger
from kvpack.plumbing.text import one_line

TRUST = "--trust-remote-code"


def read_config(path: str | None) -> dict[str, Any]:
    """The engine's file of flags, by their names with underscores. The plan must not overlook it."""
    if path is None:
        return {}
    import yaml

    try:
        with open(path, "rb") as file:
            saved = (yaml.safe_load(file) or {}).items()
        return {str(key).replace("-", "_"): value for key, value in saved if value is not None}
    except (yaml.YAMLError, AttributeError, RecursionError):
        raise ValueError(f"--config '{one_line(path)}' is not a YAML mapping such as 'port: 8000'.") from None


def flag_for(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def calibration_path(path: str) -> str:
    if not os.path.isfile(path):
        raise ValueError(f"There is no calibration file '{one_line(path)}'. Run `kvpack calibrate`.")
    return os.path.abspath(path)


def loopback(own_address: str) -> dict[str, str]:
    """The ranks' sockets do not follow --host. `own_address` is the engine's variable. The user's own values stay."""
    interface = "lo0" if sys.platform == "darwin" else "lo"
    variables = {own_address: "127.0.0.1", "GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface}
    return {name: value for name, value in variables.items() if name not in os.environ}


def become(
    program: str, ours: list[str], args: argparse.Namespace, variables: dict[str, str], plan: Plan | None
) -> None:
    """Replaces this process. The user's own words follow ours, and are never logged: they may hold an API key."""
    if plan and plan.spec.needs_measuring:
        from kvpack.measuring.mixes.checkpoints import measure_mix

        measure_mix(plan)  # the plugin then finds it stored
    theirs = [*args.endpoint_words, *args.rest]
    logger.info("Running %s%s", " ".join(map(shell_word, ours)), " and your other arguments" * bool(theirs))
    os.execve(program, [program, *ours[1:], *theirs], os.environ | variables)
