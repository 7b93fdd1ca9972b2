"""One sequence that grows over several prompts, reusing as much of its cache as each new prompt allows."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kvpack.inference.prefix_folder import common_prefix
from kvpack.inference.prompts import CHUNK_TOKENS, read_prompt, rotary_switch
from kvpack.integrations.transformers.cache import PackedCache
from kvpack.integrations.transformers.layers import stock_nbytes

#: A template may rewrite the end of a prompt in the next one, as when it drops a think block. This is before that.
TAIL_TOKENS = 32
#: Each mark holds a copy of the recurrent states and the exact rows. The first and the latest are kept.
MOST_MARKS = 4


class Session:
    """`tokens` is always what `cache` holds."""

    def __init__(self, model: Any, cache: PackedCache, tokens: list[int] | None = None) -> None:
        self.model, self.cache, self.tokens = model, cache, tokens or []
        self._marks: dict[int, PackedCache] = {}  # by length
        self._switch = rotary_switch(model.config)

    def mark(self) -> None:
        """Keep a copy of the cache, so that `rewind` can come back here even if the cache forgets."""
        self._marks[len(self.tokens)] = copy.deepcopy(self.cache)
        if len(self._marks) > MOST_MARKS:
            del self._marks[sorted(self._marks)[1]]

    def rewind(self, prompt: list[int]) -> int:
        """Keep as much of the prefix in common with `prompt` as the cache can go back to. Returns its length."""
        kept, held = common_prefix(self.tokens, prompt), len(self.tokens)
        self._marks = {n: c for n, c in self._marks.items() if n <= kept and self._rotate_alike(n, len(prompt))}
        croppable = kept and self._rotate_alike(held, kept, len(prompt)) and self.cache.can_crop(held - kept)
        if croppable and kept not in self._marks:
            self.cache.crop(kept - held)
        elif kept := max(self._marks, default=0):
            self.cache = copy.deepcopy(self._marks[kept])
        else:
            self.cache.reset()
        self.tokens = self.tokens[:kept]
        return kept

    def read(
        self, prompt: list[int], chunk_tokens: int = CHUNK_TOKENS, advance: Callable[[int], None] = lambda _: None
    ) -> Tensor | None:
        """The next token's logits, if anything was new. `prompt` begins with the tokens that are already there."""

        def count(read: int) -> None:  # `advance` may stop the reading
            self.tokens = prompt[: len(self.tokens) + read]
            advance(read)

        if not self._rotate_alike(len(self.tokens), len(prompt)):
            self.rewind([])
        if not (new := prompt[len(self.tokens) :]):
            return None
        return read_prompt(self.model, torch.tensor([new]), self.cache, chunk_tokens=chunk_tokens, advance=count)[0]

    def append(self, token: int) -> Tensor | None:
        """As `read`, but without its care for a prompt's large activations."""
        if len(self.tokens) == self._switch:
            return self.read([*self.tokens, token])
        ids = torch.tensor([[token]], device=self.model.device)
        logits = self.model(ids, cache=self.cache, use_cache=True).logits[0, -1]
        self.tokens.append(token)
        return logits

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

    def _rotate_alike(self, *lengths: int) -> bool:
        return self._switch is None or len({length > self._switch for length in lengths}) == 1
