"""The work of `kvpack generate`: load, read each prompt, answer, and sum up."""

from __future__ import annotations

import argparse
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import StoppingCriteria

from kvpack import planning
from kvpack.calibration import load_calibration
from kvpack.cli.dialogue import Dialogue, Printer, room_for_answer
from kvpack.cli.model_options import set_threads
from kvpack.cli.output import format_bytes, print_json, printable, progress_bar
from kvpack.files import decode_text
from kvpack.integrations.transformers import PackedCache, enable, loading
from kvpack.integrations.transformers.hooks import enabled_recipe
from kvpack.integrations.transformers.prompt_file import load_prompt, save_prompt, weights_fingerprint
from kvpack.integrations.transformers.prompts import CHUNK_TOKENS
from kvpack.integrations.transformers.session import Session, common_prefix
from kvpack.notices import logger
from kvpack.planning.detection import torch_device
from kvpack.torch_names import choose_device

# A tokenizer may join the end of a document with what follows it.
SEAM_TOKENS = 2
# Below about this many tokens, exact rows and unused room can outweigh what a format saves.
SHORT_CONTEXT = 512


class Generation:
    def __init__(self, args: argparse.Namespace, document: str) -> None:
        """Whatever can be refused is refused before the weights load."""
        self.args = args
        set_threads(args)
        config, device = loading.load_config(args.model), choose_device(args.device)
        dtype = loading.choose_dtype(config, args.dtype, device)
        plan = planning.plan(config, [torch_device(device)], args.kv_cache_dtype, dtype=dtype)
        files = {"quantization_param_path": args.quantization_param_path, "calibration": args.calibration}
        load_calibration(plan, log=False, **files)
        self.dialogue = Dialogue(loading.load_tokenizer(args.model), document, args.system, not args.no_chat_template)
        if document or args.prompt:
            room_for_answer(config, len(self.dialogue.prompt_for(args.prompt or "")), args.max_new_tokens)
        saved = None
        if args.prompt_cache is not None and os.path.exists(args.prompt_cache):
            saved = load_prompt(args.prompt_cache, config, device)
            saved.check_settings(plan)

        model = loading.load_weights(args.model, dtype, device)
        enable(model, plan, **files)
        self.recipe = enabled_recipe(model)
        self.fingerprint = weights_fingerprint(model) if args.prompt_cache is not None else None
        self.session = Session(model, PackedCache(model.config, self.recipe))
        if saved is not None:
            saved.check_source(self.recipe, self.fingerprint)
            self.session = Session(model, saved.cache, saved.tokens)
        self.may_save = args.prompt_cache is not None

    def run(self) -> None:
        args = self.args
        if args.seed is not None:
            torch.manual_seed(args.seed)
        if args.prompt or not args.interactive:
            self._turn(args.prompt or "")
        if args.interactive:
            for question in _typed_lines():
                self._turn(question)

    def _turn(self, question: str) -> None:
        args, session, tokenizer = self.args, self.session, self.dialogue.tokenizer
        prompt = self.dialogue.prompt_for(question)
        room = room_for_answer(session.model.config, len(prompt), args.max_new_tokens)
        began = time.perf_counter()
        reused = self._read(prompt[:-1])
        read = time.perf_counter()
        with _stop_on_interrupt(args.interactive) as stop:
            streamer = None if args.json else Printer(tokenizer)
            options = _sampling(args, session.model.generation_config, tokenizer)
            answer = session.generate(prompt, max_new_tokens=room, streamer=streamer, stopping_criteria=stop, **options)
        answered = time.perf_counter()

        text = tokenizer.decode(answer, skip_special_tokens=True)
        self.dialogue.record(question, text)
        report = {
            "text": text,
            "token_ids": answer,
            "kv_cache_dtype": self.recipe.plan.kv_cache_dtype,
            "backend": self.recipe.plan.backend,
            "dtype": self.recipe.plan.model_dtype,
            "prompt_tokens": len(prompt),
            "reused_tokens": reused,
            "new_tokens": len(answer),
            "cache_tokens": len(session.tokens),
            "cache_bytes": session.cache.nbytes,
            "cache_bytes_16bit": session.bytes_at_16_bits(),
            "prompt_seconds": read - began,
            "tokens_per_second": len(answer) / (answered - read),
        }
        if args.json and args.interactive:
            print(json.dumps(report), flush=True)
        elif args.json:
            print_json(report)
        print(printable(_summary(report)), file=sys.stderr)

    def _read(self, prompt: list[int]) -> int:
        """Bring the cache to exactly these tokens, saving the first turn's. Returns how many were already there."""
        session, chunk = self.session, self.args.chunk_tokens or CHUNK_TOKENS
        held, to_save = session.tokens, self._part_to_save(prompt)
        reused = session.rewind(prompt)
        if reused < (shared := common_prefix(held, prompt)):
            logger.info("Reading %s known tokens again: this model's cache cannot go back to them.", f"{shared:,}")
        with progress_bar("Reading the prompt", len(prompt) - reused) as advance:
            if len(to_save) > reused and self.fingerprint:
                session.read(to_save, chunk, advance)
                try:
                    save_prompt(self.args.prompt_cache, session.cache, to_save, self.recipe, self.fingerprint)
                except (ValueError, OSError) as error:  # the answer is still worth having
                    logger.warning("The prompt was not saved. %s", error)
            session.read(prompt, chunk, advance)
        return reused

    def _part_to_save(self, prompt: list[int]) -> list[int]:
        """A cache that cannot go back is saved where the document ends, so that it serves any question."""
        first_turn, self.may_save = self.may_save, False
        if first_turn and self.dialogue.document and self.session.forgets():
            shared = common_prefix(self.dialogue.prompt_for("A"), self.dialogue.prompt_for("1"))
            return prompt[: max(min(shared, common_prefix(self.dialogue.prompt_for(""), prompt)) - SEAM_TOKENS, 0)]
        return prompt if first_turn else []


def _sampling(args: argparse.Namespace, defaults: Any, tokenizer: Any) -> dict[str, Any]:
    chosen = {"temperature": args.temperature, "top_p": args.top_p, "top_k": args.top_k}
    options = {name: value for name, value in chosen.items() if value is not None}
    if args.temperature == 0:
        options = dict.fromkeys(chosen) | {"do_sample": False}
    elif options:
        options["do_sample"] = True
    if args.repetition_penalty is not None:
        options["repetition_penalty"] = args.repetition_penalty
    if defaults.pad_token_id is None:  # a single sequence needs none, but transformers would warn
        options["pad_token_id"] = tokenizer.eos_token_id
    return options


def _summary(report: dict[str, Any]) -> str:
    size, plain = report["cache_bytes"], report["cache_bytes_16bit"]
    ratio = f"{plain / size:.1f}x smaller" if 0 < size <= plain else f"{size / max(plain, 1):.1f}x larger"
    if size > plain and report["cache_tokens"] < SHORT_CONTEXT:
        ratio += "; the saving comes with longer texts"
    unread = report["prompt_tokens"] - 1 - report["reused_tokens"]
    prompt = f"{report['prompt_tokens']:,} tokens"
    if report["reused_tokens"]:
        prompt += f", {report['reused_tokens']:,} reused"
    if unread:
        prompt += f", read at {unread / report['prompt_seconds']:,.0f} tokens/s"
    return (
        f"\nformat   {report['kv_cache_dtype']}, on the {report['backend']} backend, model in {report['dtype']}"
        f"\ncache    {format_bytes(size)} for {report['cache_tokens']:,} tokens, "
        f"against {format_bytes(plain)} at 16 bits ({ratio})"
        f"\nprompt   {prompt}"
        f"\nanswer   {report['new_tokens']:,} tokens, at {report['tokens_per_second']:,.1f} tokens/s"
    )


def _typed_lines() -> Iterator[str]:
    if typed := sys.stdin.isatty():
        print("Type a line to send it. Ctrl-C stops an answer, and Ctrl-D ends.", file=sys.stderr)
    while True:
        if typed:
            print("\n> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.buffer.readline()):
            return
        if question := decode_text(line, "stdin").strip():
            yield question


class _Interrupted(StoppingCriteria):
    pressed = False

    def __call__(self, input_ids: torch.Tensor, scores: Any, **kwargs: Any) -> Any:
        return torch.full((len(input_ids),), self.pressed, device=input_ids.device)


@contextmanager
def _stop_on_interrupt(wanted: bool) -> Iterator[list[StoppingCriteria]]:
    """Ctrl-C ends the answer between two steps, which leaves the cache whole for the next turn."""
    if not wanted or threading.current_thread() is not threading.main_thread():
        yield []
        return
    stop = _Interrupted()
    earlier = signal.signal(signal.SIGINT, lambda *_: setattr(stop, "pressed", True))
    try:
        yield [stop]
    finally:
        signal.signal(signal.SIGINT, earlier)
