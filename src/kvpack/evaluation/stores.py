"""Layer caches that start from a recorded prompt, and let one forward pass stand for many decode steps."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kvpack.backends.call import AttentionOptions
from kvpack.cache.config import LayerCalibration
from kvpack.cache.layer import PLAIN_ATTENTION, LayerCache
from kvpack.calibration.exact import exact_attention, relative_error
from kvpack.methods import LayerFormat

#: A layer's error is judged on every fourth query.
ERROR_STRIDE = 4


@dataclass
class Rows:
    """What one layer saw of some tokens. Tensors are [1, heads, tokens, width]."""

    layer: int
    keys: Tensor
    values: Tensor
    queries: Tensor | None = None  # None where attention is not fused
    options: AttentionOptions = PLAIN_ATTENTION


class PromptCache(LayerCache):
    """Holds what `step` would have left of the prompt, without attending to it again."""

    def __init__(self, prompt: Rows, stored_as: LayerFormat | str, calibration: LayerCalibration | None = None) -> None:
        keys, values = prompt.keys, prompt.values
        super().__init__(
            stored_as,
            keys.shape[1],
            keys.shape[3],
            keys.dtype,
            device=keys.device,
            value_dim=values.shape[3],
            layer=prompt.layer,
            calibration=calibration,
        )
        self.prompt = prompt
        self.append(keys, values, queries=prompt.queries)


class SteppedCache(PromptCache):
    """Runs a chunk as real steps of one token each.

    The tokens are known in advance, and a token depends only on earlier ones. So taking all steps layer by layer gives
    the same numbers as taking all layers step by step, and reads the weights only once.
    """

    #: The keys, values and queries of the last chunk, and its attention.
    latest: tuple[Rows, Tensor] | None = None

    def step(self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions = PLAIN_ATTENTION, **_: Any) -> Tensor:
        steps = zip(q.split(1, 2), k.split(1, 2), v.split(1, 2), strict=True)
        out = torch.cat([LayerCache.step(self, *token, options) for token in steps], 2)
        self.latest = Rows(self.config.layer, k, v, q, options), out
        return out


class SimulatedCache(PromptCache):
    """Torch's attention over rows that `rounding` has changed, the newest too. Without one, this is the exact model.

    Gradients flow through it.
    """

    latest: tuple[Rows, Tensor] | None = None

    def __init__(self, prompt: Rows, rounding: Callable[[Tensor], Tensor] | None = None) -> None:
        self._rounding = rounding or (lambda rows: rows)
        self._keys: list[Tensor] = []
        self._values: list[Tensor] = []
        super().__init__(prompt, "auto")

    def append(self, k: Tensor, v: Tensor, **_: Any) -> None:
        self._keys = [*self._keys, self._rounding(k)]
        self._values = [*self._values, self._rounding(v)]
        super().append(self._keys[-1].detach(), self._values[-1].detach())

    def step(self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions = PLAIN_ATTENTION, **_: Any) -> Tensor:
        self.append(k, v)
        out = exact_attention(q, torch.cat(self._keys, 2), torch.cat(self._values, 2), options)
        if torch.is_grad_enabled() and not out.requires_grad:
            out.requires_grad_()
        self.latest = Rows(self.config.layer, k, v, q, options), out
        return out


def attention_error(prompt: Rows, chunk: Rows, out: Tensor) -> float:
    """How far a layer's output for the chunk after the prompt is from exact attention on the same inputs."""
    assert chunk.queries is not None
    keys, values = torch.cat([prompt.keys, chunk.keys], 2), torch.cat([prompt.values, chunk.values], 2)
    exact = exact_attention(chunk.queries, keys, values, chunk.options, ERROR_STRIDE)
    return relative_error(out[:, :, ::ERROR_STRIDE], exact)
