"""How much each head's keys and values matter, for a model that has no backward pass.

One layer at a time reads a coarse cache. Each token's KL is then shared among that layer's heads and sides, by how far
each of them moved the attention output at this token.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from kvpack.cache.config import LayerCalibration
from kvpack.measuring.divergence import divergence
from kvpack.measuring.reader import Attention, Candidate, Context, Reader
from kvpack.measuring.rows import Rows, attend_as_decoding, round_trip
from kvpack.measuring.tasks import Tail, Trial
from kvpack.methods import CacheSpec, LayerFormat

#: Coarse, so that one layer's effect stands out from the noise of 16-bit arithmetic.
PROBE_FORMAT = LayerFormat.parse("pack2")


def probe_harms(
    reader: Reader,
    exact: Context,
    trial: Trial,
    prompt: dict[int, Rows],
    calibration: Sequence[LayerCalibration],
    unquantized: LayerFormat,
    advance: Callable[[], None],
) -> Iterator[tuple[str, int, Tensor]]:
    """For each task and layer, [2 sides, kv_heads]: the KL that `PROBE_FORMAT` adds, summed over the scored tokens.

    `exact` has read the trial's prompt, whose rows are `prompt`. `advance` is called once for each layer.
    """
    references: list[tuple[Tail, Tensor, dict[int, Tensor]]] = []
    for tail in trial.tails:
        moved: dict[int, Tensor] = defaultdict(lambda: torch.zeros(()))
        exact.rewind()
        logits = exact.feed(tail.tokens, partial(_note_movement, moved, prompt, calibration))
        references.append((tail, logits[tail.scored], moved))
    for layer in prompt:
        spec = CacheSpec(unquantized, ((layer, PROBE_FORMAT),))
        coarse = reader.read(trial.prompt, Candidate(spec, calibration, sees_queries=False))
        for tail, reference, moved in references:
            coarse.rewind()
            kl = divergence(reference, coarse.feed(tail.tokens)[tail.scored]).float().nan_to_num(0.0, 0.0)
            shares = moved[layer][..., tail.scored]
            yield tail.task, layer, (shares / shares.sum((0, 1)).clamp_min(1e-30) * kl).sum(-1)
        advance()


def _note_movement(
    moved: dict[int, Tensor], prompt: dict[int, Rows], calibration: Sequence[LayerCalibration], call: Attention
) -> None:
    """Adds [2 sides, kv_heads, tokens]: the squared error of the attention output, if only that side were coarse."""
    rows = prompt[call.layer].followed_by(call.k, call.v)
    keys, values = (x.to(call.k.dtype) for x in round_trip(rows, PROBE_FORMAT, calibration[call.layer], call.latent))
    outputs = [attend_as_decoding(call, coded, rows) for coded in (Rows(keys, rows.values), Rows(rows.keys, values))]
    errors = torch.cat(outputs).float() - attend_as_decoding(call, rows).float()
    moved[call.layer] = moved[call.layer] + errors.unflatten(1, (keys.shape[1], -1)).square().sum((2, 4)).cpu()
