"""Every format that would run, side by side: its size, and how many tokens fit beside the weights."""

from dataclasses import dataclass

from kvpack.planning.capacity import USABLE_SHARE, Footprint, bytes_per_token
from kvpack.planning.planner import Facts
from kvpack.planning.policy import runnable_formats
from kvpack.planning.result import Plan
from kvpack.planning.text_config import text_config
from kvpack.planning.weights import Weights, measure_weights

DEFAULT_CONTEXT = 8192


@dataclass(frozen=True)
class FormatRow:
    kv_cache_dtype: str
    backend: str
    bytes_per_token: int | float
    #: Of `batch` sequences of `context` tokens on one replica: windows, exact rows and replicated heads counted.
    cache_bytes: int
    bits_per_value: float | None
    #: All of these are None where a device's memory is unknown.
    fits: bool | None
    sequences_that_fit: int | None
    #: Summed over the batch. Also None where every layer has a window, so that any length fits.
    tokens_that_fit: int | None


@dataclass(frozen=True)
class Comparison:
    context: int
    batch: int
    #: Of the devices of one replica together.
    memory_bytes: int | None
    weights: Weights | None
    formats: list[FormatRow]
    warnings: list[str]


def compare_formats(facts: Facts, plan: Plan, context: int | None, batch: int, memory: int | None) -> Comparison:
    """`memory` is the bytes of each device, in place of what the card is known to have."""
    deployment, rig = facts.deployment, facts.deployment.rig
    longest = _longest_context(facts)
    context = context or min(longest or DEFAULT_CONTEXT, DEFAULT_CONTEXT)
    weights = measure_weights(facts.checkpoint, deployment.model.layers, deployment.saved_dtype, plan.model_dtype)
    sizes = _device_memory(facts, memory)
    shards, warnings, free = rig.tensor * rig.pipeline, [], None
    if sizes is not None:
        free = [int(size * USABLE_SHARE) - (weights.size if weights else 0) // shards for size in sizes]
        if weights and min(free) <= 0:
            warnings.append(
                f"The weights do not fit: they take {'about ' if weights.estimated else ''}"
                f"{weights.size / shards / 2**30:.1f} GiB on each device, and {min(sizes) * USABLE_SHARE / 2**30:.1f} "
                "GiB is usable. The plan is about the cache alone, and still holds."
            )
    if longest and context > longest:
        warnings.append(f"The context of {context} tokens is longer than the {longest} that the config states.")

    others = [
        (spec, launch.backend) for spec, launch in runnable_formats(facts.engine, deployment) if spec != plan.spec
    ]
    values = context * batch * plan.bytes_per_token_16bit // 2
    rows = []
    for spec, backend in [(plan.spec, plan.backend), *others]:
        footprint = Footprint(deployment, spec)
        total = footprint.total_bytes(context, batch)
        sequences = footprint.most_sequences(free, context) if free else None
        length = footprint.longest_context(free, batch) if free else None
        rows.append(
            FormatRow(
                spec.name,
                backend,
                bytes_per_token(deployment.model.layers, spec),
                total,
                round(8 * total / values, 2) if values else None,
                fits=(sequences is None or sequences >= batch) if free else None,
                sequences_that_fit=sequences,
                tokens_that_fit=None if length is None else length * batch,
            )
        )
    rows.sort(key=lambda row: -row.bytes_per_token)
    return Comparison(context, batch, sum(sizes[:shards]) if sizes else None, weights, rows, warnings)


def _longest_context(facts: Facts) -> int | None:
    try:
        return text_config(facts.checkpoint.config).limit("max_position_embeddings", "n_positions", "seq_length")
    except ValueError:
        return None


def _device_memory(facts: Facts, memory: int | None) -> list[int] | None:
    devices = facts.deployment.rig.devices
    cpus = sum(device.vendor == "cpu" for device in devices)
    share = None
    if cpus and memory is None:
        import psutil

        share = psutil.virtual_memory().total // cpus
    sizes = [memory or (share if device.vendor == "cpu" else device.memory) or 0 for device in devices]
    return sizes if all(sizes) else None
