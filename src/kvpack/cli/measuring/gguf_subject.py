"""A GGUF as the subject of `kvpack eval`, which then runs inside llama.cpp."""

from __future__ import annotations

import argparse
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from kvpack.integrations.llama_cpp.driver import Model
from kvpack.integrations.llama_cpp.installation import Installation
from kvpack.integrations.llama_cpp.reader import GgufReader, tokenizer_of
from kvpack.integrations.llama_cpp.settings import model_files
from kvpack.planning import Plan, plan


class GgufSubject:
    dtype_name = "float16"  # of llama.cpp's own cache, which counts as exact
    default_formats: tuple[str, ...] = ("fp8", "mix4", "pack4", "pack3")

    def __init__(self, args: argparse.Namespace) -> None:
        for name in ("calibration", "quantization_param_path"):
            if getattr(args, name) is not None:
                raise ValueError(f"llama.cpp takes no --{name.replace('_', '-')}. Leave it out.")
        if args.device not in (None, "auto", "cpu"):
            raise ValueError(f"A GGUF runs on the CPU, and not on --device {args.device}.")
        self._plan, self._threads = partial(plan, args.model, "cpu", dtype=args.dtype), args.threads
        self._exact = self.plan(self.dtype_name)
        Installation.find()
        self.positions = self._exact.checkpoint.max_context
        self.tokenizer = tokenizer_of(Model(model_files(self._exact)[0], only_vocabulary=True))

    def plan(self, kv_cache_dtype: Any, log: bool = False, **options: Any) -> Plan:
        return self._plan(kv_cache_dtype, log=log, **options)

    def check_tokens(self, tokens: Iterable[int]) -> None:
        """A GGUF's tokenizer and its weights have one vocabulary."""

    def reading(self) -> AbstractContextManager[GgufReader]:
        return nullcontext(GgufReader(self._exact, self._threads))
