"""What both engines' plugins do as they start. Each passes its own logger, which writes to its engine's log."""

from collections.abc import Iterable
from functools import partial
from importlib import import_module
from logging import Logger
from typing import Any

import torch

from kvpack.backends.selection import BACKENDS
from kvpack.mixes.text import sample_passages


def require_kernels(backends: Iterable[str], needed_by: str, logger: Logger) -> None:
    """Before any weights load."""
    for name in set(backends):
        try:
            import_module(BACKENDS[name].module)
        except ImportError as error:
            raise ValueError(f"{needed_by} needs kvpack's {name} kernels: {error}") from error
        if BACKENDS[name].device_type != "cpu":
            logger.warning("kvpack's %s kernels have never run on a GPU. Check the output before you rely on it.", name)


def passages_for_statistics(tokenizer: Any | None, vocabulary: int, longest: int, logger: Logger) -> list[list[int]]:
    """Of the tokenizer this needs only `encode`, since an engine's may not be transformers'."""
    if tokenizer is not None:
        logger.info("kvpack measures the heads on built-in text.")
        start = [token for token in tokenizer.encode("a")[:1] if token == tokenizer.bos_token_id]
        return sample_passages(partial(tokenizer.encode, add_special_tokens=False), longest, start)
    logger.warning("kvpack has no tokenizer, so it measures the heads on random tokens. A plan file is better.")
    chance = torch.Generator().manual_seed(0)
    return sample_passages(lambda text: torch.randint(vocabulary, (len(text),), generator=chance).tolist(), longest)
