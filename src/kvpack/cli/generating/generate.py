"""`kvpack generate`: text from a model with a quantized cache."""

import argparse
import math
import os
import sys
from collections.abc import Callable

from kvpack import planning
from kvpack.cli.options.arguments import positive_int, token_count
from kvpack.cli.options.calibration import add_calibration_arguments
from kvpack.cli.options.model import add_model_arguments
from kvpack.cli.planning.plan import shell_word
from kvpack.planning.model.checkpoint import read_checkpoint
from kvpack.planning.model.gguf import is_gguf
from kvpack.plumbing.file_kinds import SAVED_CACHE
from kvpack.plumbing.files import MAX_TEXT_BYTES, check_writable, decode_text, read_text

EXAMPLE = 'kvpack generate HuggingFaceTB/SmolLM2-135M-Instruct --kv-cache-dtype pack4 --prompt "Why is the sky blue?"'


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, spreads=True)
    add = parser.add_argument
    add("--revision", help="a branch, tag or commit of a hub model")
    add("--pipeline-parallel-size", type=positive_int, metavar="N", help="spread the layers over the first N GPUs")
    add("--tensor-parallel-size", type=positive_int, metavar="N", help="the same: this command never splits heads")
    add(
        "--kv-cache-dtype",
        metavar="FORMAT",
        help="see `kvpack methods`; fit takes the most faithful that fits (default: as --prompt-cache, or auto)",
    )
    add("--context", type=token_count, metavar="N", help="the most tokens of prompt and answers, such as 32k")
    add_calibration_arguments(parser)
    add("--compile", action="store_true", help="decode faster on a CPU; the first run of a model takes a minute more")
    add("--json", action="store_true", help="print each answer with its figures as JSON, instead of streaming it")

    add = parser.add_argument_group("prompt").add_argument
    add("--prompt", metavar="TEXT", help="the prompt or, with --prompt-file, the question that follows the file")
    add("--prompt-file", action="append", default=[], metavar="FILE", help="a text file, or - for stdin; repeatable")
    add("--system", metavar="TEXT", help="a system message for the chat template")
    add("--no-chat-template", action="store_true", help="continue the text as it is")
    add("--parse-special", action="store_true", help="let the text spell control tokens, such as <|im_end|>")
    add("--prompt-cache", metavar="FILE", help="save the prompt's cache here, and reuse what a later prompt shares")
    add("--interactive", action="store_true", help="chat, keeping the cache; from a pipe, a turn for each line")
    add("--chunk-tokens", type=positive_int, metavar="N", help="prompt tokens read at once (default: 2048)")

    add = parser.add_argument_group("sampling", "The defaults are the checkpoint's.").add_argument
    add("--max-new-tokens", type=positive_int, default=256, metavar="N", help="for each answer (default: 256)")
    add(
        "--temperature",
        type=_number("0, or 0.001 to 100", lambda x: x == 0 or 1e-3 <= x <= 100),
        metavar="T",
        help="0 always takes the likeliest token",
    )
    add(
        "--top-p",
        type=_number("above 0 and at most 1", lambda x: 0 < x <= 1),
        metavar="P",
        help="sample from the likeliest tokens that add up to P",
    )
    add("--top-k", type=positive_int, metavar="K", help="sample from the K likeliest tokens")
    add(
        "--repetition-penalty",
        type=_number("0.01 to 100", lambda x: 0.01 <= x <= 100),
        metavar="R",
        help="above 1, tokens that have occurred become less likely",
    )
    add("--seed", type=_seed, metavar="N", help="makes sampling repeatable")


def run(args: argparse.Namespace) -> None:
    # Everything that can be refused without torch comes first, since importing it takes seconds.
    if is_gguf(args.model):
        serve = f"kvpack serve {shell_word(args.model)}"
        raise ValueError(f"A GGUF runs in llama.cpp. Use `{serve}`, whose --dry-run also prints llama-cli's flags.")
    if sys.stdin is None and (args.interactive or "-" in args.prompt_file):
        raise ValueError("stdin is closed, so there is nothing to read. Pass --prompt TEXT or --prompt-file FILE.")
    *earlier, last = [_read_document(path, args.interactive) for path in args.prompt_file] or [""]
    document = "".join(text.rstrip("\n") + "\n\n" for text in earlier) + last
    for flag, text in (("--prompt", args.prompt), ("--system", args.system)):
        _check_text(flag, text)
    if not args.interactive and not (document or args.prompt):
        raise ValueError('The prompt is empty. Pass --prompt "TEXT", --prompt-file FILE or --interactive.')
    if args.prompt_cache is not None:
        _check_cache_path(args.prompt_cache)
    if args.kv_cache_dtype is None or planning.is_fit(args.kv_cache_dtype):
        read_checkpoint(args.model, args.revision)
    else:
        planning.plan(args.model, "cpu", args.kv_cache_dtype, dtype=args.dtype, revision=args.revision, log=False)

    from kvpack.cli.generating.generation import Generation

    try:
        Generation(args, document).run()
    except RuntimeError as error:
        # torch has no error type of its own for this on a CPU.
        if not any(words in str(error) for words in ("out of memory", "can't allocate memory", "not enough memory")):
            raise
        raise MemoryError(
            "Out of memory. Try a smaller --kv-cache-dtype such as pack4, fewer --chunk-tokens, or a 16-bit --dtype."
        ) from error


def _read_document(path: str, interactive: bool) -> str:
    if path != "-":
        text = read_text(path)
    elif interactive:
        raise ValueError("--interactive reads its turns from stdin, so --prompt-file must name a file, not -.")
    elif len(data := sys.stdin.buffer.read(MAX_TEXT_BYTES + 1)) > MAX_TEXT_BYTES:
        raise ValueError(f"stdin is larger than the limit of {MAX_TEXT_BYTES / 2**20:g} MiB.")
    else:
        text = decode_text(data, "stdin")
    if not text.strip():
        raise ValueError(f"The prompt file '{path}' is empty.")
    return text


def _check_text(flag: str, text: str | None) -> None:
    try:
        (text or "").encode()
    except UnicodeEncodeError:
        raise ValueError(f"{flag} is not valid UTF-8. --prompt-file reads other encodings.") from None


def _check_cache_path(path: str) -> None:
    """A file that exists may be read-only, for as long as it needs no update."""
    if not os.path.isfile(path):
        check_writable(path, SAVED_CACHE)


def _number(expected: str, allowed: Callable[[float], bool]) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            number = float(text)
        except ValueError:
            number = math.nan
        if not allowed(number):
            raise argparse.ArgumentTypeError(f"expected a number ({expected}), not {text!r}")
        return number

    return parse


def _seed(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 20):
        raise argparse.ArgumentTypeError(f"expected a whole number of up to 19 digits, not {text!r}")
    return int(text)
