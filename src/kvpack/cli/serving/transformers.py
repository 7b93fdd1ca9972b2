"""`kvpack serve --engine transformers`: an endpoint on any machine that can run the model."""

import argparse
import socket
from importlib.util import find_spec

from kvpack.cli.console.output import print_json
from kvpack.cli.options.arguments import positive_int, thread_count, token_count
from kvpack.cli.planning.plan import shell_word
from kvpack.planning import Plan
from kvpack.plumbing.extras import require_batching
from kvpack.plumbing.notices import logger
from kvpack.plumbing.text import one_line, quoted

INSTALL = "pip install '.[serve]', in kvpack's checkout"
READS_ENDPOINT_FLAGS = True
_PACKAGES = ("transformers", "fastapi", "uvicorn", "pydantic", "openai")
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
        _check_address(flags.host, flags.port)
    require_batching()

    from kvpack.calibration import load_calibration
    from kvpack.inference.loading import open_model
    from kvpack.integrations.transformers.batching.paged import why_not_batched

    device = "cpu" if args.devices == "cpu" else flags.device
    source = open_model(args.model, dtype=args.dtype or "auto", device=device, revision=args.revision)
    if flags.max_model_len and source.positions and flags.max_model_len > source.positions:
        raise ValueError(
            f"--max-model-len can be at most {source.positions} for this model, not {flags.max_model_len}."
        )
    plan = source.plan(args.kv_cache_dtype or "auto", context=flags.max_model_len, batch=flags.max_num_seqs)
    load_calibration(plan, calibration=args.calibration, log=False)
    for reason in plan.reasons:
        (logger.warning if reason in plan.warnings else logger.info)("%s", reason)
    if not flags.no_continuous_batching and (cause := why_not_batched(plan)):
        logger.warning("This model answers one request at a time, because %s.", cause)
        flags.no_continuous_batching = True
    if args.dry_run or args.json:
        _show(plan, args)
        return

    from transformers import ContinuousBatchingConfig

    from kvpack.inference.server import ServerOptions, serve
    from kvpack.methods.pages import PAGE_TOKENS, pages_for

    batching = ContinuousBatchingConfig(
        page_size=PAGE_TOKENS,
        num_blocks=flags.max_total_tokens and pages_for(flags.max_total_tokens),
        max_batch_tokens=flags.chunk_tokens,
        max_requests_per_batch=flags.max_num_seqs,
    )
    if flags.compile and flags.no_continuous_batching:
        logger.warning("Going on without compiling, which the server does only with continuous batching.")
    limits = None if flags.no_continuous_batching else batching, flags.max_model_len
    try:
        serve(
            source, plan, ServerOptions(flags.host, flags.port, *limits, args.calibration, flags.compile, flags.threads)
        )
    except RuntimeError as error:  # how the server reports its engine's failure, which it has logged
        raise ValueError(f"The server stopped: {one_line(error)}") from error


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


def _check_address(host: str, port: int) -> None:
    """The server would find out only after loading the weights."""
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        cause = (error.strerror or "").partition(" (")[0]
        raise ValueError(
            f"Cannot listen on {quoted(host)}, port {port}: {cause}. Choose another --port or --host."
        ) from None


def _show(plan: Plan, args: argparse.Namespace) -> None:
    words = ["kvpack", "serve", args.model, "--engine", "transformers", "--kv-cache-dtype", plan.kv_cache_dtype]
    for name in ("revision", "calibration"):
        words += [f"--{name}", getattr(args, name)] if getattr(args, name) else []
    line = " ".join(map(shell_word, [*words, "--dtype", plan.model_dtype, *args.endpoint_words, *args.rest]))
    print_json(plan.to_dict() | {"command": line}) if args.json else print(line)
