"""Runs requests on a thread of their own: in transformers' continuous batches, or one at a time."""

from __future__ import annotations

import queue
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching.continuous_api import OutputRouter
from transformers.generation.continuous_batching.utils import WorkloadHints

from kvpack.backends.openmp import dismiss_workers
from kvpack.inference.compiling import compile_step
from kvpack.inference.endpoint.stored import StoredPages, StoredSessions
from kvpack.inference.prefix_folder import PrefixFolder
from kvpack.inference.prompt_file import identity_of
from kvpack.inference.session import TAIL_TOKENS, Session
from kvpack.integrations.transformers import PackedCache
from kvpack.integrations.transformers.enabling.hooks import enabled_recipe
from kvpack.methods.pages import PAGE_TOKENS
from kvpack.plumbing.notices import logger

#: The batch sizes that get a compiled step. A smaller batch is padded to the next, and a larger one runs uncompiled.
COMPILED_ROWS = (1, 2, 4, 8)
#: A shorter prompt is read again sooner than it is stored.
SHORTEST_STORED = 2 * PAGE_TOKENS


@dataclass(eq=False)
class Job:
    prompt: list[int]
    max_tokens: int
    ends: set[int]
    sample: Callable[[Tensor], int]
    #: Is given each token on the engine's thread, and then None or what went wrong.
    send: Callable[[int | Exception | None], object]
    cached: int | None = None
    is_cancelled: bool = False
    name: str = field(default_factory=lambda: uuid.uuid4().hex)


class Held(NamedTuple):
    tokens: int
    bytes: int
    bytes_16bit: int


class Engine(Protocol):
    #: The most tokens of a prompt and its answer.
    context: int

    def submit(self, job: Job) -> None: ...
    def cancel(self, job: Job) -> None: ...
    def is_alive(self) -> bool: ...
    def held(self) -> Held: ...
    def close(self) -> None: ...


class Batches(OutputRouter):
    def __init__(
        self, model: Any, settings: ContinuousBatchingConfig, context: int, folder: PrefixFolder | None, compiles: bool
    ) -> None:
        super().__init__()
        self._jobs: dict[str, Job] = {}
        self._manager = model.init_continuous_batching(GenerationConfig(), settings, WorkloadHints(context, 0))
        self._manager.output_router, batched = self, self._manager.batched
        self._manager.warmup()
        processor = self._manager.batch_processor
        processor.inputs_and_outputs.choose, processor.watches_weights = self._choose, False
        self._books = processor.cache
        self.context = min(context, self._books.max_single_request_tokens)
        if folder is not None:
            self._books.archive = StoredPages(folder, identity_of(model, enabled_recipe(model)), batched.served)
        for rows in COMPILED_ROWS if compiles else ():
            if rows < 2 * self._manager.continuous_batching_config.max_requests_per_batch:
                logger.info("Preparing the compiled step for a batch of %s. It is kept on disk.", rows)
                if (step := compile_step(model, rows)) is None:
                    break
                batched.compiled[rows] = step.run
        self._manager.start()

    def submit(self, job: Job) -> None:
        self._jobs[job.name] = job
        if not self._manager.add_request(job.prompt, job.name, job.max_tokens, eos_token_id=list(job.ends)):
            job.send(RuntimeError("The engine has stopped."))

    def cancel(self, job: Job) -> None:
        if self._jobs.pop(job.name, None):
            self._manager.cancel_request(job.name)

    def is_alive(self) -> bool:
        return self._manager.is_running()

    def held(self) -> Held:
        served, pool = self._manager.batched.served, self._books.num_sectors  # a sector is one block
        pages = round(pool * (1 - self._books.compute_free_capacity()))
        values = sum(s.config.kv_heads * (s.config.key_dim + s.config.value_dim) for s in served.stores.values())
        size = pages * served.page_bytes() + len(self._manager.batched.slots) * served.slot_bytes()
        return Held(pages * PAGE_TOKENS, size, 2 * values * pages * PAGE_TOKENS)

    def close(self) -> None:
        self._manager.stop(hard_stop=True)

    def deliver(self, output: Any) -> None:
        """Called by the manager when a request has ended."""
        if job := self._jobs.pop(output.request_id, None):
            job.send(None if output.error is None else RuntimeError(output.error))

    def deliver_batch(self, outputs: list[Any]) -> None:
        for output in outputs:
            self.deliver(output)

    def _choose(self, request: str, logits: Tensor) -> int:
        if (job := self._jobs.get(request)) is None:
            return 0
        if job.cached is None:
            job.cached = self._books.requests[request].hit
        try:
            job.send(token := job.sample(logits))
        except FloatingPointError as error:
            self.cancel(job)
            job.send(error)
            return 0
        return token


class _Cancelled(Exception):
    pass


class Turns:
    """One request at a time, on one cache that keeps what the next prompt shares with the last."""

    def __init__(self, model: Any, chunk_tokens: int, context: int, folder: PrefixFolder | None) -> None:
        self.context, self._chunk_tokens, self._held = context, chunk_tokens, Held(0, 0, 0)
        self._stored = folder and StoredSessions(folder, identity_of(model, enabled_recipe(model)))
        self._session = Session(model, PackedCache(model.config, enabled_recipe(model)))
        self._waiting: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work)
        dismiss_workers()
        self._thread.start()

    def submit(self, job: Job) -> None:
        self._waiting.put(job)

    def cancel(self, job: Job) -> None:
        job.is_cancelled = True

    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def held(self) -> Held:
        return self._held

    def close(self) -> None:
        self._waiting.put(None)
        self._thread.join()

    @torch.inference_mode()
    def _work(self) -> None:
        while job := self._waiting.get():
            failure = None
            try:
                with suppress(_Cancelled):
                    self._answer(job)
            except Exception as error:  # the next request starts afresh
                logger.exception("A request failed.")
                failure, model = error, self._session.model
                self._session = Session(model, PackedCache(model.config, enabled_recipe(model)))
            self._held = Held(len(self._session.tokens), self._session.cache.nbytes, self._session.bytes_at_16_bits())
            job.send(failure)

    def _answer(self, job: Job) -> None:
        def go_on(_: int = 0) -> None:
            if job.is_cancelled:
                raise _Cancelled

        go_on()
        # A long prompt is marked and stored before its tail, so that it has one answer: cold, from memory or from disk.
        is_long = len(job.prompt) >= SHORTEST_STORED
        head, held = job.prompt[: -TAIL_TOKENS if is_long else -1], self._session.tokens
        if len(head) < len(held) < len(job.prompt) and job.prompt[: len(held)] == held:
            head = list(held)
        self._session.rewind(head)
        if self._stored and is_long:
            self._session = self._stored.better_than(self._session, head)
        session = self._session
        job.cached = session.rewind(head)
        session.read(head, self._chunk_tokens, go_on)
        if is_long:
            session.mark()
        if self._stored and is_long:
            self._stored.keep(session)
        logits: Any = session.read(job.prompt, self._chunk_tokens, go_on)
        for left in reversed(range(job.max_tokens)):
            job.send(token := job.sample(logits))
            if token in job.ends or not left:
                return
            go_on()
            logits = session.append(token)
