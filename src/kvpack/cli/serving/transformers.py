"""`kvpack serve --engine transformers`: an endpoint on any machine that can run the model."""

import argparse
import asyncio
import ipaddress
import logging
import socket
from importlib.util import find_spec
from typing import Any

from kvpack.cli.console.output import print_json
from kvpack.cli.options.arguments import positive_int, thread_count, token_count
from kvpack.cli.planning.plan import shell_word
from kvpack.inference.prefix_folder import PrefixFolder
from kvpack.methods.pages import PAGE_TOKENS, pages_for
from kvpack.planning import Plan
from kvpack.plumbing.extras import require_batching
from kvpack.plumbing.notices import logger
from kvpack.plumbing.text import quoted

INSTALL = "pip install '.[serve]', in kvpack's checkout"
_PACKAGES = ("transformers", "fastapi", "uvicorn", "pydantic", "openai")
#: For a model whose config names no length.
DEFAULT_CONTEXT = 2**17
_ELSEWHERE = ("devices", "tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size", "without")


def is_installed() -> bool:
    return all(find_spec(name) for name in _PACKAGES)


def own_parser() -> argparse.ArgumentParser:
    """These flags are parsed only once the engine is known, since other engines have some of the same name."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False, usage=argparse.SUPPRESS)
    add = parser.add_argument_group("with --engine transformers").add_argument
    add("--max-model-len", "--context", type=token_count, metavar="N", help="tokens in a prompt and its answer")
    add("--max-num-seqs", type=positive_int, metavar="N", help="requests at once (default: up to 64)")
    add("--max-total-tokens", type=token_count, metavar="N", help="the cache's size (default: by the free memory)")
    add("--chunk-tokens", type=positive_int, metavar="N", help="tokens in a forward pass (default: 2048)")
    add("--compile", action="store_true", help="on a CPU, compile the decode steps of up to 8 requests")
    add("--no-continuous-batching", action="store_true", help="answer one request at a time")
    add("--device", default="auto", help="cpu, cuda, cuda:1, ... (default: a GPU if there is one)")
    add("--threads", type=thread_count, metavar="N", help="CPU threads (default: torch's choice)")
    return parser


def run(args: argparse.Namespace) -> None:
    flags = _parsed(args)
    if not (args.dry_run or args.json):
        if not is_installed():
            raise ValueError(f"transformers' server needs more packages. Use: {INSTALL}.")
        address = _check_address(flags.host, flags.port)
    require_batching()

    from kvpack.calibration import load_calibration
    from kvpack.inference.loading import open_model

    if args.trust_remote_code:
        logger.warning("--trust-remote-code changes nothing here: kvpack never runs a checkpoint's code itself.")
    device = "cpu" if args.devices == "cpu" else flags.device
    source = open_model(
        args.model, dtype=args.dtype or "auto", device=device, threads=flags.threads, revision=args.revision
    )
    if flags.max_model_len and source.positions and flags.max_model_len > source.positions:
        raise ValueError(
            f"--max-model-len can be at most {source.positions} for this model, not {flags.max_model_len}."
        )
    plan = source.plan(args.kv_cache_dtype or "auto", context=flags.max_model_len, batch=flags.max_num_seqs)
    load_calibration(plan, calibration=args.calibration, log=False)
    for reason in plan.reasons:
        (logger.warning if reason in plan.warnings else logger.info)("%s", reason)
    if args.dry_run or args.json:
        _show(plan, args)
        return
    folder = None if args.prompt_cache is None else PrefixFolder(args.prompt_cache, args.prompt_cache_size)

    import uvicorn

    from kvpack.inference.endpoint.app import Endpoint
    from kvpack.integrations.transformers import enable

    plan = enable(model := source.load(), plan, calibration=args.calibration)
    engine = _engine(model, flags, flags.max_model_len or source.positions or DEFAULT_CONTEXT, folder)
    try:
        if engine.context < (flags.max_model_len or 0):
            logger.warning("The cache holds only %s tokens, so that is the context.", f"{engine.context:,}")
        if not args.api_key and not ipaddress.ip_address(address).is_loopback:
            logger.warning("Anyone who can reach this machine can use the server. --api-key asks for a key.")
        labels = {"format": plan.kv_cache_dtype, "backend": plan.backend}
        names, keys = args.served_model_name or [args.model], args.api_key or []
        app = Endpoint(engine, source, model.generation_config, names, keys, labels).app
        logging.getLogger("uvicorn.error").addFilter(_is_news)
        # The access log would go to stdout, and with it whatever a client puts into an address.
        uvicorn.run(app, host=flags.host, port=flags.port, access_log=False, timeout_graceful_shutdown=2)
    finally:
        engine.close()


def _is_news(record: logging.LogRecord) -> bool:
    """Ctrl-C would otherwise print a traceback for each answer that it cuts off."""
    return not (record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError))


def _engine(model: Any, flags: argparse.Namespace, context: int, folder: PrefixFolder | None) -> Any:
    from transformers import ContinuousBatchingConfig

    from kvpack.inference.endpoint.engines import Batches, Turns
    from kvpack.inference.prompts import CHUNK_TOKENS
    from kvpack.integrations.transformers.batching.paged import CannotBatch

    context, chunk_tokens = min(context, flags.max_total_tokens or context), flags.chunk_tokens or CHUNK_TOKENS
    if not flags.no_continuous_batching:
        settings = ContinuousBatchingConfig(
            page_size=PAGE_TOKENS,
            num_blocks=flags.max_total_tokens and pages_for(flags.max_total_tokens),
            max_batch_tokens=chunk_tokens,
            max_requests_per_batch=flags.max_num_seqs,
            safety_margin=0.0,  # below any other, the scheduler drops every prefix that it has
        )
        try:
            return Batches(model, settings, context, folder, flags.compile)
        except CannotBatch as refusal:
            logger.warning("This model answers one request at a time, because %s.", refusal.cause)
    if flags.compile:
        logger.warning("Going on without compiling, which the server does only with continuous batching.")
    return Turns(model, chunk_tokens, context, folder)


def _parsed(args: argparse.Namespace) -> argparse.Namespace:
    for name in _ELSEWHERE:
        if getattr(args, name) not in (None, 1, "cpu"):
            raise ValueError(f"--{name.replace('_', '-')} is for vLLM and SGLang. transformers takes one --device.")
    parser = own_parser()
    try:
        flags, unknown = parser.parse_known_args(args.rest)
    except argparse.ArgumentError as error:
        raise ValueError(str(error)) from None
    if unknown:
        known = ", ".join(action.option_strings[0] for action in parser._actions)
        raise ValueError(
            f"transformers' server does not take {quoted(unknown[0].partition('=')[0])}. It takes {known}."
        )
    flags.host, flags.port = args.host, 8000 if args.port is None else args.port
    return flags


def _check_address(host: str, port: int) -> str:
    """The address that `host` stands for. The server would find out only after loading the weights."""
    try:
        with socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            return probe.getsockname()[0]
    except OSError as error:
        cause = (error.strerror or "").partition(" (")[0]
        raise ValueError(
            f"Cannot listen on {quoted(host)}, port {port}: {cause}. Choose another --port or --host."
        ) from None


def _show(plan: Plan, args: argparse.Namespace) -> None:
    words = ["kvpack", "serve", args.model, "--engine", "transformers", "--kv-cache-dtype", plan.kv_cache_dtype]
    for name in ("revision", "calibration", "prompt_cache"):
        words += [f"--{name.replace('_', '-')}", getattr(args, name)] if getattr(args, name) else []
    words += ["--prompt-cache-size", f"{args.prompt_cache_size / 1000:.3f}kB"] if args.prompt_cache else []
    line = " ".join(map(shell_word, [*words, "--dtype", plan.model_dtype, *args.endpoint_words, *args.rest]))
    print_json(plan.to_dict() | {"command": line}) if args.json else print(line)
