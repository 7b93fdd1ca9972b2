"""Every format that would run, side by side."""

from bisect import bisect_left
from dataclasses import dataclass

from kvpack.methods import CacheSpec, LayerFormat
from kvpack.methods.by_head import Mix
from kvpack.planning.engines.base import Deployment
from kvpack.planning.footprint import Footprint, bytes_per_token
from kvpack.planning.model.weights import Weights
from kvpack.planning.policy import Decision, runnable_formats
from kvpack.planning.quality import MeasuringCost, mean_kl, measuring_cost, quality_class

_MIXES = [Mix(quarters / 4) for quarters in range(32, 8, -1)]


@dataclass(frozen=True)
class FormatRow:
    kv_cache_dtype: str
    backend: str
    bytes_per_token: int | float
    #: Of `batch` sequences of `context` tokens on one replica, with all that the engine keeps for them.
    cache_bytes: int
    bits_per_value: float | None
    #: All of these are None where the answer depends on a memory or on weights of unknown size.
    fits: bool | None
    sequences_that_fit: int | None
    #: Summed over the batch. Also None where every layer has a window, so that any length fits.
    tokens_that_fit: int | None
    #: One of `quality.CLASSES` or "exact", and None for a format that was not measured.
    quality: str | None


@dataclass(frozen=True)
class Comparison:
    context: int
    batch: int
    #: Of the devices of one replica together, and the part of it that the engine and the weights leave to the cache.
    memory_bytes: int | None
    free_bytes: int | None
    weights: Weights | None
    formats: list[FormatRow]
    #: The most faithful format that fits, perhaps in another parallel layout. None if none is known to.
    recommended: str | None
    #: The widest mix that fits, where pack8 does not.
    widest_mix: str | None
    #: What the first use of any mix takes.
    measuring: MeasuringCost | None

    def row(self, name: str) -> FormatRow:
        return next(row for row in self.formats if row.kv_cache_dtype == name)


def compare_formats(chosen: Decision, best: Decision | None) -> Comparison:
    deployment = chosen.deployment
    (context, batch), rig = deployment.job, deployment.rig
    values = context * batch * bytes_per_token(deployment, CacheSpec.parse("float16")) // 2
    widest, rows = _widest_mix(deployment), []
    for option in {one.spec: one for one in (chosen, *runnable_formats(deployment), *widest)}.values():
        spec, footprint, answer = option.spec, option.footprint, option.footprint.holds_job
        total = footprint.total_bytes(context, batch)
        row = FormatRow(
            spec.name,
            option.launch.backend,
            bytes_per_token(deployment, spec),
            total,
            round(8 * total / values, 2) if values else None,
            fits=answer,
            sequences_that_fit=None if answer is None else footprint.most_sequences(context),
            tokens_that_fit=None if answer is None else footprint.tokens(context, batch),
            quality=quality_class(mean_kl(spec, deployment.model_dtype)),
        )
        rows.append(row)
    return Comparison(
        context,
        batch,
        rig.memory,
        max(rig.tensor * sum(chosen.footprint.free), 0) if rig.memory and deployment.weights else None,
        deployment.weights,
        sorted(rows, key=lambda row: -row.bytes_per_token),
        best.spec.name if best else None,
        widest[0].spec.name if widest else None,
        measuring_cost(deployment),
    )


def _widest_mix(deployment: Deployment) -> list[Decision]:
    def fits(mix: Mix) -> bool:
        return bool(Footprint(deployment, CacheSpec(LayerFormat(mix, mix))).holds_job)

    first = bisect_left(_MIXES, True, key=fits) if deployment.has_job else 0
    return runnable_formats(deployment, _MIXES[first : first + 1]) if first else []
