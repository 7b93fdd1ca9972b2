"""`kvpack serve --engine vllm`: plans for vLLM, says why, and replaces itself with `vllm serve`."""

import argparse
import os
import shutil
import sysconfig
from typing import Any

from kvpack.cli.console.output import print_json
from kvpack.cli.options.arguments import token_count
from kvpack.cli.planning.plan import shell_word
from kvpack.integrations.vllm.plugin import TESTED_RANGE, why_not_vllm
from kvpack.planning import Plan, is_fit, plan
from kvpack.planning.engines import ENGINES
from kvpack.planning.engines.vllm_pack import BACKEND, CALIBRATION_KEY, apart_refusal
from kvpack.plumbing.notices import logger
from kvpack.plumbing.text import one_line

SIZES = {"tensor_parallel_size": "-tp", "pipeline_parallel_size": "-pp", "data_parallel_size": "-dp"}
#: The flags of vLLM's that say what `fit` must hold.
_DEMANDS = {"context": "max_model_len", "batch": "max_num_seqs"}
_PLANNED = ("kv_cache_dtype", "dtype", "revision", *SIZES)


def is_installed() -> bool:
    return bool(shutil.which("vllm", path=sysconfig.get_path("scripts")) or shutil.which("vllm"))


def run(args: argparse.Namespace) -> None:
    saved = _read_config(_value_of(args.rest, "--config"))
    options: dict[str, Any] = {name: getattr(args, name) or saved.get(name) for name in _PLANNED}
    cards = _value_of(args.rest, "--device-ids") or saved.get("device_ids")
    devices = args.devices or (
        cards and [f"cuda:{index}" for index in str(cards).strip("[]").replace(",", " ").split()]
    )
    several_machines = str(_value_of(args.rest, "--nnodes", "-n") or saved.get("nnodes", 1)) != "1"
    if several_machines and not args.devices:
        raise ValueError("With --nnodes, give every machine the same --devices for the whole cluster, such as 16xH100.")
    options["kv_cache_dtype"] = options["kv_cache_dtype"] or "auto"
    given = {name: str(_value_of(args.rest, _flag(name)) or saved.get(name) or "") for name in _DEMANDS.values()}
    if is_fit(options["kv_cache_dtype"]):
        options |= {option: _count(name, given[name]) for option, name in _DEMANDS.items()}
    decided = plan(args.model, devices, engine="vllm", without=args.without, log=False, **options)
    if several_machines and decided.spec.needs_measuring:
        raise ValueError(apart_refusal(decided.kv_cache_dtype))

    flags = _flags(decided, args, chooses_backend="attention_backend" in saved)
    for flag in (_flag(name) for name, value in given.items() if value and _flag(name) in flags):
        del flags[flags.index(flag) : flags.index(flag) + 2]
    model = decided.checkpoint.name
    command = ENGINES["vllm"].command(os.path.join(".", model) if model.startswith("-") else model, flags + args.rest)
    line = " ".join(map(shell_word, command))
    for reason in decided.reasons:
        (logger.warning if reason in decided.warnings else logger.info)("%s", reason)
    if args.json:
        print_json(decided.to_dict() | {"command": line})
    elif args.dry_run:
        print(line)
    else:
        program = _find_vllm(decided)
        if decided.spec.needs_measuring:
            from kvpack.mixes.checkpoints import measure_mix

            measure_mix(decided)  # vLLM then finds it stored
        ours = command[: len(command) - len(args.rest)]  # the others may hold an API key
        logger.info("Running %s%s", " ".join(map(shell_word, ours)), " and your other arguments" * bool(args.rest))
        os.execv(program, command)


def _count(name: str, text: str) -> int | None:
    """vLLM finds the longest context that fits for 'auto' and -1."""
    try:
        return None if text in ("", "auto", "-1") else token_count(text)
    except argparse.ArgumentTypeError as error:
        raise ValueError(f"For {_flag(name)} with fit, {error}.") from None


def _flags(decided: Plan, args: argparse.Namespace, chooses_backend: bool) -> list[str]:
    flags = list(decided.engine_args)
    chooses_backend |= any(word.startswith(("--attention-backend", "--attention-config", "-ac")) for word in args.rest)
    if chooses_backend and "--attention-backend" in flags:
        at = flags.index("--attention-backend")
        del flags[at : at + 2]
        logger.warning("Your attention settings replace the plan's backend, %s, and are not checked.", decided.backend)
    if "--dtype" not in flags and (args.dtype or decided.model_dtype == "float32"):  # vLLM's own default has 16 bits
        flags += ["--dtype", decided.model_dtype]
    for name in SIZES:
        flags += [_flag(name), "1"] if getattr(args, name) == 1 else []
    flags += ["--revision", args.revision] if args.revision else []
    if args.calibration is not None:
        if decided.backend != BACKEND:
            raise ValueError(f"In vLLM, --calibration serves kvpack's own formats, not {decided.kv_cache_dtype}.")
        if "--additional-config" in (word.partition("=")[0] for word in args.rest):
            raise ValueError(f"--calibration would replace your --additional-config. Add '{CALIBRATION_KEY}' to that.")
        if not os.path.isfile(args.calibration):
            raise ValueError(f"There is no calibration file '{one_line(args.calibration)}'. Run `kvpack calibrate`.")
        flags += [f"--additional-config.{CALIBRATION_KEY}={os.path.abspath(args.calibration)}"]
    return flags


def _find_vllm(decided: Plan) -> str:
    if beside_us := shutil.which("vllm", path=sysconfig.get_path("scripts")):
        if decided.backend == BACKEND and (problem := why_not_vllm()):
            raise ValueError(f"Cannot serve {decided.kv_cache_dtype}: {problem}.")
        return beside_us
    if elsewhere := shutil.which("vllm"):
        return elsewhere
    raise ValueError(f"The vllm command was not found. Install it with: pip install 'vllm{TESTED_RANGE}'")


def _read_config(path: str | None) -> dict[str, Any]:
    """vLLM's file of flags. Those on the command line win, so the plan must not overlook it."""
    if path is None:
        return {}
    import yaml

    try:
        with open(path, "rb") as file:
            return {str(key).replace("-", "_"): value for key, value in (yaml.safe_load(file) or {}).items()}
    except (yaml.YAMLError, AttributeError, RecursionError):
        raise ValueError(f"--config '{one_line(path)}' is not a YAML mapping such as 'port: 8000'.") from None


def _value_of(words: list[str], *flags: str) -> str | None:
    for word, following in zip(words, [*words[1:], ""], strict=False):
        flag, joined, value = word.partition("=")
        if flag in flags:
            return value if joined else following
    return None


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
