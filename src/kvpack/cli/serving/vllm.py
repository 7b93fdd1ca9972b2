"""`kvpack serve --engine vllm`: plans for vLLM, says why, and replaces itself with `vllm serve`."""

import argparse
import os
import re
import shutil
import sysconfig
from typing import Any

from kvpack.cli.console.output import print_json
from kvpack.cli.planning.plan import shell_word
from kvpack.cli.serving.launching import TRUST, become, calibration_path, flag_for, loopback, read_config
from kvpack.integrations.vllm.plugin import TESTED_RANGE, why_not_vllm
from kvpack.planning import Plan, is_fit, plan
from kvpack.planning.engines.vllm_pack import BACKEND, CALIBRATION_KEY, apart_refusal
from kvpack.plumbing.notices import logger
from kvpack.plumbing.text import one_line, quoted

SIZES = {"tensor_parallel_size": "-tp", "pipeline_parallel_size": "-pp", "data_parallel_size": "-dp"}
_PLANNED = ("kv_cache_dtype", "dtype", "revision", *SIZES)
_SHORT = {"-n": "--nnodes", "-q": "--quantization", "-ac": "--attention-config", "-dpa": "--data-parallel-address"}
_SHORT |= {"-dpb": "--data-parallel-backend", "-ep": "--enable-expert-parallel"}
#: The plan reads these and would say them again, but the user's own words follow.
_REPEATED = ("max_model_len", "max_num_seqs", "device_ids", "gpu_memory_utilization")
#: These change the model or its memory in ways that the plan does not follow, so its refusal is not certain.
_UNPLANNED = (
    *("hf_overrides", "quantization", "load_format", "cpu_offload_gb", "offload_group_size"),
    *("enable_expert_parallel", "decode_context_parallel_size", "kv_cache_dtype_skip_layers"),
)
#: With any of these, the engine's inner sockets must reach other machines.
_OTHER_MACHINES = ("data_parallel_address", "ec_transfer_config", "weight_transfer_config", "kv_events_config")


def is_installed() -> bool:
    return bool(shutil.which("vllm", path=sysconfig.get_path("scripts")) or shutil.which("vllm"))


def run(args: argparse.Namespace) -> None:
    flags = _read_flags(args)
    if str(flags.get("nnodes", 1)) != "1" and not args.devices:
        raise ValueError("With --nnodes, give every machine the same --devices for the whole cluster, such as 16xH100.")
    decided = None if re.match(r"(s3|gs|az)://", args.model, re.IGNORECASE) else _plan(args, flags)
    ours = _unplanned_command(args, flags) if decided is None else _command(decided, args, flags)
    if args.calibration is not None:
        if any(word.partition("=")[0] == "--additional-config" for word in args.rest):
            raise ValueError(f"--calibration would replace your --additional-config. Add '{CALIBRATION_KEY}' to that.")
        ours += [f"--additional-config.{CALIBRATION_KEY}={calibration_path(args.calibration)}"]
    ours += [] if flags.get("host") else ["--host", args.host]
    variables, line = _loopback(flags), " ".join(map(shell_word, [*ours, *args.endpoint_words, *args.rest]))
    if variables:
        logger.info("These keep the inner sockets on this machine: %s", " ".join(map("=".join, variables.items())))
    if args.json:
        print_json((decided.to_dict() if decided else {}) | {"command": line, "environment": variables})
    elif args.dry_run:
        print(line)
    else:
        become(_find_vllm(decided), ours, args, variables, decided)


def _read_flags(args: argparse.Namespace) -> dict[str, Any]:
    """The user's flags by vLLM's names for them. Those that are typed win over a --config file, as they do there."""
    typed: dict[str, Any] = {}
    for word, following in zip(args.rest, [*args.rest[1:], ""], strict=False):
        flag, joined, value = word.partition("=")
        if (flag := _SHORT.get(flag.partition(".")[0], flag.partition(".")[0])).startswith("--"):
            name = flag[2:].replace("-", "_")
            earlier = typed.get(name, "") if "." in word.partition("=")[0] else ""  # the other fields of a mapping
            typed[name] = earlier + (value if joined else following or "true")
    parsed = {name: getattr(args, name) for name in (*_PLANNED, "trust_remote_code")}
    parsed["host"] = args.host_is_named and args.host
    return read_config(typed.get("config")) | typed | {name: value for name, value in parsed.items() if value}


def _plan(args: argparse.Namespace, flags: dict[str, Any]) -> Plan:
    options: dict[str, Any] = {name: flags.get(name) for name in _PLANNED}
    cards = str(flags.get("device_ids", "")).strip("[]").replace(",", " ").split()
    devices = args.devices or [f"cuda:{index}" for index in cards] or None
    options["context"] = _count("max_model_len", flags)
    options["memory_share"] = flags.get("gpu_memory_utilization")
    options["batch"] = _count("max_num_seqs", flags) if is_fit(options["kv_cache_dtype"]) else None
    decided = plan(args.model, devices, engine="vllm", without=args.without, compare=True, log=False, **options)
    for reason in decided.reasons:
        (logger.warning if reason in decided.warnings else logger.info)("%s", reason)
    overruled = any(map(flags.get, _UNPLANNED)) or os.environ.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "0") != "0"
    if decided.obstacle and not overruled and not _chooses_backend(flags):
        raise ValueError(f"vLLM would not start: {decided.obstacle}.")
    if str(flags.get("nnodes", 1)) != "1" and decided.spec.needs_measuring:
        raise ValueError(apart_refusal(decided.kv_cache_dtype))
    if args.calibration is not None and decided.backend != BACKEND:
        raise ValueError(f"In vLLM, --calibration serves kvpack's own formats, not {decided.kv_cache_dtype}.")
    return decided


def _count(name: str, flags: dict[str, Any]) -> int | None:
    """To vLLM, 32k is 32,000 and 32K is 32,768. For 'auto' and -1 it finds the longest context that fits."""
    if (text := str(flags.get(name, "auto")).strip()).lower() in ("auto", "-1"):
        return None
    if not (match := re.fullmatch(r"([0-9]{1,10}(?:\.[0-9]+)?)([kKmM]?)", text)):
        raise ValueError(f"For {flag_for(name)}, expected a count such as 4096 or 32K, not {quoted(text)}.")
    return round(float(match[1]) * {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}[match[2]])


def _command(decided: Plan, args: argparse.Namespace, flags: dict[str, Any]) -> list[str]:
    words = [word for word in decided.command if word != TRUST]
    if TRUST in decided.command and not flags.get("trust_remote_code"):
        logger.warning("This checkpoint has code of its own. If vLLM needs that, read it, and then pass %s.", TRUST)
    theirs = [flag_for(name) for name in _REPEATED if name in flags]
    if _chooses_backend(flags) and "--attention-backend" in words:
        theirs.append("--attention-backend")
        logger.warning("Your attention settings replace the plan's backend, %s, and are not checked.", decided.backend)
    for flag in (flag for flag in theirs if flag in words):
        del words[words.index(flag) : words.index(flag) + 2]
    if "--dtype" not in words and (args.dtype or decided.model_dtype == "float32"):  # vLLM's own default has 16 bits
        words += ["--dtype", decided.model_dtype]
    for name in SIZES:  # over a --config that says otherwise
        words += [flag_for(name), "1"] if getattr(args, name) == 1 else []
    return words


def _unplanned_command(args: argparse.Namespace, flags: dict[str, Any]) -> list[str]:
    """Only vLLM can read an object store. The plugin plans there, once vLLM has fetched the config."""
    if is_fit(flags.get("kv_cache_dtype")):
        raise ValueError(f"fit needs a folder or a hub name, not {quoted(args.model)}. Name a format, such as pack4.")
    logger.warning("kvpack cannot read %s, so vLLM starts without a plan.", quoted(args.model))
    given = ([flag_for(name), str(value)] for name in _PLANNED if (value := getattr(args, name)))
    return ["vllm", "serve", args.model, *(word for words in given for word in words)]


def _chooses_backend(flags: dict[str, Any]) -> bool:
    return "attention_backend" in flags or "attention_config" in flags


def _loopback(flags: dict[str, Any]) -> dict[str, str]:
    ray = "ray" in (flags.get("distributed_executor_backend"), flags.get("data_parallel_backend"))
    peers = "kv_transfer_config" in flags and "OffloadingConnector" not in str(flags["kv_transfer_config"])
    if ray or peers or str(flags.get("nnodes", 1)) != "1" or any(map(flags.get, _OTHER_MACHINES)):
        return {}
    return loopback("VLLM_HOST_IP")


def _find_vllm(decided: Plan | None) -> str:
    if beside_us := shutil.which("vllm", path=sysconfig.get_path("scripts")):
        if (problem := why_not_vllm()) and decided and decided.backend == BACKEND:
            raise ValueError(f"Cannot serve {decided.kv_cache_dtype}: {problem}.")
        if problem:
            logger.warning("%s, so kvpack's plugin is off, and the plan may not hold.", problem)
        return beside_us
    if elsewhere := shutil.which("vllm"):
        logger.warning(
            "'%s' is in another environment, and is not checked. The plan is for vllm%s, with kvpack beside it.",
            *(one_line(elsewhere), TESTED_RANGE),
        )
        return elsewhere
    raise ValueError(f"The vllm command was not found. Install it with: pip install 'vllm{TESTED_RANGE}'")
