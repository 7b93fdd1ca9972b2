"""Every format that would run, side by side, and the most faithful one that fits."""

from bisect import bisect_left
from dataclasses import dataclass

from kvpack.methods import CacheSpec, LayerFormat
from kvpack.methods.by_head import Mix
from kvpack.planning.engines.base import Deployment, Engine, Launch
from kvpack.planning.footprint import Footprint, bytes_per_token
from kvpack.planning.model.weights import Weights
from kvpack.planning.policy import runnable_formats
from kvpack.planning.quality import mean_kl, quality_class
from kvpack.planning.remarks import risky_keys
from kvpack.planning.room import USABLE_SHARE, Room

DEFAULT_CONTEXT = 8192
_MIXES = [Mix(quarters / 4) for quarters in range(32, 8, -1)]


@dataclass(frozen=True)
class FormatRow:
    kv_cache_dtype: str
    backend: str
    bytes_per_token: int | float
    #: Of `batch` sequences of `context` tokens on one replica, with all that the engine keeps for them.
    cache_bytes: int
    bits_per_value: float | None
    #: All of these are None where a device's memory is unknown.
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
    #: Of the devices of one replica together.
    memory_bytes: int | None
    weights: Weights | None
    formats: list[FormatRow]
    #: The most faithful format that fits. None if none does, or if the memory is unknown.
    recommended: str | None
    #: The widest mix that fits, where pack8 does not. It is never recommended outright, because measuring its widths
    #: takes gradients, whose time and memory are not counted here.
    widest_mix: str | None

    def row(self, name: str) -> FormatRow:
        return next(row for row in self.formats if row.kv_cache_dtype == name)

    @property
    def request(self) -> str:
        return f"{self.batch:,} x {self.context:,} tokens"


def compare_formats(
    engine: Engine, deployment: Deployment, room: Room, chosen: tuple[CacheSpec, Launch] | None
) -> Comparison:
    context = deployment.context or min(deployment.model.max_context or DEFAULT_CONTEXT, DEFAULT_CONTEXT)
    batch, free = deployment.batch or 1, room.free()
    values = context * batch * bytes_per_token(deployment, CacheSpec.parse("float16")) // 2
    mixes = (
        _widest_mix(engine, deployment, free, context, batch)
        if free and (deployment.context or deployment.batch)
        else []
    )
    launches = dict([*([chosen] if chosen else []), *mixes, *runnable_formats(engine, deployment)])
    rows, ranks = [], {}
    for spec, launch in launches.items():
        footprint = Footprint(engine, deployment, spec)
        total = footprint.total_bytes(context, batch)
        sequences = footprint.most_sequences(free, context) if free else None
        length = footprint.longest_context(free, batch) if free else None
        kl = mean_kl(spec, deployment.model_dtype)
        row = FormatRow(
            spec.name,
            launch.backend,
            bytes_per_token(deployment, spec),
            total,
            round(8 * total / values, 2) if values else None,
            fits=(sequences is None or sequences >= batch) if free else None,
            sequences_that_fit=sequences,
            tokens_that_fit=None if length is None else length * batch,
            quality=quality_class(kl),
        )
        rows.append(row)
        if row.fits and kl is not None and not launch.obstacle and not spec.needs_measuring:
            # A format that ruins this family, or that only the slow backend runs, is the last resort.
            ranks[spec.name] = (bool(risky_keys(deployment, spec)), launch.backend == "torch", kl, total)
    rows.sort(key=lambda row: -row.bytes_per_token)
    memory = sum(room.memory[: room.shards]) if room.memory else None
    recommended = min(ranks, key=ranks.__getitem__, default=None)
    return Comparison(context, batch, memory, room.weights, rows, recommended, mixes[0][0].name if mixes else None)


def _widest_mix(
    engine: Engine, deployment: Deployment, free: list[int], context: int, batch: int
) -> list[tuple[CacheSpec, Launch]]:
    """One at most."""

    def fits(mix: Mix) -> bool:
        sequences = Footprint(engine, deployment, CacheSpec(LayerFormat(mix, mix))).most_sequences(free, context)
        return sequences is None or sequences >= batch

    first = bisect_left(_MIXES, True, key=fits)
    return runnable_formats(engine, deployment, _MIXES[first : first + 1]) if first else []


def why_nothing_fits(comparison: Comparison, room: Room) -> str:
    if room.memory is None:
        return "The memory of these devices is unknown: give it with --memory."
    if min(room.free()) <= 0:
        about = "about " if room.weights and room.weights.estimated else ""
        return (
            f"The weights do not fit: they take {about}{room.weights_per_device / 2**30:.1f} GiB on each device, and "
            f"{min(room.memory) * USABLE_SHARE / 2**30:.1f} GiB is usable."
        )
    measured = [row for row in comparison.formats if row.quality] or comparison.formats
    best = max(measured, key=lambda row: row.tokens_that_fit or 0)
    return (
        f"No format fits {comparison.request}. The smallest, {best.kv_cache_dtype}, holds {_holds(best, comparison)}: "
        "lower --context or --batch, or add devices."
    )


def fit_warnings(comparison: Comparison, room: Room, chosen: str, asked: bool) -> list[str]:
    """`asked` says that a context or a batch was given. Without one, only the weights are judged."""
    row, better = comparison.row(chosen), comparison.recommended
    if room.memory is None:
        return []
    if min(room.free()) <= 0:
        return [why_nothing_fits(comparison, room)]
    if not asked or row.fits:
        return []
    advice = f"{better} is the most faithful format that does: pass --kv-cache-dtype {better}, or fit."
    return [
        f"{comparison.request} do not fit in {chosen}, which holds {_holds(row, comparison)}. "
        + (advice if better else why_nothing_fits(comparison, room))
    ]


def _holds(row: FormatRow, comparison: Comparison) -> str:
    length = (row.tokens_that_fit or 0) // comparison.batch
    fewer = f", or {row.sequences_that_fit:,} x {comparison.context:,}" if row.sequences_that_fit else ""
    return f"{comparison.batch:,} x {length:,}{fewer}"
