"""The work of `kvpack generate`: load, read each prompt, answer, and sum up."""

from __future__ import annotations

import argparse
import json
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, replace
from typing import Any

import torch
from rich.console import Console

from kvpack.backends.torch_names import DTYPES
from kvpack.calibration import load_calibration
from kvpack.cli.console.output import print_json, print_text, progress_bar
from kvpack.cli.console.terminal import Printer, stop_on_interrupt
from kvpack.cli.generating import chat
from kvpack.cli.generating.dialogue import Dialogue
from kvpack.cli.generating.prompt_cache import PromptCache
from kvpack.cli.generating.prompt_limits import PromptLimits, PromptTooLong
from kvpack.cli.generating.report import LABEL_WIDTH, Report, reading_line
from kvpack.inference.compiling import compile_step
from kvpack.inference.loading import ModelSource, open_model
from kvpack.inference.prefix_folder import common_prefix
from kvpack.inference.prompt_file import SavedPrompt
from kvpack.inference.prompts import CHUNK_TOKENS
from kvpack.inference.session import TAIL_TOKENS, Session
from kvpack.integrations.transformers import PackedCache, enable
from kvpack.integrations.transformers.enabling.hooks import enabled_recipe
from kvpack.methods import is_auto
from kvpack.planning import Plan, is_fit
from kvpack.plumbing.notices import logger

# For fewer, a progress bar would only flicker.
BAR_TOKENS = 200


class Generation:
    def __init__(self, args: argparse.Namespace, document: str) -> None:
        """Whatever can be refused is refused before the weights load."""
        self.args = args
        source = _open_model(args)
        self.limits = PromptLimits(source, args.context)
        self.dialogue = Dialogue(source.tokenizer, document, args.system, not args.no_chat_template, args.parse_special)
        self.first_question = self.dialogue.question(args.prompt or "", may_be_formatted=True)

        # Tokenizing a document whole takes much memory, so that comes only once it is known to fit.
        tokens = self.limits.count(document) + len(self.dialogue.prompt_for(self.first_question, with_document=False))
        self.file = None
        if args.prompt_cache is not None:
            self.file = PromptCache(args.prompt_cache, source)
        saved = self.file.saved if self.file else None
        if saved and is_auto(args.dtype):
            source = replace(source, dtype=DTYPES.get(str(saved.facts.get("--dtype")), source.dtype))
        context = args.context or (None if args.interactive else min(tokens + args.max_new_tokens, self.limits.most))
        plan = _plan(source, args.kv_cache_dtype, context, saved)
        self.limits.check_memory(plan, tokens)
        if document or args.prompt:
            self.limits.room_for_answer(self.dialogue.prompt_for(self.first_question), args.max_new_tokens)
        files = {"quantization_param_path": args.quantization_param_path, "calibration": args.calibration}
        load_calibration(plan, log=False, **files)
        if saved:
            saved.check_settings(plan)

        model = source.load()
        self.plan = enable(model, plan, **files)
        recipe = enabled_recipe(model)
        if self.file:
            self.session = self.file.open_session(model, recipe, self.dialogue.document_tokens)
        else:
            self.session = Session(model, PackedCache(model.config, recipe))
        self.step = compile_step(model, waiting=_compiling) if args.compile else None

    def run(self) -> None:
        if self.args.seed is not None:
            torch.manual_seed(self.args.seed)
        if self.args.interactive:
            self._converse()
            return
        report = self._turn(self.first_question)
        if self.args.json:
            print_json(asdict(report))
        _tell("", report.format_line(), report.cache_line(), report.prompt_line(), report.answer_line())

    def _converse(self) -> None:
        report = None
        if self.args.prompt:
            report = self._show_turn(self.first_question)
        elif document := self.dialogue.document_tokens:  # so that the wait comes before the first question
            began = time.perf_counter()
            reused = self._read(document)
            _tell(reading_line("document", len(document), reused, len(document) - reused, time.perf_counter() - began))
        for typed in chat.questions(self.dialogue):
            try:
                self.limits.count(typed)
                report = self._show_turn(self.dialogue.question(typed))
            except PromptTooLong as refusal:
                if not sys.stdin.isatty():
                    raise
                logger.warning("%s Ask something shorter, or make room with /undo or /clear.", refusal)
        if report is not None:
            _tell("", report.format_line(), report.cache_line())

    def _show_turn(self, question: str) -> Report:
        report = self._turn(question)
        if self.args.json:
            print(json.dumps(asdict(report)), flush=True)
        _tell(report.answer_line())
        return report

    @torch.inference_mode()  # spares each of a token's thousands of operations some bookkeeping
    def _turn(self, question: str) -> Report:
        args, session, tokenizer = self.args, self.session, self.dialogue.tokenizer
        prompt = self.dialogue.prompt_for(question)
        room = self.limits.room_for_answer(prompt, args.max_new_tokens)
        began = time.perf_counter()
        with stop_on_interrupt(args.interactive) as stop, self.step.as_forward() if self.step else nullcontext():
            reused = self._read(prompt[:-1])
            read = time.perf_counter()
            streamer = None if args.json else Printer(tokenizer)
            options = _sampling(args, session.model.generation_config, tokenizer)
            answer = session.generate(prompt, max_new_tokens=room, streamer=streamer, stopping_criteria=stop, **options)
        answered = time.perf_counter()

        text = tokenizer.decode(answer, skip_special_tokens=True)
        self.dialogue.record(question, text, answer)
        ends = session.model.generation_config.eos_token_id
        ended = answer[-1] in (ends if isinstance(ends, list) else [ends])
        return Report(
            text=text,
            token_ids=answer,
            finish_reason="stop" if ended else "length" if len(answer) == room else "interrupted",
            kv_cache_dtype=self.plan.kv_cache_dtype,
            backend=self.plan.backend,
            dtype=self.plan.model_dtype,
            compiled=self.step is not None,
            prompt_tokens=len(prompt),
            reused_tokens=reused,
            new_tokens=len(answer),
            cache_tokens=len(session.tokens),
            cache_bytes=session.cache.nbytes,
            cache_bytes_16bit=session.bytes_at_16_bits(),
            prompt_seconds=read - began,
            tokens_per_second=len(answer) / (answered - read),
        )

    def _read(self, prompt: list[int]) -> int:
        """Bring the cache to exactly these tokens. Returns how many were already there."""
        session, chunk = self.session, self.args.chunk_tokens or CHUNK_TOKENS
        shared = common_prefix(session.tokens, prompt)
        if shared < min(self.dialogue.dated_tokens, len(session.tokens), len(prompt)):
            logger.warning("Reading all again: the opening has changed, where the chat template prints the date.")
        if (reused := session.rewind(prompt)) < shared:
            logger.info("Reading %s known tokens again: this cache cannot go back to them.", f"{shared - reused:,}")
        to_save = self.file.length_to_save(prompt, session) if self.file else 0
        marks = []
        if self.args.interactive and session.forgets():
            document = common_prefix(prompt, self.dialogue.document_tokens)
            marks = [document, max(document, len(prompt) - TAIL_TOKENS)]
        with _reading_bar(len(prompt) - reused) as advance:
            for end in sorted(end for end in {to_save, *marks, len(prompt)} if end >= max(reused, 1)):
                session.read(prompt[:end], chunk, advance)
                if self.file and end == to_save > reused:
                    self.file.save(session)
                if end in marks:
                    session.mark()
        return reused


def _open_model(args: argparse.Namespace) -> ModelSource:
    tensor, pipeline = args.tensor_parallel_size, args.pipeline_parallel_size
    count = (tensor or 1) * (pipeline or 1) if tensor or pipeline else None
    options = {"dtype": args.dtype, "device": args.device, "threads": args.threads, "revision": args.revision}
    source = open_model(args.model, spread=count or True, **options)
    if tensor and tensor > 1:
        logger.info("The %d GPUs each take some layers, not some heads: that adds memory, but no speed.", count)
    return source


def _plan(source: ModelSource, request: str | None, context: int | None, saved: SavedPrompt | None) -> Plan:
    """A saved prompt lends its format. For a mix, that is its name and its widths, which need no measuring again."""
    lent = saved.cache.plan if saved else None
    if lent and (request is None or is_fit(request) or request.strip().lower() == lent.kv_cache_dtype):
        return replace(source.plan(lent.spec, log=True, context=context), kv_cache_dtype=lent.kv_cache_dtype)
    return source.plan("auto" if request is None else request, log=True, context=context)


def _reading_bar(tokens: int) -> AbstractContextManager[Callable[[int], None]]:
    return progress_bar("Reading the prompt", tokens) if tokens >= BAR_TOKENS else nullcontext(lambda _: None)


def _compiling() -> AbstractContextManager[object]:
    logger.info("Compiling the decode step, which takes a minute or two. Later runs find it on disk.")
    console = Console(stderr=True)
    return console.status("Compiling") if console.is_terminal else nullcontext()


def _tell(*lines: str) -> None:
    for line in lines:
        print_text(line[LABEL_WIDTH:], line[:LABEL_WIDTH], sys.stderr)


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
