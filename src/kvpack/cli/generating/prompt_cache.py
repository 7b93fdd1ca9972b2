"""What `--prompt-cache` takes from its file, and when it writes that file."""

from __future__ import annotations

import os
from typing import Any

import torch

from kvpack.inference.loading import ModelSource
from kvpack.inference.prefix_folder import common_prefix
from kvpack.inference.prompt_file import load_prompt, save_prompt
from kvpack.inference.session import Session
from kvpack.integrations.transformers import PackedCache
from kvpack.integrations.transformers.layers import stock_nbytes
from kvpack.integrations.transformers.recipe import Recipe
from kvpack.plumbing.notices import logger
from kvpack.plumbing.text import one_line
from kvpack.weights.fingerprint import weights_fingerprint


class PromptCache:
    """Only the first prompt of a run is saved."""

    def __init__(self, path: str, source: ModelSource) -> None:
        self.path = path
        # Packed layers follow their keys to any GPU, but the state that transformers keeps does not.
        is_spread = len(source.devices) > 1
        device = torch.device("cpu") if is_spread else source.device
        self.saved = load_prompt(path, source.config, device) if os.path.exists(path) else None
        if is_spread and self.saved and any(map(stock_nbytes, self.saved.cache.layers)):
            raise ValueError(
                f"'{one_line(path)}' holds recurrent or unpacked layers, which load onto one device only. "
                "Name one with --device, or leave out --prompt-cache."
            )
        self._is_settled = False

    def open_session(self, model: Any, recipe: Recipe, document: list[int]) -> Session:
        """`document` is how the prompt begins whatever the question, or empty without a prompt file."""
        self.document, self._recipe, self._fingerprint = document, recipe, weights_fingerprint(model)
        saved, self.saved = self.saved, None
        if saved is None:
            return Session(model, PackedCache(model.config, recipe))
        saved.check_source(model, recipe, self._fingerprint)
        if not saved.can_be_checked:
            logger.warning("'%s' has version 1, which this model cannot check, so it is not used.", self.path)
            self._is_settled = saved.has_document and not self.document
            return Session(model, PackedCache(model.config, recipe))
        if self.document:
            # A new question alone is not worth writing the whole file again.
            covers = common_prefix(saved.tokens, self.document) == len(self.document)
            self._is_settled = covers and saved.cache.can_crop(len(saved.tokens) - len(self.document))
        elif saved.has_document:
            self._is_settled = True
            logger.warning(
                f"'{one_line(self.path)}' holds a document that is not in this prompt, so the model does not see it. "
                "Pass its --prompt-file again to ask about it. The file stays as it is."
            )
        return Session(model, saved.cache, saved.tokens)

    def length_to_save(self, prompt: list[int], session: Session) -> int:
        """A cache that cannot go back is saved where the document ends, so that it serves any question."""
        is_settled, self._is_settled = self._is_settled, True
        if is_settled:
            return 0
        return common_prefix(prompt, self.document) if self.document and session.forgets() else len(prompt)

    def save(self, session: Session) -> None:
        try:
            save_prompt(
                self.path,
                session.cache,
                session.tokens,
                self._recipe,
                self._fingerprint,
                has_document=bool(self.document),
            )
        except (ValueError, OSError) as error:  # the answer is still worth having
            logger.warning("The prompt was not saved. %s", error)
