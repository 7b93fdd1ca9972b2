"""Measures a model: its heads' statistics, and the KL that each format would add in each head."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kvpack.cache.config import LayerCalibration
from kvpack.calibration.file import statistics_fields
from kvpack.calibration.scales import SIDES
from kvpack.codecs.statistics import HeadStatistics, damped
from kvpack.measuring.mixes import store
from kvpack.measuring.mixes.forward import watch_probes
from kvpack.measuring.mixes.gradients import watch_gradients
from kvpack.measuring.mixes.harms import Watched, layer_harms
from kvpack.measuring.mixes.space import allocate, pack_methods
from kvpack.measuring.mixes.store import Measurement
from kvpack.measuring.passages import search_passages
from kvpack.measuring.reader import Attention, Reader
from kvpack.measuring.rows import Rows
from kvpack.measuring.tasks import Trial, joint_trial
from kvpack.methods import CacheSpec, KVCacheQuantMethodBase, LayerFormat
from kvpack.methods.pages import Side
from kvpack.planning import Plan
from kvpack.plumbing.notices import logger, progress_bar

PASSAGES, CONTEXT, STEPS = 2, 1024, 128
#: Frozen statistics also serve positions far past those measured, where rotary embeddings have turned the queries.
POSITION_DAMPING = 0.7
#: In the moment that shapes the rounding: the weight of all queries, beside those that predictions depend on.
ALL_QUERIES_WEIGHT = 0.25


def widths_for(reader: Reader, plan: Plan) -> CacheSpec:
    """The plan's formats, with widths and statistics in the place of each `mixB`."""
    return allocate(plan, measurement_for(reader, plan))


def measurement_for(reader: Reader, plan: Plan) -> Measurement:
    """The one that is kept for this model, or else a new one."""
    facts = reader.identity()
    if found := _kept(key := store.key_of(facts), reader):
        return found
    if (tokenizer := reader.tokenizer).reads_bytes:
        logger.warning(
            "Found no tokenizer for this model, so %s is measured on the bytes of the text, and may be little better "
            "than the plain format. Set model.config.name_or_path to a folder or a hub name that has the tokenizer.",
            plan.kv_cache_dtype,
        )
        if found := _kept(key := store.key_of(facts, "without a tokenizer"), reader):
            return found
    length = min(CONTEXT, plan.checkpoint.max_context or CONTEXT)
    passages, steps = search_passages(tokenizer, length, PASSAGES), min(STEPS, length // 4)
    trials = [joint_trial(passage, steps, tokenizer.encode, seed) for seed, passage in enumerate(passages)]
    logger.info("Measuring which heads this model looks things up with. That happens once for these weights.")
    with progress_bar("Measuring the heads", 1) as advance:
        found = measure(reader, plan, trials, pack_methods(), (), advance)
    store.keep(key, found)
    return found


def _kept(key: str, reader: Reader) -> Measurement | None:
    """One from forward passes is stale once the same weights are loaded in a way that gives gradients."""
    found = store.recall(key)
    return found if found and (found.tried_gradients or reader.why_no_gradients) else None


@torch.no_grad()
def measure(
    reader: Reader,
    plan: Plan,
    trials: Sequence[Trial],
    methods: Sequence[KVCacheQuantMethodBase],
    calibration: Sequence[LayerCalibration] = (),
    advance: Callable[[float], None] = lambda _: None,
) -> Measurement:
    """`calibration` is by layer; statistics in it are kept. `advance` is told 1 in all."""
    calibration = calibration or [LayerCalibration()] * len(plan.layers)
    why_forward = reader.why_no_gradients
    if why_forward is None:
        survey = _Survey(plan, methods, calibration)
        try:
            with torch.inference_mode(False), torch.no_grad():
                survey.run(reader, trials, advance, gradients=True)
        except RuntimeError as error:  # an operator without a backward pass, or too little memory for one
            logger.debug("The gradients failed here:", exc_info=True)
            lack = "too little memory" if isinstance(error, torch.OutOfMemoryError) else "no backward pass"
            why_forward = f"it has {lack} for gradients"
    if why_forward is not None:
        logger.warning("Measuring this model by forward passes, which is slower and less exact: %s.", why_forward)
        survey = _Survey(plan, methods, calibration)
        survey.run(reader, trials, advance, gradients=False)
    return survey.conclude(tried_gradients=reader.why_no_gradients is None)


class _Survey:
    """Holds one prompt's rows at a time on the model's device, and all sums on the CPU."""

    def __init__(
        self, plan: Plan, methods: Sequence[KVCacheQuantMethodBase], calibration: Sequence[LayerCalibration]
    ) -> None:
        self.methods, self.given = methods, calibration
        self.unquantized = LayerFormat.parse(plan.model_dtype)
        self.latent: set[int] = set()
        self.heads: dict[int, HeadStatistics] = defaultdict(HeadStatistics)
        self.scored: Counter[str] = Counter()
        #: By task and layer. Only a survey with gradients has the former.
        self.fishers: dict[str, dict[int, Tensor]] = defaultdict(dict)
        self.harms: dict[str, dict[int, Tensor]] = defaultdict(dict)

    def run(self, reader: Reader, trials: Sequence[Trial], advance: Callable[[float], None], gradients: bool) -> None:
        for number, trial in enumerate(trials):
            # Forward passes cost a pass for each layer, so there the prompts share the tasks.
            tails = trial.tails if gradients else trial.tails[number :: len(trials)]
            self._try(reader, Trial(trial.prompt, tails), lambda share: advance(share / len(trials)), gradients)

    def conclude(self, tried_gradients: bool) -> Measurement:
        harms: dict[tuple[int, Side], Any] = {}
        statistics = {}
        for layer in self.heads:
            known = self._calibration(layer)
            assert known.balance is not None and known.query_moment is not None
            statistics[layer] = statistics_fields(known.balance, known.query_moment)
            by_task = torch.stack([found[layer] / self.scored[task] for task, found in self.harms.items()], 1)
            harms |= {(layer, side): table.double().numpy() for side, table in zip(SIDES, by_task, strict=True)}
        by_layer = tuple(statistics.get(layer) for layer in range(len(self.given)))
        return Measurement([method.name for method in self.methods], harms, by_layer, tried_gradients)

    def _try(self, reader: Reader, trial: Trial, advance: Callable[[float], None], gradients: bool) -> None:
        prompt: dict[int, Rows] = {}
        exact = reader.read(trial.prompt, None, partial(self._watch, prompt))
        advance(0.25)
        if not (prompt and trial.tails):
            return
        watched: list[Watched] = []
        for tail in trial.tails:
            self.scored[tail.task] += len(tail.scored)
            if gradients:
                watched += watch_gradients(exact, prompt, tail, self.fishers[tail.task])
                advance(0.5 / len(trial.tails))
        known = [self._calibration(layer) if layer in prompt else given for layer, given in enumerate(self.given)]
        by_layer = (
            ([each for each in watched if each.call.layer == layer] for layer in prompt)
            if gradients
            else watch_probes(reader, exact, trial, prompt, known, self.unquantized)
        )
        for (layer, rows), own in zip(prompt.items(), by_layer, strict=True):
            for each, harms in zip(own, layer_harms(rows, own, self.methods, known[layer]), strict=True):
                self.harms[each.task][layer] = harms + self.harms[each.task].get(layer, 0)
            advance((0.25 if gradients else 0.75) / len(prompt))

    def _watch(self, prompt: dict[int, Rows], call: Attention) -> None:
        prompt[call.layer] = Rows(call.k, call.v)
        self.latent |= {call.layer} if call.latent else set()
        # A latent serves as the values too, so no queries shape its rounding.
        self.heads[call.layer].add(torch.zeros_like(call.k[0]) if call.latent else call.q[0], call.k[0])

    def _calibration(self, layer: int) -> LayerCalibration:
        if self.given[layer].balance is not None and self.given[layer].query_moment is not None:
            return self.given[layer]
        moment = ALL_QUERIES_WEIGHT * _unit_trace(self.heads[layer].query_moment())
        for fishers in self.fishers.values() if layer not in self.latent else ():
            moment = moment + _unit_trace(fishers[layer]) / len(self.fishers)
        balance = self.heads[layer].balance(moment)
        return replace(self.given[layer], balance=balance, query_moment=damped(moment, POSITION_DAMPING), frozen=True)


def _unit_trace(moment: Tensor) -> Tensor:
    moment = moment.nan_to_num(0.0, 0.0, 0.0)
    return moment / moment.diagonal(dim1=1, dim2=2).sum(-1).clamp_min(1e-30)[:, None, None]
