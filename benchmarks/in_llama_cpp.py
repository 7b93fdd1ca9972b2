"""llama.cpp on kvpack's cache, beside the same llama.cpp at its fastest cache setting, in alternating rounds."""

import argparse
import json
import socket
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from importlib import resources
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil
from gguf_models import QWEN3_4B_LAYERS, converted
from llama_peer import FORMS, Llama, Setting

from kvpack.backends.isa import instruction_set, processor_name
from kvpack.cli.console.output import format_bytes, print_json, print_table, print_text
from kvpack.integrations.llama_cpp.driver import Model

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
#: A model, the tokens of its past, and how many come at a time.
CASES = {
    "4b-64": (QWEN3_4B_LAYERS, 64, 1),
    "4b-8k": (QWEN3_4B_LAYERS, 8000, 1),
    "4b-32k": (QWEN3_4B_LAYERS, 32000, 1),
    "4b-prompt": (QWEN3_4B_LAYERS, 32000, 256),
    "1.7b-8k": (LARGE, 8000, 1),
    "135m-server": (SMALL, 8000, 1),
}
WEIGHTS = "q4_0"
# Every setting is tried. The fastest two then take part in all rounds, so that noise picks no weak peer.
FINALISTS = 2
OPEN = urllib.request.build_opener(urllib.request.ProxyHandler({})).open

Row = dict[str, Any]


def measure(case: str, args: argparse.Namespace) -> Row:
    name, past, chunk = CASES[case]
    model, ours = converted(name, WEIGHTS), Setting(WEIGHTS, args.kv_cache_dtype)
    tried, resident = {}, {}
    for setting in [ours, *(Setting(WEIGHTS, *form) for form in FORMS)]:
        with closing(Llama(model, setting, args.threads)) as llama:
            trial = (64, 64) if chunk > 1 else (3 if past > 1000 else 24, 1)
            tried[setting] = llama.tokens_per_second(past, *trial)
            resident[setting] = psutil.Process(llama.process.pid).memory_info().rss
    finalists = sorted(tried.keys() - {ours}, key=tried.__getitem__)[-FINALISTS:]

    with ExitStack() as stack:
        runs: dict[Setting, Callable[[], float]] = {}
        for setting in [ours, *finalists]:
            if case.endswith("server"):
                ask = stack.enter_context(server(model, setting, args.threads))
                runs[setting] = partial(decoding_speed, ask, document(model, past))
            else:
                llama = stack.enter_context(closing(Llama(model, setting, args.threads)))
                runs[setting] = partial(llama.tokens_per_second, past, max(chunk, 16), chunk)
        rounds = [{each: run() for each, run in runs.items()} for _ in range(args.rounds if chunk == 1 else 2)]
    speeds = {setting: statistics.median(each[setting] for each in rounds) for setting in runs}
    peer = max(finalists, key=speeds.__getitem__)
    ratios = [each[ours] / each[peer] for each in rounds]
    row = {"model": name, "past": past, "chunk": chunk, "peer": str(peer).partition(", ")[2], "ratios": ratios}
    row |= {"tokens_per_second": speeds[ours], "peer_tokens_per_second": speeds[peer]}
    return row | {"resident_bytes": resident[ours], "q4_0_resident_bytes": resident[Setting(WEIGHTS, "q4_0")]}


def document(model: Path, tokens: int) -> list[int]:
    prose = (resources.files("kvpack.measuring") / "texts" / "held_out.txt").read_text(encoding="utf-8")
    return (Model(model, False, only_vocabulary=True).encode(prose) * 3)[:tokens]


def decoding_speed(ask: Callable[..., Any], prompt: list[int]) -> float:
    return ask(prompt, 48)["timings"]["predicted_per_second"]


@contextmanager
def server(model: Path, setting: Setting, threads: int, *flags: str) -> Iterator[Callable[..., Any]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    cache = [setting.cache] if setting.flash else [f"{setting.cache}/f16", "-fa", "off"]
    words = [sys.executable, "-m", "kvpack", "serve", model, "--port", port, "--threads", threads, *flags]
    process = subprocess.Popen(map(str, [*words, "--kv-cache-dtype", *cache]), stderr=subprocess.DEVNULL)

    def ask(prompt: list[int], tokens: int) -> Any:
        body = {"prompt": prompt, "n_predict": tokens, "temperature": 0, "ignore_eos": True}
        return json.load(OPEN(f"http://127.0.0.1:{port}/completion", json.dumps(body).encode()))

    try:
        while process.poll() is None:
            with suppress(OSError), OPEN(f"http://127.0.0.1:{port}/health"):
                break
            time.sleep(0.1)
        yield ask
    finally:
        process.kill()
        process.wait()


def measure_restart(args: argparse.Namespace) -> Row:
    """The first token of a prompt of 8,000, before and after SIGKILL."""
    model, seconds = converted(SMALL, WEIGHTS), []
    prompt, setting = document(model, 8000), Setting(WEIGHTS, args.kv_cache_dtype)
    with TemporaryDirectory() as folder:
        for _ in range(2):
            with server(model, setting, args.threads, "--prompt-cache", folder) as ask:
                start = time.perf_counter()
                ask(prompt, 1)
                seconds.append(time.perf_counter() - start)
                while not (files := list(Path(folder).glob("*.prefix"))):
                    time.sleep(0.1)
        values = 8000 * 30 * 2 * 3 * 64  # tokens, layers, sides, KV heads, channels
        return {"first_seconds": seconds[0], "again_seconds": seconds[1], "bits": 8 * files[0].stat().st_size / values}


def show(rows: dict[str, Row], restart: Row | None) -> None:
    table = [
        [
            *(case, f"{row['tokens_per_second']:.1f}", f"{row['peer_tokens_per_second']:.1f}", row["peer"]),
            *(f"{statistics.median(row['ratios']):.2f}x", f"{min(row['ratios']):.2f}-{max(row['ratios']):.2f}"),
        ]
        for case, row in rows.items()
    ]
    print_table(["case", "tokens/s", "fastest peer", "its cache", "speed", "by round"], table)
    if row := rows.get("4b-prompt"):
        ours, theirs = row["resident_bytes"], row["q4_0_resident_bytes"]
        print_text(f"Resident at 32,000 tokens: {format_bytes(ours)}, {ours / theirs:.3f} of a q4_0 cache's.")
    if restart:
        first, again, bits = restart.values()
        print_text(
            f"After a restart: {again:.2f} s against {first:.1f}, {first / again:.0f}x. {bits:.2f} bits a value."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add, names = parser.add_argument, [*CASES, "restart"]
    add("--cases", nargs="+", choices=names, default=names)
    add("--kv-cache-dtype", default="pack4")
    add("--rounds", type=int, default=5)
    add("--threads", type=int, default=2)
    add("--json", action="store_true")
    args, rows = parser.parse_args(), {}
    for case in filter(CASES.__contains__, args.cases):
        print(f"Measuring {case}.", file=sys.stderr)
        rows[case] = measure(case, args)
    restart = measure_restart(args) if "restart" in args.cases else None
    machine = f"{args.threads} threads of {processor_name()} ({instruction_set()})"
    if args.json:
        return print_json(
            {"kv_cache_dtype": args.kv_cache_dtype, "machine": machine, "cases": rows, "restart": restart}
        )
    print_text(f"{args.kv_cache_dtype} under {WEIGHTS} weights, on {machine}.")
    show(rows, restart)


if __name__ == "__main__":
    main()
