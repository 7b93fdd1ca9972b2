"""llama.cpp in this process, through csrc/ggml/driver.cpp."""

from __future__ import annotations

import ctypes
import os
import weakref
from collections.abc import Sequence
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvpack.integrations.llama_cpp.installation import Installation
from kvpack.integrations.llama_cpp.settings import FORMAT_VARIABLE
from kvpack.plumbing.text import one_line

MICRO_BATCH = 512
Watch = ctypes.CFUNCTYPE(None, c_int, c_int, c_void_p, POINTER(c_int64), POINTER(c_size_t), c_bool, c_float, c_float)
_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, and then the arguments
    "kvpack_load_model": (c_void_p, c_char_p, c_char_p, c_bool),
    "kvpack_new_context": (c_void_p, c_void_p, c_char_p, c_char_p, Watch, *[c_int] * 3, *[c_bool] * 4),
    "kvpack_decode": (c_int, c_void_p, c_void_p, c_int),
    "llama_model_free": (None, c_void_p),
    "llama_free": (None, c_void_p),
    "llama_model_get_vocab": (c_void_p, c_void_p),
    "llama_model_chat_template": (c_char_p, c_void_p, c_char_p),
    "llama_chat_apply_template": (c_int, c_char_p, c_void_p, c_size_t, c_bool, c_char_p, c_int),
    "llama_vocab_n_tokens": (c_int, c_void_p),
    "llama_vocab_is_eog": (c_bool, c_void_p, c_int),
    "llama_tokenize": (c_int, c_void_p, c_char_p, c_int, c_void_p, c_int, c_bool, c_bool),
    "llama_detokenize": (c_int, c_void_p, c_void_p, c_int, c_char_p, c_int, c_bool, c_bool),
    "llama_get_logits_ith": (POINTER(c_float), c_void_p, c_int),
    "llama_get_memory": (c_void_p, c_void_p),
    "llama_memory_seq_pos_max": (c_int, c_void_p, c_int),
    "llama_state_seq_get_size": (c_size_t, c_void_p, c_int),
    "llama_state_seq_get_data": (c_size_t, c_void_p, c_void_p, c_size_t, c_int),
    "llama_state_seq_set_data": (c_size_t, c_void_p, c_void_p, c_size_t, c_int),
}


@cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(Installation.find().driver, ctypes.RTLD_GLOBAL)  # the backend finds ggml in the global scope
    for name, (result, *arguments) in _SIGNATURES.items():
        getattr(loaded, name).restype, getattr(loaded, name).argtypes = result, arguments
    return loaded


class Model:
    def __init__(self, path: Path, with_backend: bool = True, only_vocabulary: bool = False) -> None:
        backend = os.fsencode(Installation.find().backend) if with_backend else None
        self.handle = library().kvpack_load_model(os.fsencode(path), backend, only_vocabulary)
        if not self.handle:
            raise ValueError(f"llama.cpp cannot load '{one_line(path)}', as the lines above say.")
        weakref.finalize(self, library().llama_model_free, self.handle)
        self.vocabulary = library().llama_model_get_vocab(self.handle)
        self.vocabulary_size: int = library().llama_vocab_n_tokens(self.vocabulary)

    def encode(self, text: str, with_start: bool = False, parse_special: bool = False) -> list[int]:
        data = text.encode()
        tokens = (c_int * (4 * len(data) + 16))()
        count = library().llama_tokenize(
            self.vocabulary, data, len(data), tokens, len(tokens), with_start, parse_special
        )
        return tokens[:count]

    def decode(self, tokens: Sequence[int]) -> str:
        ids, text = (c_int * len(tokens))(*tokens), ctypes.create_string_buffer(256 * len(tokens) + 1)
        size = library().llama_detokenize(self.vocabulary, ids, len(ids), text, len(text), False, True)
        return text.raw[:size].decode(errors="replace")

    def ends_answer(self, token: int) -> bool:
        return library().llama_vocab_is_eog(self.vocabulary, token)

    def chat_around(self, message: str) -> str | None:
        """The prompt for one message of a user, if the model has a template of a kind that libllama knows."""
        template, text = library().llama_model_chat_template(self.handle, None), ctypes.create_string_buffer(2**16)
        chat = (c_char_p * 2)(b"user", message.encode())
        size = library().llama_chat_apply_template(template, chat, 1, True, text, len(text)) if template else -1
        return text.raw[:size].decode(errors="replace") if size > 0 else None


class Session:
    """A llama_context. Its cache is a kv_cache_dtype of the backend, or llama.cpp's own types for keys and values."""

    def __init__(
        self,
        model: Model,
        cache: str | tuple[str, str],
        cells: int,
        threads: int,
        *,
        sequences: int = 1,
        flash: bool = True,
        unified: bool = True,
        hollow: bool = False,
        watch: Any = None,
    ) -> None:
        self.model, self._watch, packed = model, Watch(watch or 0), isinstance(cache, str)
        os.environ[FORMAT_VARIABLE] = cache if isinstance(cache, str) else "pack4"
        types = map(str.encode, ("f16", "f16") if packed else cache)
        settings = (cells, sequences, threads, packed, flash, unified, hollow)
        self.handle = library().kvpack_new_context(model.handle, *types, self._watch, *settings)
        if not self.handle:
            raise ValueError(f"llama.cpp cannot make a cache of {cells:,} tokens, as the lines above say.")
        self.close = weakref.finalize(self, library().llama_free, self.handle)
        self.memory = library().llama_get_memory(self.handle)

    def length(self, sequence: int = 0) -> int:
        return library().llama_memory_seq_pos_max(self.memory, sequence) + 1

    def run(self, entries: Sequence[tuple[int, int, int, bool]]) -> NDArray[np.float32]:
        """Each is a token, its position, its sequence and whether its logits are wanted. Gives [wanted, vocabulary]."""
        table, size = np.array(entries, np.int32), self.model.vocabulary_size
        if status := library().kvpack_decode(self.handle, table.ctypes.data, len(table)):
            raise ValueError(f"llama.cpp failed to run {len(table)} tokens, with status {status}.")
        rows = [library().llama_get_logits_ith(self.handle, index) for index in table[:, 3].nonzero()[0].tolist()]
        return np.array([np.ctypeslib.as_array(row, (size,)) for row in rows], np.float32).reshape(-1, size)

    def read(self, tokens: Sequence[int], sequence: int = 0) -> None:
        for first in range(0, len(tokens), MICRO_BATCH):
            part = enumerate(tokens[first : first + MICRO_BATCH], self.length(sequence))
            self.run([(token, position, sequence, False) for position, token in part])

    def predict(self, tokens: Sequence[int], sequence: int = 0) -> NDArray[np.float32]:
        return self.run([(token, at, sequence, True) for at, token in enumerate(tokens, self.length(sequence))])

    def save(self, sequence: int = 0) -> NDArray[np.uint8]:
        state = np.empty(library().llama_state_seq_get_size(self.handle, sequence), np.uint8)
        library().llama_state_seq_get_data(self.handle, state.ctypes.data, len(state), sequence)
        return state

    def restore(self, state: NDArray[np.uint8], sequence: int = 0) -> None:
        if not library().llama_state_seq_set_data(self.handle, state.ctypes.data, len(state), sequence):
            raise ValueError("llama.cpp could not restore a sequence.")
