"""All of llama.cpp as a peer: built for this processor, on a checkpoint's own weights, in a process of its own."""

import os
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import ggml_peer

HARNESS = Path(__file__).with_suffix(".cpp")
#: llama.cpp's numbers for the types of a file of weights.
FILE_TYPES = {"f16": 1, "q4_0": 2, "q8_0": 7, "bf16": 32}
PROMPT_CHUNK = 2048  # its default


@dataclass(frozen=True)
class Setting:
    weights: str
    cache: str
    flash: bool  # without flash attention, only the keys take the cache's type

    def __str__(self) -> str:
        return f"{self.weights} weights, {self.cache} {'cache, flash' if self.flash else 'keys, no flash'}"


class Llama:
    def __init__(self, checkpoint: Path, folder: Path, setting: Setting, threads: int) -> None:
        """`folder` keeps the converted weights."""
        keys, values = (ggml_peer.TYPES[name] for name in (setting.cache, setting.cache if setting.flash else "f16"))
        words = [
            harness(),
            "run",
            converted(checkpoint, folder, setting.weights),
            keys,
            values,
            +setting.flash,
            threads,
        ]
        self.process = subprocess.Popen(map(str, words), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def tokens_per_second(self, context: int, tokens: int) -> float:
        return tokens / self._seconds(context, tokens, 1)

    def prompt_seconds(self, tokens: int) -> float:
        return self._seconds(0, tokens, PROMPT_CHUNK)

    def close(self) -> None:
        self.process.communicate()

    def _seconds(self, past: int, tokens: int, chunk: int) -> float:
        print(past, tokens, chunk, file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            raise RuntimeError(f"llama.cpp ended with exit code {self.process.wait()}.")
        return float(line)


@cache
def harness() -> Path:
    libraries = ggml_peer.build().parent
    program = libraries / "llama_peer"
    if not program.exists() or program.stat().st_mtime < HARNESS.stat().st_mtime:
        _run("cmake", "--build", libraries.parent, "--target", "llama", "--parallel", os.cpu_count())
        headers = [f"-I{_sources() / name}" for name in ("include", "ggml/include")]
        linked = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lllama"]
        flags = ["-std=c++17", "-O2", "-Wall", "-Wno-deprecated-declarations"]
        _run(os.environ.get("CXX", "c++"), *flags, *headers, HARNESS, *linked, "-o", program)
    return program


def converted(checkpoint: Path, folder: Path, weights: str) -> Path:
    target, unfinished = folder / f"{weights}.gguf", folder / "unfinished.gguf"
    if not target.exists():
        if weights == "bf16":
            script = _sources() / "convert_hf_to_gguf.py"
            _run(sys.executable, script, checkpoint, "--outtype", weights, "--outfile", unfinished)
        else:
            _run(harness(), "convert", converted(checkpoint, folder, "bf16"), unfinished, FILE_TYPES[weights])
        unfinished.replace(target)
    return target


def _sources() -> Path:
    return ggml_peer.build().parents[2] / "vendor" / "llama.cpp"


def _run(*words: object) -> None:
    done = subprocess.run(map(str, words), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        raise RuntimeError(f"{words[0]} failed:\n{done.stdout[-4000:]}")
