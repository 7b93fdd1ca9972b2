"""One sequence that grows over several prompts, reusing as much of its cache as each new prompt allows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from kvpack.inference.prefix_folder import common_prefix
from kvpack.inference.prompts import read_prompt, rotary_switch
from kvpack.integrations.transformers.cache import PackedCache
from kvpack.integrations.transformers.layers import stock_nbytes


class Session:
    """`tokens` is always what `cache` holds."""

    def __init__(self, model: Any, cache: PackedCache, tokens: list[int] | None = None) -> None:
        self.model, self.cache, self.tokens = model, cache, tokens or []

    def rewind(self, prompt: list[int]) -> int:
        """Keep the prefix in common with `prompt`, or nothing if the cache cannot go back. Returns its length."""
        kept = common_prefix(self.tokens, prompt)
        switch = rotary_switch(self.model.config)
        same_rotation = switch is None or (len(self.tokens) > switch) == (kept > switch) == (len(prompt) > switch)
        if kept and same_rotation and self.cache.can_crop(len(self.tokens) - kept):
            self.cache.crop(kept - len(self.tokens))
        else:
            self.cache.reset()
            kept = 0
        self.tokens = self.tokens[:kept]
        return kept

    def read(self, prompt: list[int], chunk_tokens: int, advance: Callable[[int], None]) -> None:
        """`prompt` begins with the tokens that are already there."""
        if new := prompt[len(self.tokens) :]:
            read_prompt(self.model, torch.tensor([new]), self.cache, chunk_tokens=chunk_tokens, advance=advance)
            self.tokens = list(prompt)

    def generate(self, prompt: list[int], **options: Any) -> list[int]:
        """The new tokens. At least the last token of `prompt` must still be unread."""
        ids = torch.tensor([prompt], device=self.model.device)
        result = self.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            cache=self.cache,
            use_cache=True,
            cache_implementation=None,
            num_beams=1,
            num_return_sequences=1,
            return_dict_in_generate=True,
            **options,
        )
        sequence = result.sequences[0].tolist()
        self.cache = result.cache  # a LongRoPE model starts a new one when it outgrows its short context
        self.tokens = sequence[: int(self.cache.get_seq_length())]
        return sequence[len(prompt) :]

    def forgets(self) -> bool:
        """Whether the cache may be unable to go back by more than a few tokens."""
        return self.cache.has_recurrent_state or any(self.cache.is_sliding)

    def bytes_at_16_bits(self) -> int:
        """What the same tokens would take in a stock 16-bit cache."""
        total = sum(map(stock_nbytes, self.cache.layers))
        for layer in self.cache.packed_layers:
            if layer.store is not None:
                held = layer.store.config
                total += (
                    2
                    * (layer.get_seq_length() - layer.first_column())
                    * held.kv_heads
                    * (held.key_dim + held.value_dim)
                )
        return total
