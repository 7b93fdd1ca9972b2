"""`kvpack serve MODEL.gguf`: plans for llama.cpp, says why, and replaces itself with llama-server."""

import argparse
import json
import os
import shutil
import signal
import tempfile
import threading
from pathlib import Path

from kvpack.cli.console.output import print_json
from kvpack.cli.options.arguments import positive_int, token_count
from kvpack.cli.planning.plan import shell_word
from kvpack.inference.prefix_folder import PrefixFolder
from kvpack.integrations.llama_cpp.installation import Installation
from kvpack.integrations.llama_cpp.settings import cache_environment, cache_flags, digest_of, model_files
from kvpack.methods import CacheSpec
from kvpack.planning import Plan, plan
from kvpack.planning.engines.llama_cpp import cache_types
from kvpack.plumbing.notices import logger

DEFAULT_PORT = 8000
_PLANNED = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size", "dtype", "revision")
#: argparse would read -ctk as -c with a value.
_LONG_NAMES = {"-c": "--ctx-size", "-np": "--parallel", "-t": "--threads", "-fa": "--flash-attn"}
_CHOSEN_BY_PLAN = ("-m", "--model", "-ctk", "--cache-type-k", "-ctv", "--cache-type-v")
#: With these, some or all of the cache would not reach the backend.
_AGAINST_PACKING = ("-dev", "--device", "-ngl", "--gpu-layers", "--n-gpu-layers", "-nkvo", "--no-kv-offload")
#: A request can change the first two, and the relay needs the others.
_AGAINST_PROMPT_CACHE = (
    *("--lora", "--lora-scaled", "--control-vector", "--control-vector-scaled", "--slot-save-path", "--no-slots"),
    *("--api-prefix", "--ssl-key-file"),
)


def run(args: argparse.Namespace) -> None:
    own, rest = _own_parser().parse_known_args([_LONG_NAMES.get(word, word) for word in args.rest])
    if args.calibration is not None:
        raise ValueError("llama.cpp takes no --calibration. Each sequence sets its own statistics.")
    _refuse_flags(
        rest, _CHOSEN_BY_PLAN, "kvpack serve. Name the model as MODEL, and the cache as --kv-cache-dtype q8_0"
    )
    slots = own.batch or (own.parallel if own.parallel > 0 else None)
    options = {name: getattr(args, name) for name in _PLANNED}
    options |= {"batch": slots, "context": own.context or own.ctx_size // (slots or 1) or None}
    decided = plan(args.model, args.devices, args.kv_cache_dtype or "auto", "llama.cpp", log=False, **options)
    for reason in decided.reasons:
        (logger.warning if reason in decided.warnings else logger.info)("%s", reason)
    if packed := not cache_types(decided.spec):
        off = ["--flash-attn off"] * (own.flash_attn in ("off", "disabled", "false", "0"))
        _refuse_flags([*rest, *off], (*_AGAINST_PACKING, *off), f"{decided.kv_cache_dtype}. Leave it out, or use q8_0")
    if args.prompt_cache is not None:
        _refuse_flags(rest, _AGAINST_PROMPT_CACHE, "--prompt-cache. Leave one of them out")
    if decided.obstacle and not own.ctx_size:  # llama.cpp's own flag is for all slots together
        raise ValueError(f"llama-server would not serve this: {decided.obstacle}")
    if args.dry_run or args.json:
        args.prompt_cache = None  # it has no command of its own
    folder = None if args.prompt_cache is None else PrefixFolder(args.prompt_cache, args.prompt_cache_size)

    installed, files = Installation.find(), model_files(decided)
    spec = _measured(decided, own.threads) if decided.spec.needs_measuring else decided.spec
    environment = cache_environment(spec, installed.backend)
    words = [installed.program("llama-server"), "--model", str(files[0]), *cache_flags(spec)]
    if packed:  # --fit would count the cache as f16, and the device holds no projector
        words += ["--fit", "off", *["--no-mmproj-offload"] * bool({"-mm", "--mmproj"} & {*rest})]
    elif own.flash_attn:
        words += ["--flash-attn", own.flash_attn]
    words += ["--threads", str(own.threads)] if own.threads else []
    words += [*_size_flags(own, decided), "--alias", ",".join(args.served_model_name or [args.model])]
    port = DEFAULT_PORT if args.port is None else args.port
    address = ["--host", args.host, "--port", str(port)]

    shown = [*(f"{name}={value}" for name, value in environment.items()), *words, *address]
    line = " ".join(map(shell_word, [*shown, *rest]))
    if args.json:
        return print_json(decided.to_dict() | {"command": line, "environment": environment, "flags": cache_flags(spec)})
    if args.dry_run:
        logger.info("llama-cli and llama-bench take the same variables, with: %s", " ".join(cache_flags(spec)))
        return print(line)
    logger.info("Running %s%s", " ".join(map(shell_word, shown)), " and your other arguments" * bool(rest))
    if folder is not None:
        facts = [digest_of(files), spec.name, own.flash_attn, installed.source, rest]
        address = _start_relay(args.host, port, folder, facts)
    environment |= {"LLAMA_API_KEY": ",".join(args.api_key)} if args.api_key else {}
    # Variables that were left in the shell must not undo the plan.
    inherited = {name: value for name, value in os.environ.items() if value != installed.backend}
    words += ["--kv-offload", "--cache-type-k", "f16", "--cache-type-v", "f16"] * packed
    os.execve(words[0], [*words, *address, *rest], inherited | environment)


def _own_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="kvpack serve", add_help=False, allow_abbrev=False)
    parser.add_argument("--context", "--max-model-len", type=token_count)
    parser.add_argument("--batch", "--max-num-seqs", type=positive_int)
    parser.add_argument("--ctx-size", type=int, default=0)
    parser.add_argument("--parallel", type=int, default=-1)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--flash-attn")
    return parser


def _size_flags(own: argparse.Namespace, decided: Plan) -> list[str]:
    """llama.cpp's own flags keep their meaning. Ours give each sequence `context` tokens out of one pool."""
    if own.ctx_size or own.parallel > 0 or not (decided.context or decided.batch):
        cells = own.ctx_size or (decided.context or 0) * (decided.batch or 1)
        return ["--ctx-size", str(cells)] * bool(cells) + ["--parallel", str(decided.batch)] * bool(decided.batch)
    context, batch = decided.context or decided.checkpoint.max_context or 0, decided.batch
    words = ["--ctx-size", str(context * (batch or 1)), "--kv-unified", "--kv-unified-per-slot", str(context)]
    return words + ["--parallel", str(batch)] * bool(batch)


def _refuse_flags(words: list[str], flags: tuple[str, ...], why: str) -> None:
    if found := next((word for word in words if word.partition("=")[0] in flags), None):
        raise ValueError(f"{found} does not go with {why}.")


def _measured(decided: Plan, threads: int | None) -> CacheSpec:
    from kvpack.integrations.llama_cpp.reader import GgufReader
    from kvpack.measuring.mixes.survey import widths_for

    return widths_for(GgufReader(decided, threads if threads and threads > 0 else None), decided)


def _start_relay(host: str, port: int, folder: PrefixFolder, facts: list[object]) -> list[str]:
    """Forks the relay, which ends with this process. Gives the flags that put llama-server behind it."""
    from kvpack.inference.llama_prompts import relay, slot_files, slots

    exchange = Path(tempfile.mkdtemp(prefix="kvpack-"))
    upstream, identity = exchange / "server.sock", json.dumps(["llama.cpp", slot_files.FORMAT_VERSION, *facts])
    try:
        server = relay.Relay(host, port, upstream, slots.Slots(folder, identity, exchange))
    except OSError as error:
        exchange.rmdir()
        raise ValueError(f"Cannot listen on {host}, port {port}: {error.strerror}. Pass another --port.") from None
    ended, alive = os.pipe()
    if os.fork() == 0:
        os.close(alive)
        for stop in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop, signal.SIG_IGN)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        os.read(ended, 1)
        shutil.rmtree(exchange, ignore_errors=True)
        os._exit(0)
    os.set_inheritable(alive, True)
    logger.info("Listening on %s, port %d, with prompts kept in %s.", host, server.server_address[1], folder.path)
    # The folder takes the place of its prompt cache in memory, which would empty slots behind the relay's back.
    return ["--host", str(upstream), "--slot-save-path", str(exchange), "--cache-ram", "0"]
