"""How much each head's keys and values matter, for a model that has no backward pass.

One layer at a time reads a coarse cache. Each token's KL is then shared among that layer's heads and sides, by how far
each of them moved the attention output at this token.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from kvpack.cache.config import LayerCalibration
from kvpack.methods import LayerFormat
from kvpack.mixes.divergence import divergence
from kvpack.mixes.reader import Attention, Continuation, Rows, attend_as_decoding, round_trip
from kvpack.mixes.tasks import Tail

#: Coarse, so that one layer's effect stands out from the noise of 16-bit arithmetic.
PROBE_FORMAT = LayerFormat.parse("pack2")


def probe_harms(
    follow: Continuation,
    prompt: dict[int, Rows],
    tail: Tail,
    calibration: dict[int, LayerCalibration],
    advance: Callable[[], None],
) -> dict[int, Tensor]:
    """By layer, [2 sides, kv_heads]: the KL that `PROBE_FORMAT` adds there, summed over the scored tokens.

    `advance` is called once for each layer.
    """
    scored, harms = tail.scored, {}
    exact = follow(tail.tokens, None)[scored]
    for layer, rows in prompt.items():
        probe = _Probe(layer, rows, calibration[layer])
        kl = divergence(exact, follow(tail.tokens, probe)[scored]).float().nan_to_num(0.0, 0.0)
        moved = probe.moved[..., scored]
        harms[layer] = (moved / moved.sum((0, 1)).clamp_min(1e-30) * kl).sum(-1)
        advance()
    return harms


class _Probe:
    #: [2 sides, kv_heads, tokens]: the squared error of the attention output, if only that side were coarse.
    moved: Tensor

    def __init__(self, layer: int, prompt: Rows, calibration: LayerCalibration) -> None:
        self.layer, self.prompt, self.calibration = layer, prompt, calibration

    def __call__(self, call: Attention) -> Tensor | None:
        if call.layer != self.layer:
            return None
        rows = self.prompt.followed_by(call)
        keys, values = (x.to(call.k.dtype) for x in round_trip(rows, PROBE_FORMAT, self.calibration, self.layer))
        errors = torch.stack(
            [
                attend_as_decoding(call.q, coded, rows, call.options).float() - call.out.float()
                for coded in (Rows(keys, rows.values), Rows(rows.keys, values))
            ]
        )
        self.moved = errors[:, 0].unflatten(1, (keys.shape[1], -1)).square().sum((2, 4)).cpu()
        return (call.out + errors.sum(0)).to(call.out.dtype)
