"""`kvpack generate` beside llama.cpp at its fastest setting, on the same 16-bit weights, in alternating rounds.

Each kvpack candidate is the command itself, in a chat that takes back every turn, and its speed is the one it reports.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Any

from gguf_models import checkpoint_of, converted
from llama_peer import FORMS, Llama, Setting
from transformers import AutoTokenizer

from kvpack.backends.isa import instruction_set, processor_name
from kvpack.cli.console.output import format_bytes, print_json, print_table, print_text

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS = [Setting("f16", *form) for form in FORMS]
QUANTIZED = ("q8_0", "q4_0")
# Every setting decodes a few tokens. The fastest two then take part in all rounds, so that noise picks no weak peer,
# and so does the first with bfloat16 weights.
TRIAL_TOKENS, FINALISTS = 4, 2
QUESTION = "And then"
MODES = {"kvpack generate": [], "kvpack generate --compile": ["--compile"]}


class Command:
    def __init__(self, words: list[Any]) -> None:
        self.log = tempfile.TemporaryFile("w+")  # noqa: SIM115 (`close` closes it)
        command = [sys.executable, "-m", "kvpack", "generate", "--interactive", "--json", "--no-chat-template", *words]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.log}
        self.process = subprocess.Popen(map(str, [*command, "--prompt", QUESTION]), text=True, **pipes)
        self.first = self._report()
        if "--compile" in words and not self.first["compiled"]:
            raise self._failure("did not compile")

    def tokens_per_second(self) -> float:
        print("/undo", QUESTION, sep="\n", file=self.process.stdin, flush=True)
        return self._report()["tokens_per_second"]

    def close(self) -> None:
        self.process.communicate()
        self.log.close()

    def _report(self) -> dict[str, Any]:
        if not (line := self.process.stdout.readline()):
            raise self._failure(f"ended with exit code {self.process.wait()}")
        return json.loads(line)

    def _failure(self, what: str) -> RuntimeError:
        self.log.seek(0)
        return RuntimeError(f"kvpack generate {what}:\n{self.log.read()}")


class Comparison:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.checkpoint = args, checkpoint_of(args.model)
        self.folder = converted(args.model, "f16").with_suffix("")
        self.folder.mkdir(exist_ok=True)

    def measure(self, context: int, with_prompt: bool) -> dict[str, Any]:
        args, prompts = self.args, {}
        print(f"After {context:,} tokens: trying llama.cpp's settings.", file=sys.stderr)
        settings = sorted(SETTINGS, key=partial(self._trial, context), reverse=True)[:FINALISTS]
        settings.append(replace(settings[0], weights="bf16"))
        saved = self.folder / f"{args.kv_cache_dtype}-{context}.safetensors"
        if with_prompt:
            saved.unlink(missing_ok=True)
        words = [args.model, "--prompt-file", self._document(context), "--prompt-cache", saved, "--device", "cpu"]
        words += ["--kv-cache-dtype", args.kv_cache_dtype, "--max-new-tokens", args.tokens, "--threads", args.threads]

        print("Starting the candidates, which then take turns.", file=sys.stderr)
        with ExitStack() as stack:
            candidates: dict[str, Callable[[], float]] = {}
            for name, flags in MODES.items():
                command = stack.enter_context(closing(Command([*words, *flags])))
                candidates[name] = command.tokens_per_second
                if with_prompt and not flags:
                    prompts[name] = {"seconds": command.first["prompt_seconds"], "peak_bytes": _peak(command.process)}
            for setting in [*settings, *(replace(settings[0], weights=weights) for weights in QUANTIZED)]:
                llama = stack.enter_context(closing(self._llama(setting)))
                candidates[f"llama.cpp, {setting}"] = partial(llama.tokens_per_second, context, args.tokens)
            rounds = [{name: run() for name, run in candidates.items()} for _ in range(args.rounds + 1)][1:]

        speeds = {name: statistics.median(each[name] for each in rounds) for name in candidates}
        fastest = max(settings, key=lambda setting: speeds[f"llama.cpp, {setting}"])
        peer = f"llama.cpp, {fastest}"
        if with_prompt:
            with closing(self._llama(fastest)) as llama:
                prompts[peer] = {"seconds": llama.prompt_seconds(context), "peak_bytes": _peak(llama.process)}
        ratios = {name: [each[name] / each[peer] for each in rounds] for name in candidates}
        return {"context": context, "peer": peer, "tokens_per_second": speeds, "ratios": ratios, "prompt": prompts}

    def _llama(self, setting: Setting) -> Llama:
        return Llama(converted(self.args.model, setting.weights), setting, self.args.threads)

    def _trial(self, context: int, setting: Setting) -> float:
        with closing(self._llama(setting)) as llama:
            return max(llama.tokens_per_second(context, TRIAL_TOKENS) for _ in range(2))

    def _document(self, tokens: int) -> Path:
        tokenizer = AutoTokenizer.from_pretrained(self.checkpoint)
        prose = (resources.files("kvpack.measuring") / "texts" / "held_out.txt").read_text(encoding="utf-8")
        ids = tokenizer.encode(prose, add_special_tokens=False, verbose=False)
        ids = (ids * (1 + tokens // len(ids)))[: tokens - len(tokenizer.encode(f"\n\n{QUESTION}"))]
        (path := self.folder / f"{tokens}.txt").write_text(tokenizer.decode(ids), encoding="utf-8")
        return path


def _peak(process: subprocess.Popen) -> int | None:
    status = Path(f"/proc/{process.pid}/status")  # only Linux tells
    return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0]) if status.exists() else None


def show(result: dict[str, Any]) -> None:
    rows = [
        [name, f"{speed:.1f}", f"{statistics.median(ratios):.2f}x", f"{min(ratios):.2f}-{max(ratios):.2f}"]
        for (name, speed), ratios in zip(result["tokens_per_second"].items(), result["ratios"].values(), strict=True)
    ]
    print()
    print_table([f"after {result['context']:,} tokens", "tokens/s", "speed", "by round"], rows)
    if prompts := result["prompt"].items():
        rows = [[name, f"{p['seconds']:.1f}", format_bytes(p["peak_bytes"] or float("nan"))] for name, p in prompts]
        print()
        print_table(["reading the prompt", "seconds", "peak memory"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", nargs="?", default=MODEL)
    add("--kv-cache-dtype", default="pack4")
    add("--context", type=int, nargs="+", default=[64, 8000])
    add("--tokens", type=int, default=32, help="decoded in each round")
    add("--rounds", type=int, default=7)
    add("--threads", type=int, default=2)
    add("--no-prompt", action="store_true", help="time no prompt, and reuse the one that an earlier run saved")
    add("--json", action="store_true")
    args = parser.parse_args()

    print("Converting the weights, unless that is done.", file=sys.stderr)
    comparison, results = Comparison(args), []
    machine = f"{args.threads} threads of {processor_name()} ({instruction_set()})"
    if not args.json:
        print_text(f"{args.model} in {args.kv_cache_dtype}, on {machine}.")
    for context in args.context:
        results.append(comparison.measure(context, with_prompt=not args.no_prompt and context == max(args.context)))
        if not args.json:
            show(results[-1])
    if args.json:
        print_json({"model": args.model, "kv_cache_dtype": args.kv_cache_dtype, "machine": machine, "results": results})


if __name__ == "__main__":
    main()
