"""A parser that takes the flags of vLLM, SGLang and llama.cpp, and answers an unknown one with the nearest."""

import argparse
import difflib
import re
import sys
from collections.abc import Collection, Sequence
from typing import Any, NoReturn

from kvpack.cli.console.output import print_text
from kvpack.plumbing.text import quoted

MODEL = "MODEL"

#: Other names with the same meaning. They work in each command that has the flag.
ALIASES = {
    MODEL: ("-m", "--model", "--model-path"),
    "--prompt": ("-p",),
    "--prompt-file": ("-f", "--file"),
    "--system": ("-sys", "--system-prompt"),
    "--interactive": ("-i", "-cnv", "--chat", "--conversation"),
    "--max-new-tokens": ("-n", "--max-tokens", "--n-predict", "--predict"),
    "--temperature": ("--temp",),
    "--repetition-penalty": ("--repeat-penalty",),
    "--seed": ("-s", "--random-seed"),
    "--context": ("-c", "--max-model-len", "--context-length", "--ctx-size", "--max-seq-len"),
    "--batch": ("--max-num-seqs", "--max-running-requests", "--batch-size", "-np", "--parallel"),
    "--chunk-tokens": ("--chunk", "--chunked-prefill-size", "--max-num-batched-tokens", "-ub", "--ubatch-size"),
    "--chunk": ("--chunk-tokens", "--chunked-prefill-size", "--max-num-batched-tokens", "-ub", "--ubatch-size"),
    "--tensor-parallel-size": ("-tp", "--tp", "--tp-size"),
    "--pipeline-parallel-size": ("-pp", "--pp", "--pp-size"),
    "--data-parallel-size": ("-dp", "--dp", "--dp-size"),
    "--device": ("--devices", "-dev"),
    "--devices": ("--device", "--gpu", "--gpus"),
    "--threads": ("-t",),
    "--dtype": ("--torch-dtype",),
    "--output": ("-o",),
    "--verbose": ("-v",),
}

#: Words in a flag that we lack, and the flags that come nearest in meaning, best first.
_MEANINGS = (
    (
        r"^ct[kv]$|cache-(type|dtype|mode|bits|quant)|kv-?(bits|cache|dtype|quant|type)|^(format|bits)$",
        "--kv-cache-dtype",
    ),
    (r"memory|^mem|vram|^ram$", "--memory --context"),
    (r"^ngl$|gpu|cuda|cpu|device|split|^[tpd]p(-|$)|parallel", "--device --devices"),
    (r"tokens$|predict|^n$", "--max-new-tokens --steps --context"),
    (r"ctx|context|len(gth)?$|window|kv-size", "--context"),
    (r"^u?b$|batch|prefill|chunk|seqs", "--batch --chunk-tokens --passages"),
    (r"^(half|b?fp?16|fp?32|precision)$", "--dtype"),
    (r"greedy|sampl", "--temperature"),
    (r"penalty", "--repetition-penalty"),
    (r"^min-p$|typical", "--top-p"),
    (r"template|^raw$|jinja|^no-cnv$", "--no-chat-template"),
    (r"session|slot-save", "--prompt-cache"),
    (r"^[fp]$|file$|input|dataset|document|^text$|^prompt$", "--prompt-file --text"),
    (r"question|query|message", "--prompt"),
    (r"^o$|^out|^save", "--output --plot --json"),
    (r"branch|commit", "--revision"),
    (r"eager|graph", "--compile"),
)
_WITHOUT_EQUAL = {
    r"remote-code": "kvpack never runs a checkpoint's code.",
    r"^(q|quantization|quantize|load-in-.*)$": "kvpack quantizes the cache, with --kv-cache-dtype, and never weights.",
    r"^fa$|flash|attention-backend|attn-impl": "kvpack chooses the attention backend, and `kvpack plan` says why.",
    r"^(host|port|api-key)$": "`kvpack serve` starts a server.",
}

_OTHER_COMMANDS = {
    **dict.fromkeys(("run", "complete", "infer"), "generate"),
    "chat": "generate --interactive",
    **dict.fromkeys(("formats", "list"), "methods"),
    **dict.fromkeys(("perplexity", "evaluate"), "eval"),
    "benchmark": "bench",
}


class Parser(argparse.ArgumentParser):
    respells = False

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        return super().parse_known_args(self._respelled(args) if self.respells else args, namespace)

    def error(self, message: str) -> NoReturn:
        sentence = message if message.endswith((".", "?")) else f"{message}."
        print_text(f"{self.prog}: error: {sentence} See `{self.prog} --help`.", file=sys.stderr)
        self.exit(2)

    def refuse_command(self, typed: str, commands: Collection[str]) -> NoReturn:
        known = {name: name for name in commands} | _OTHER_COMMANDS
        nearest = difflib.get_close_matches(typed.lower(), known, 1, 0.7)
        advice = f"Did you mean `{known[nearest[0]]}`?" if nearest else f"The commands are {', '.join(commands)}."
        self.error(f"There is no command {quoted(typed)}. {advice}")

    @property
    def flags(self) -> dict[str, argparse.Action]:
        return self._option_string_actions

    def aliases(self) -> dict[str, str]:
        """Other names, and the flag that each stands for here."""
        own = {*self.flags, *(action.metavar for action in self._actions if not action.option_strings)}
        return {alias: flag for flag in ALIASES if flag in own for alias in ALIASES[flag] if alias not in own}

    def _respelled(self, words: Sequence[str]) -> list[str]:
        """The words with this parser's own flags. Declared as options, the aliases would spoil abbreviations."""
        aliases, is_value = self.aliases(), False
        result: list[str] = []
        for index, word in enumerate(words):
            if word == "--":
                return [*result, *words[index:]]
            typed, joined, value = word.partition("=")
            if is_value or not re.fullmatch(r"--?[A-Za-z][\w.-]*", typed):
                result.append(word)
                is_value = False
                continue
            flag = self._own_flag(typed, aliases)
            is_value = not joined and (flag == MODEL or self.flags[flag].nargs != 0)
            result += [value] * len(joined) if flag == MODEL else [flag + joined + value]
        return result

    def _own_flag(self, typed: str, aliases: dict[str, str]) -> str:
        name = typed.replace("_", "-")
        if name in self.flags or name in aliases:
            return aliases.get(name, name)
        if len(longer := [flag for flag in self.flags if flag.startswith(name) and name.startswith("--")]) == 1:
            return longer[0]
        if longer:
            self.error(f"{typed} could be {' or '.join(longer)}")
        advice = _advice(name.lstrip("-").lower(), self.flags, aliases)
        self.error(f"There is no flag {quoted(typed)}. {advice}".strip())


def _advice(name: str, flags: Collection[str], aliases: dict[str, str]) -> str:
    known = {flag.lstrip("-"): flag for flag in flags} | {alias.lstrip("-"): flag for alias, flag in aliases.items()}

    def spelled_like(cutoff: float) -> list[str]:
        return [known[match] for match in difflib.get_close_matches(name, known, 1, cutoff)]

    if not (nearest := spelled_like(0.85)):
        if reasons := [reason for words, reason in _WITHOUT_EQUAL.items() if re.search(words, name)]:
            return reasons[0]
        meant = (flag for words, near in _MEANINGS if re.search(words, name) for flag in near.split())
        nearest = [flag for flag in meant if flag in flags] or spelled_like(0.7)
    if not nearest:
        return ""
    return "Name the model without a flag." if nearest[0] == MODEL else f"Did you mean {nearest[0]}?"
