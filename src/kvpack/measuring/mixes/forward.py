"""What an error in each head's output costs, for a model that has no backward pass.

One layer at a time reads a coarse cache. Each token's KL, over how far that layer's output moved there, is the price.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from kvpack.cache.config import LayerCalibration
from kvpack.measuring.divergence import divergence
from kvpack.measuring.mixes.harms import Watched, movements
from kvpack.measuring.reader import Attention, Candidate, Context, Reader
from kvpack.measuring.rows import Rows
from kvpack.measuring.tasks import Trial
from kvpack.methods import CacheSpec, LayerFormat

#: Coarse, so that one layer's effect stands out from the noise of 16-bit arithmetic.
PROBE_FORMAT = LayerFormat.parse("pack2")
NOISE_SHARE = 0.01


def watch_probes(
    reader: Reader,
    exact: Context,
    trial: Trial,
    prompt: dict[int, Rows],
    calibration: Sequence[LayerCalibration],
    unquantized: LayerFormat,
) -> Iterator[list[Watched]]:
    """For each layer of `prompt`, which has the rows of the trial's prompt as `exact` has read it."""
    references = []
    for tail in trial.tails:
        calls: list[Attention] = []
        exact.rewind()
        references.append((tail, exact.feed(tail.tokens, calls.append)[tail.scored], calls))
    for layer, rows in prompt.items():
        spec = CacheSpec(unquantized, ((layer, PROBE_FORMAT),))
        coarse, watched = reader.read(trial.prompt, Candidate(spec, calibration, sees_queries=False)), []
        for tail, reference, calls in references:
            coarse.rewind()
            kl, own = torch.zeros(len(tail.tokens)), [call for call in calls if call.layer == layer]
            kl[tail.scored] = divergence(reference, coarse.feed(tail.tokens)[tail.scored]).float().nan_to_num(0, 0)
            moved = torch.stack(list(movements(rows, own, PROBE_FORMAT.keys, calibration[layer])))
            squares = moved.square().nansum((0, 1, 2, 3, 5)).cpu()
            # Where the exact rows hide a layer's pages, its KL is only the noise of the arithmetic.
            price = kl / (squares + NOISE_SHARE * squares.mean()).clamp_min(1e-20)
            watched += [Watched(tail.task, call, price) for call in own]
        yield watched
