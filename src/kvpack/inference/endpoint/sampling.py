"""Chooses one request's tokens, by its own settings and from its own random numbers."""

from __future__ import annotations

import math
import random
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from kvpack.inference.endpoint.fields import Fields

#: Any lower temperature takes the likeliest token.
_COLDEST = 1e-5


class Sampler:
    """The two penalties of OpenAI count the answer's tokens, and `repetition_penalty` the prompt's too."""

    def __init__(self, fields: Fields, defaults: Any, prompt: list[int]) -> None:
        """`defaults` is the checkpoint's generation config."""

        def setting(name: str, otherwise: float) -> Any:
            return next(x for x in (getattr(fields, name), getattr(defaults, name, None), otherwise) if x is not None)

        asked = (fields.temperature, fields.top_p, fields.top_k, fields.min_p)
        self._temperature = setting("temperature", 1) if defaults.do_sample or asked != (None,) * 4 else 0
        self._top_k, self._top_p, self._min_p = setting("top_k", 0), setting("top_p", 1), setting("min_p", 0)
        self._repetition, self._fields = setting("repetition_penalty", 1), fields
        bias = {int(token): added for token, added in fields.logit_bias.items()}
        bias |= dict.fromkeys(defaults.suppress_tokens or (), -math.inf)
        self._biased, self._bias = torch.tensor(list(bias), dtype=torch.long), torch.tensor(list(bias.values()))
        self._seen, self._counts = set(prompt), Counter[int]()
        # torch would drop all but 32 bits of a seed, and Python its sign.
        seed = random.Random(None if fields.seed is None else str(fields.seed)).getrandbits(32)
        self._chance = torch.Generator().manual_seed(seed)

    def __call__(self, logits: Tensor) -> int:
        scores = logits.to("cpu", torch.float32, copy=True)
        if not scores.max().isfinite():
            raise FloatingPointError("The model's logits are not finite. Try another --dtype or --kv-cache-dtype.")
        if self._repetition != 1:
            seen = scores[tokens := list(self._seen)]
            scores[tokens] = torch.where(seen > 0, seen / self._repetition, seen * self._repetition)
        if (frequency := self._fields.frequency_penalty) or self._fields.presence_penalty:
            counts = torch.tensor(list(self._counts.values()))
            scores[list(self._counts)] -= counts * frequency + self._fields.presence_penalty
        scores[self._biased] += self._bias
        token = int(scores.argmax() if self._temperature < _COLDEST else self._drawn(scores))
        self._seen.add(token)
        self._counts[token] += 1
        return token

    def _drawn(self, scores: Tensor) -> Tensor:
        if 0 < self._top_k < len(scores):
            scores[scores < scores.topk(self._top_k).values[-1]] = -math.inf
        chances = ((scores - scores.max()) / self._temperature).softmax(0)
        least = self._min_p * chances.max()
        if self._top_p < 1:
            # All the tokens below this add up to less than is cut, so they need no sorting.
            ranked = chances[chances >= (1 - self._top_p) / len(chances) / 2].sort(descending=True).values
            least = max(least, ranked[min(int((ranked.cumsum(0) < self._top_p).sum()), len(ranked) - 1)])
        # Each token races with its own number, so rounding that differs from batch to batch seldom changes the winner.
        race = torch.empty_like(chances).exponential_(generator=self._chance).clamp_(min=1e-30)
        return (chances * (chances >= least) / race).argmax()
