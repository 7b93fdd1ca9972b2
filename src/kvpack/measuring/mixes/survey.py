"""Measures a model: its heads' statistics, and the KL that each format would add in each head."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from kvpack.cache.config import LayerCalibration
from kvpack.calibration.file import statistics_fields
from kvpack.calibration.scales import SIDES
from kvpack.codecs.statistics import HeadStatistics, damped
from kvpack.measuring.mixes import store
from kvpack.measuring.mixes.forward import PROBE_FORMAT, probe_harms
from kvpack.measuring.mixes.gradients import Fishers, add_fishers
from kvpack.measuring.mixes.space import allocate, pack_methods
from kvpack.measuring.mixes.store import Measurement
from kvpack.measuring.passages import search_passages
from kvpack.measuring.reader import Attention, Reader
from kvpack.measuring.rows import Rows, round_trip
from kvpack.measuring.tasks import Trial, joint_trial
from kvpack.methods import CacheSpec, KVCacheQuantMethodBase, LayerFormat
from kvpack.methods.pages import PAGE_TOKENS, RING_TOKENS, SINK_TOKENS, Side
from kvpack.planning import Plan
from kvpack.plumbing.notices import logger, progress_bar

PASSAGES, CONTEXT, STEPS = 2, 2048, 192
#: Frozen statistics also serve positions far past those measured, where rotary embeddings have turned the queries.
POSITION_DAMPING = 0.7
#: The rows of each prompt that formats are tried on.
SAMPLE_TOKENS = 2 * PAGE_TOKENS


def widths_for(reader: Reader, plan: Plan) -> CacheSpec:
    """The plan's formats, with widths and statistics in the place of each `mixB`."""
    return allocate(plan, measurement_for(reader, plan))


def measurement_for(reader: Reader, plan: Plan, context: int | None = None) -> Measurement:
    """The one that is kept for this model, or else a new one on passages of `context` tokens."""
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
    length = min(context or CONTEXT, reader.positions or CONTEXT)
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
                survey.run(reader, trials, True, advance)
        except RuntimeError as error:  # an operator without a backward pass, or too little memory for one
            logger.debug("The gradients failed here:", exc_info=True)
            lack = "too little memory" if isinstance(error, torch.OutOfMemoryError) else "no backward pass"
            why_forward = f"it has {lack} for gradients"
    if why_forward is not None:
        logger.warning("Measuring this model by forward passes, which is slower and less exact: %s.", why_forward)
        survey = _Survey(plan, methods, calibration)
        survey.run(reader, trials, False, advance)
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
        self.samples: dict[int, list[Rows]] = defaultdict(list)
        self.scored: Counter[str] = Counter()
        # By task. A survey fills one of these.
        self.fishers: dict[str, Fishers] = defaultdict(dict)
        self.probed: dict[str, dict[int, Tensor]] = defaultdict(dict)

    def run(self, reader: Reader, trials: Sequence[Trial], gradients: bool, advance: Callable[[float], None]) -> None:
        for number, trial in enumerate(trials):
            # Forward passes cost a pass for each layer, so there the prompts share the tasks.
            tails = trial.tails if gradients else trial.tails[number :: len(trials)]
            share = 1 / (len(trials) * (len(tails) + 1))
            prompt: dict[int, Rows] = {}
            exact = reader.read(trial.prompt, None, partial(self._watch, prompt))
            advance(share)
            if not prompt:
                return
            for tail in tails:
                self.scored[tail.task] += len(tail.scored)
                if gradients:
                    exact_rows_too = not all(method.exact_rows for method in self.methods)
                    add_fishers(self.fishers[tail.task], exact, prompt, tail, exact_rows_too)
                    advance(share)
            if tails and not gradients:
                known = [self._calibration(i) if i in prompt else given for i, given in enumerate(self.given)]
                own, step = Trial(trial.prompt, tails), partial(advance, share * len(tails) / len(prompt))
                for task, layer, harms in probe_harms(reader, exact, own, prompt, known, self.unquantized, step):
                    self.probed[task][layer] = harms + self.probed[task].get(layer, 0)
            del exact

    def conclude(self, tried_gradients: bool) -> Measurement:
        harms, statistics = {}, {}
        for layer in self.samples:
            known = self._calibration(layer)
            assert known.balance is not None and known.query_moment is not None
            statistics[layer] = statistics_fields(known.balance, known.query_moment)
            for side in SIDES:
                by_method = [self._harm(layer, side, method, known) for method in self.methods]
                harms[layer, side] = torch.stack(by_method, -1).double().numpy()
        by_layer = tuple(statistics.get(layer) for layer in range(len(self.given)))
        return Measurement([method.name for method in self.methods], harms, by_layer, tried_gradients)

    def _watch(self, prompt: dict[int, Rows], call: Attention) -> None:
        self.latent |= {call.layer} if call.latent else set()
        # A latent serves as the values too, so no queries shape its rounding.
        self.heads[call.layer].add(torch.zeros_like(call.k[0]) if call.latent else call.q[0], call.k[0])
        if call.layer in prompt:
            return
        prompt[call.layer] = Rows(call.k, call.v)
        tokens = call.k.shape[2]
        positions = (tokens // 2 + torch.arange(SAMPLE_TOKENS, device=call.k.device)) % tokens
        self.samples[call.layer].append(Rows(call.k[:, :, positions].cpu(), call.v[:, :, positions].cpu()))

    def _calibration(self, layer: int) -> LayerCalibration:
        """Rounding is shaped half by all queries, and half by those that the predictions depend on."""
        if self.given[layer].balance is not None and self.given[layer].query_moment is not None:
            return self.given[layer]
        moment = _unit_trace(self.heads[layer].query_moment())
        for fishers in self.fishers.values() if layer not in self.latent else ():
            moment = moment + _unit_trace(fishers[layer, "keys", False]) / len(self.fishers)
        balance = self.heads[layer].balance(moment)
        return replace(self.given[layer], balance=balance, query_moment=damped(moment, POSITION_DAMPING), frozen=True)

    def _harm(self, layer: int, side: Side, method: KVCacheQuantMethodBase, known: LayerCalibration) -> Tensor:
        """[tasks, kv_heads]: the KL for each scored token."""
        errors = self._error_covariance(layer, side, method, known)
        if self.fishers:
            kinds = (False,) if method.exact_rows else (False, True)
            fishers = [sum(by_head[layer, side, exact] for exact in kinds) for by_head in self.fishers.values()]
            sums = torch.stack([(fisher * errors).sum((1, 2)) / 2 for fisher in fishers])
        else:
            assert known.query_moment is not None
            metric = known.query_moment if side == "keys" and layer not in self.latent else torch.eye(errors.shape[-1])
            probe = self._error_covariance(layer, side, PROBE_FORMAT.keys, known)
            ratio = (metric * errors).sum((1, 2)) / (metric * probe).sum((1, 2)).clamp_min(1e-30)
            sums = torch.stack([found[layer][SIDES.index(side)] * ratio for found in self.probed.values()])
        return sums / torch.tensor(list(self.scored.values()))[:, None]

    def _error_covariance(
        self, layer: int, side: Side, method: KVCacheQuantMethodBase, known: LayerCalibration
    ) -> Tensor:
        """[kv_heads, width, width], through the real encoder. Not a number where the method cannot store the rows."""
        samples = self.samples[layer]
        # A copy of the first sample goes last, and takes up the exact rows.
        rows = Rows(*(torch.cat(parts, 2) for parts in zip(*samples, samples[0], strict=True)))
        exact = rows[SIDES.index(side)][0].float()
        if method.why_not(exact.shape[-1]):
            return torch.full((len(exact), exact.shape[-1], exact.shape[-1]), torch.nan)
        stored_as = replace(LayerFormat.parse("float32"), **{side: method})
        stored = round_trip(rows, stored_as, known, layer in self.latent)[SIDES.index(side)][0]
        errors = (stored - exact)[:, SINK_TOKENS:-RING_TOKENS]
        return errors.mT @ errors / errors.shape[1]


def _unit_trace(moment: Tensor) -> Tensor:
    moment = moment.nan_to_num(0.0, 0.0, 0.0)
    return moment / moment.diagonal(dim1=1, dim2=2).sum(-1).clamp_min(1e-30)[:, None, None]
