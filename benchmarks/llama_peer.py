"""All of llama.cpp in a process of its own, on one of its own caches or on kvpack's backend."""

import json
import subprocess
import sys
import time
from ctypes import c_void_p
from dataclasses import astuple, dataclass
from pathlib import Path

import numpy as np

from kvpack.integrations.llama_cpp.driver import MICRO_BATCH, Model, Session, library
from kvpack.planning import plan

#: llama.cpp's cache types, and whether flash attention is on. Without it only the keys are quantized.
FORMS = [(name, flash) for flash in (True, False) for name in ("f16", "q8_0", "q4_0")]
_ROOM = 256  # cells beyond the past


@dataclass(frozen=True)
class Setting:
    weights: str
    cache: str
    flash: bool = True

    @property
    def is_kvpack(self) -> bool:
        return (self.cache, self.flash) not in FORMS

    def __str__(self) -> str:
        return f"{self.weights} weights, {self.cache} {'cache, flash' if self.flash else 'keys, no flash'}"


class Llama:
    def __init__(self, model: Path, setting: Setting, threads: int) -> None:
        words = [sys.executable, __file__, json.dumps([str(model), astuple(setting), threads])]
        self.process = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def tokens_per_second(self, context: int, tokens: int, chunk: int = 1) -> float:
        print(context, tokens, chunk, file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            raise RuntimeError(f"llama.cpp ended with exit code {self.process.wait()}.")
        return tokens / float(line)

    def prompt_seconds(self, tokens: int) -> float:
        return tokens / self.tokens_per_second(0, tokens, MICRO_BATCH)

    def close(self) -> None:
        self.process.communicate()


def _session_after(past: int, room: int, path: str, model: Model, setting: Setting, threads: int) -> Session:
    """The past takes no minutes to compute. llama.cpp's is zeros, which cost it as much as any others."""
    types = ("f16", "f16") if setting.is_kvpack else (setting.cache, setting.cache if setting.flash else "f16")
    session = Session(model, setting.cache if setting.is_kvpack else types, past + room, threads, flash=setting.flash)
    if past:
        hollow = Session(model, types, past + room, threads, flash=setting.flash, hollow=True)
        hollow.read([0] * past)
        state = hollow.save()
        hollow.close()
        if setting.is_kvpack:
            _fill_with_noise(state, past, path)
        session.restore(state)
    session.predict([0])  # maps the weights in
    return session


def _fill_with_noise(state: np.ndarray, past: int, path: str) -> None:
    """kvpack's kernels do more work where attention is uneven. A state ends with each tensor, after 12 bytes."""
    layers = plan(path, log=False).layers
    count = past * layers[0].geometry.kv_heads * layers[0].geometry.key_dim
    noise = (2 * np.random.default_rng(0).standard_normal(count, np.float32)).astype(np.float16).view(np.uint8)
    for end in range(len(state), 0, -len(noise) - 12)[: 2 * len(layers)]:
        assert not state[end - len(noise) : end].any()
        state[end - len(noise) : end] = noise


def _answer_lines(path: str, setting: Setting, threads: int) -> None:
    """Answers each line "PAST TOKENS CHUNK" with the seconds for TOKENS more after PAST, taken CHUNK at a time."""
    model, random, sessions = Model(Path(path), setting.is_kvpack), np.random.default_rng(0), {}
    for line in sys.stdin:
        past, count, chunk = map(int, line.split())
        if (key := (past, max(count, _ROOM))) not in sessions:
            sessions[key] = _session_after(*key, path, model, setting, threads)
        session, tokens = sessions[key], random.integers(model.vocabulary_size, size=count).tolist()
        library().llama_memory_seq_rm(c_void_p(session.memory), 0, past, -1)
        start = time.perf_counter()
        for first in range(0, count, chunk):
            part = list(enumerate(tokens[first : first + chunk], past + first))
            session.run([(token, at, 0, at == part[-1][0]) for at, token in part])
        print(time.perf_counter() - start, flush=True)
        assert session.length() == past + count


if __name__ == "__main__":
    file, fields, thread_count = json.loads(sys.argv[1])
    _answer_lines(file, Setting(*fields), thread_count)
