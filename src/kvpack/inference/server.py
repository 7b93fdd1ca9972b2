"""transformers' own OpenAI-compatible server, with a model that kvpack has loaded and enabled."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from transformers import ContinuousBatchingConfig
from transformers.cli.serve import Serve
from transformers.cli.serving.model_manager import ModelLoader

from kvpack.backends.openmp import dismiss_workers
from kvpack.inference.compiling import compile_step
from kvpack.inference.loading import ModelSource
from kvpack.integrations.transformers import enable
from kvpack.planning import Plan
from kvpack.plumbing.notices import logger

#: The batch sizes that get a compiled step. A smaller batch is padded to the next, and a larger one runs uncompiled.
COMPILED_ROWS = (1, 2, 4, 8)


@dataclass(frozen=True)
class ServerOptions:
    host: str
    port: int
    #: None serves one request at a time.
    batching: ContinuousBatchingConfig | None
    max_model_len: int | None = None
    calibration: str | None = None
    compiles: bool = False
    threads: int | None = None


class Loader(ModelLoader):
    """The server pickles it into the process that runs the model."""

    def __init__(self, source: ModelSource, plan: Plan, options: ServerOptions) -> None:
        super().__init__()
        self.source, self.plan, self.options, self.log_level = source, plan, options, logger.getEffectiveLevel()

    def load_processor(self, model_id: str) -> Any:
        return self.source.tokenizer  # a multimodal checkpoint is served on text

    def _load_model(self, model_id: str, *args: Any, **kwargs: Any) -> Any:
        if not logger.hasHandlers():
            logger.addHandler(logging.StreamHandler())
            logger.setLevel(self.log_level)
        if self.options.threads is not None:
            torch.set_num_threads(self.options.threads)
        model = self.source.load()
        enable(model, self.plan, calibration=self.options.calibration)
        if self.options.compiles and self.options.batching is not None:
            model.init_continuous_batching = partial(_with_compiled_steps, model, model.init_continuous_batching)
        dismiss_workers()
        return model


def _with_compiled_steps(model: Any, start: Any, **settings: Any) -> Any:
    manager = start(**settings)
    for rows in COMPILED_ROWS:
        if rows < 2 * manager.continuous_batching_config.max_requests_per_batch:
            logger.info("Preparing the compiled step for a batch of %s. It is kept on disk.", rows)
            if (step := compile_step(model, rows)) is None:
                break
            manager.batched.compiled[rows] = step.run
    return manager


def serve(source: ModelSource, plan: Plan, options: ServerOptions) -> None:
    """Returns when the server is stopped."""

    class PackedServe(Serve):
        def run(self, *args: Any, **kwargs: Any) -> None:
            self.loader, self.generation_state.cb_config = Loader(source, plan, options), options.batching
            super().run(*args, **kwargs)

    PackedServe(
        f"{source.name}@{source.revision}" if source.revision else source.name,
        continuous_batching=options.batching is not None,
        max_model_len=options.max_model_len,
        host=options.host,
        port=options.port,
    )
