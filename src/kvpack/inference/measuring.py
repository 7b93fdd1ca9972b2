"""A checkpoint as the subject of `eval`, `tune` and `calibrate`, and the process in which `measure_mix` measures it."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kvpack.inference.loading import ModelSource, open_model
from kvpack.integrations.transformers import disable, enable
from kvpack.integrations.transformers.reader import ModelReader
from kvpack.measuring.mixes.store import write_measurement
from kvpack.measuring.mixes.survey import measurement_for
from kvpack.measuring.tokens import Tokenizer
from kvpack.plumbing.notices import logger


class Checkpoint:
    default_formats: tuple[str, ...] = ("fp8_e4m3", "int8", "mix4", "pack4", "pack3", "pack2")

    def __init__(self, source: ModelSource) -> None:
        self._source, self.tokenizer = source, Tokenizer.of_transformers(source.tokenizer)
        self.dtype_name, self.positions = source.dtype_name, source.positions
        self.plan, self.check_tokens = source.plan, source.check_tokens

    @contextmanager
    def reading(self, prompts: int = 1) -> Iterator[ModelReader]:
        with reading(self._source.load(), prompts) as reader:
            reader.tokenizer = self.tokenizer
            yield reader


@contextmanager
def reading(model: Any, prompts: int = 1, keeps_queries: bool = True) -> Iterator[ModelReader]:
    """Enables the model with a cache of its own dtype, whatever its checkpoint asks for."""
    plan = enable(model, kv_cache_dtype=str(model.dtype))
    try:
        yield ModelReader(model, plan, prompts, keeps_queries)
    finally:
        disable(model)


def main(name: str, revision: str, dtype: str, device: str, output: str) -> int:
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    try:
        source = open_model(name, dtype=dtype, device=device, revision=revision or None, tokenizer=False, spread=True)
        with reading(source.load(), keeps_queries=False) as reader:
            write_measurement(Path(output), "", measurement_for(reader, source.plan(source.dtype_name)))
    except (ValueError, OSError) as error:
        logger.error("%s", error)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
