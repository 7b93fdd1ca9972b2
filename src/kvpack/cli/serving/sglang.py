"""`kvpack serve --engine sglang`: plans for SGLang, says why, and replaces itself with its server."""

import argparse
import os
import re
import sys
import tempfile
from importlib.util import find_spec
from math import prod
from typing import Any

from kvpack.cli.console.output import print_json
from kvpack.cli.options.arguments import positive_int
from kvpack.cli.planning.plan import shell_word
from kvpack.cli.serving.launching import TRUST, become, calibration_path, flag_for, loopback, read_config
from kvpack.integrations.sglang.plugin import CALIBRATION, why_not_sglang
from kvpack.planning import Plan, is_fit, plan
from kvpack.planning.engines.sglang_pack import BACKEND
from kvpack.planning.engines.vllm_pack import apart_refusal
from kvpack.plumbing.notices import logger
from kvpack.plumbing.text import quoted

SIZES = {"tensor_parallel_size": "--tp-size", "pipeline_parallel_size": "--pp-size", "data_parallel_size": "--dp-size"}
#: Without this, the ranks meet on a port that listens on every interface, whatever --host says.
MEETING = "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"
#: With any of these, the server's inner sockets must reach other machines.
_OTHER_MACHINES = ("--dist-init-addr", "--nccl-init-addr", "--disaggregation-mode", "--hicache-storage-backend")
#: These change the model or its memory in ways that the plan does not follow.
_UNPLANNED = ("--json-model-override-args", "--quantization", "--cpu-offload-gb", "--load-format")
_UNITS = {"": 1, "k": 10**3, "M": 10**6, "Ki": 2**10, "Mi": 2**20}


def is_installed() -> bool:
    return find_spec("sglang") is not None


def run(args: argparse.Namespace) -> None:
    flags = _read_flags(args)
    decided = _plan(args, flags)
    for reason in decided.reasons:
        (logger.warning if reason in decided.warnings else logger.info)("%s", reason)
    _refuse_what_would_fail(decided, args, flags)
    ours, variables = _command(decided, args, flags), _variables(decided, args, flags)
    meets_in_a_file = _is_on_one_machine(flags) and MEETING not in os.environ
    words = [*map("=".join, variables.items()), *ours, *args.endpoint_words, *args.rest]
    line = f'{MEETING}="file://$(mktemp -d)/ranks" ' * meets_in_a_file + " ".join(map(shell_word, words))
    if args.json:
        print_json(decided.to_dict() | {"command": line})
    elif args.dry_run:
        print(line)
    else:
        _check_version(decided)
        if meets_in_a_file:
            variables[MEETING] = f"file://{tempfile.mkdtemp(prefix='kvpack-sglang-')}/ranks"
        become(sys.executable, ours, args, variables, decided)


def _read_flags(args: argparse.Namespace) -> argparse.Namespace:
    """Those that bear on the plan, as SGLang reads them: abbreviated too, and from --config unless they are typed."""
    parser = argparse.ArgumentParser(add_help=False, exit_on_error=False)
    add = parser.add_argument
    for name, short in SIZES.items():
        add(short, flag_for(name), dest=name, type=positive_int)
    add("--context-length", type=_token_count)
    add("--max-running-requests", type=positive_int)
    add("--mem-fraction-static", dest="memory_share", type=float)
    add("--nnodes", type=positive_int, default=1)
    add("--base-gpu-id", type=int, default=0)
    add("--gpu-id-step", type=positive_int, default=1)
    add(*_OTHER_MACHINES, dest="other_machines", action="append", default=[])
    add(*_UNPLANNED, dest="unplanned")
    add(TRUST, action="store_true")
    for flag in ("--config", "--device", "--kv-cache-dtype", "--dtype", "--revision", "--host"):
        add(flag)
    try:
        saved = read_config(parser.parse_known_args(args.rest)[0].config).items()
        words = [flag_for(name) + f"={value}" * (value is not True) for name, value in saved if value is not False]
        flags = parser.parse_known_args([*words, *args.rest])[0]
    except argparse.ArgumentError as error:
        raise ValueError(f"SGLang would refuse its {error}.") from None
    for name in (*SIZES, "kv_cache_dtype", "dtype", "revision", "trust_remote_code"):
        setattr(flags, name, getattr(args, name) or getattr(flags, name))
    return flags


def _token_count(text: str) -> int:
    """To SGLang, 32k is 32,000."""
    if not (match := re.fullmatch(r"([0-9]{1,10}(?:\.[0-9]+)?)(k|M|Ki|Mi|)", text.strip())):
        raise argparse.ArgumentTypeError(f"expected a number such as 32768, 32k or 32Ki, not {quoted(text)}")
    return round(float(match[1]) * _UNITS[match[2]])


def _plan(args: argparse.Namespace, flags: argparse.Namespace) -> Plan:
    options: dict[str, Any] = {name: getattr(flags, name) for name in (*SIZES, "dtype", "revision", "memory_share")}
    devices, name = args.devices or ("cpu" if flags.device == "cpu" else None), flags.kv_cache_dtype or "auto"
    if flags.nnodes > 1 and not args.devices:
        raise ValueError("With --nnodes, give every machine the same --devices for the whole cluster, such as 16xH100.")
    if not devices and _places_ranks(flags):
        ranks = range(prod(options[size] or 1 for size in SIZES))
        devices = [f"cuda:{flags.base_gpu_id + rank * flags.gpu_id_step}" for rank in ranks]
    options |= {"context": flags.context_length, "batch": flags.max_running_requests if is_fit(name) else None}
    return plan(args.model, devices, name, "sglang", without=args.without, compare=True, log=False, **options)


def _refuse_what_would_fail(decided: Plan, args: argparse.Namespace, flags: argparse.Namespace) -> None:
    if TRUST in decided.command and not flags.trust_remote_code:
        raise ValueError(f"SGLang would have to run this checkpoint's own code. Read it, and then pass {TRUST}.")
    if decided.obstacle and not (flags.unplanned or os.environ.get("SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN")):
        raise ValueError(f"SGLang would not start: {decided.obstacle}.")
    if flags.nnodes > 1 and decided.spec.needs_measuring:
        raise ValueError(apart_refusal(decided.kv_cache_dtype))
    for name in ("api_key", "served_model_name"):
        if len(getattr(args, name) or ()) > 1:
            raise ValueError(f"SGLang takes one {flag_for(name)}, not {len(getattr(args, name))}.")
    if args.calibration is not None and decided.backend != BACKEND:
        raise ValueError(f"In SGLang, --calibration serves kvpack's own formats, not {decided.kv_cache_dtype}.")


def _command(decided: Plan, args: argparse.Namespace, flags: argparse.Namespace) -> list[str]:
    words = [word for word in decided.command if word != TRUST]
    if args.dtype and "--dtype" not in words:  # over a --config that says otherwise
        words += ["--dtype", decided.model_dtype]
    for name, flag in SIZES.items():
        words += [flag, "1"] if getattr(args, name) == 1 else []
    for flag in {word.partition("=")[0] for word in args.rest} & {*words[5:]}:  # the user's own words follow
        if flag.startswith("--"):
            del words[words.index(flag) : words.index(flag) + 2]
    return words if args.host_is_named or flags.host else [*words, "--host", args.host]


def _variables(decided: Plan, args: argparse.Namespace, flags: argparse.Namespace) -> dict[str, str]:
    variables = dict(decided.environment)
    if _places_ranks(flags):  # SGLang counts among the cards that it sees now
        variables.pop("CUDA_VISIBLE_DEVICES", None)
    if args.calibration is not None:
        variables[CALIBRATION] = calibration_path(args.calibration)
    if _is_on_one_machine(flags):
        variables |= loopback("SGLANG_HOST_IP")
        if "SGLANG_USE_CPU_ENGINE" in variables and decided.tensor_parallel_size > 1:
            variables["MASTER_PORT"] = str(os.getpid())  # ranks on a CPU name their shared memory after it
    return variables


def _places_ranks(flags: argparse.Namespace) -> bool:
    return (flags.base_gpu_id, flags.gpu_id_step) != (0, 1)


def _is_on_one_machine(flags: argparse.Namespace) -> bool:
    return flags.nnodes == 1 and {*flags.other_machines} <= {"null", "file"}


def _check_version(decided: Plan) -> None:
    if not is_installed():
        raise ValueError("SGLang is not installed. Use: pip install '.[sglang]', in kvpack's checkout.")
    if problem := why_not_sglang():
        if decided.backend == BACKEND or decided.data_parallel_size > 1:
            raise ValueError(f"This needs kvpack's plugin, which would be off: {problem}.")
        logger.warning("%s, so kvpack's plugin is off, and the plan may not hold.", problem)
