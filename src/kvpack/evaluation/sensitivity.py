"""Estimates how much KL each format adds as each layer's keys and as its values, without running the model for each.

To second order, an error d in a layer's attention output adds (g . d)^2 / 2, on average over gradients g of random
logit directions whose covariance is the Fisher information of the prediction. One backward pass gives g for all
layers, and d is measured through the real kernels.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from kvpack.cache.config import LayerCalibration
from kvpack.evaluation.replay import Replay, stores_of
from kvpack.evaluation.stores import SteppedCache
from kvpack.methods import KVCacheQuantMethodBase, LayerFormat, get_kv_cache_quant_method
from kvpack.pages import Side

DIRECTIONS = 4

Slot = tuple[int, Side]


def measured_harm(
    replay: Replay,
    tail: Sequence[int],
    methods: dict[Slot, list[KVCacheQuantMethodBase]],
    calibration: Sequence[LayerCalibration],
) -> Iterator[tuple[Slot, list[float]]]:
    """The mean KL that each of a slot's methods would add on its own."""
    cache = replay.fork()
    with torch.enable_grad():
        logits = replay.logits(cache, tail)
    latest = {index: store.latest for index, store in stores_of(cache).items()}
    outputs = [out for _, out in latest.values()]
    by_direction = [
        torch.autograd.grad(logits, outputs, direction, retain_graph=True) for direction in _directions(logits.detach())
    ]
    gradients = {index: torch.stack(found).float() for index, *found in zip(latest, *by_direction, strict=True)}

    exact = get_kv_cache_quant_method(str(replay.model.dtype))
    for (index, side), choices in methods.items():
        chunk, exact_out = latest[index]
        harms = []
        for method in choices:
            store = SteppedCache(
                replay.rows[index], replace(LayerFormat(exact, exact), **{side: method}), calibration[index]
            )
            out = store.step(chunk.queries.detach(), chunk.keys.detach(), chunk.values.detach(), chunk.options)
            # Heads err independently, so squaring each on its own has the same mean and less noise.
            effects = (gradients[index] * (out.float() - exact_out.detach().float())).sum(-1)
            harms.append(float(effects.square().sum()) / (2 * DIRECTIONS * len(tail)))
        yield (index, side), harms


def assumed_harm(method: KVCacheQuantMethodBase, side: Side) -> float:
    """A rule of thumb in arbitrary units, for models without gradients: each bit quarters the error."""
    return (2 if side == "keys" else 1) * 4.0**-method.bits


def _directions(logits: Tensor) -> Iterator[Tensor]:
    """Each row has the covariance diag(p) - p p^T."""
    generator, p = torch.Generator().manual_seed(0), logits.softmax(-1)
    for _ in range(DIRECTIONS):
        signs = 2.0 * torch.randint(2, p.shape, generator=generator, dtype=torch.int8).to(p.device) - 1
        spread = p.sqrt() * signs
        yield spread - p * spread.sum(-1, keepdim=True)
