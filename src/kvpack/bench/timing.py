"""Times candidates in turns."""

import statistics
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

import torch

from kvpack.backends.trust.timing import REPLAYS, replayed

Key = TypeVar("Key")


def median_seconds(
    candidates: Mapping[Key, Callable[[], object]], rounds: int, device: torch.device
) -> dict[Key, float]:
    """Each round runs every candidate once. One more round comes first, to warm up."""
    samples: dict[Key, list[float]] = {key: [] for key in candidates}
    for _ in range(rounds + 1):
        for key, run in candidates.items():
            start = _now(device)
            run()
            samples[key].append(_now(device) - start)
    return {key: statistics.median(seconds[1:]) for key, seconds in samples.items()}


def median_device_seconds(
    candidates: Mapping[Key, Callable[[], object]], eager: Collection[Key], rounds: int, device: torch.device
) -> dict[Key, float]:
    """On a GPU, candidates are replayed as graphs. Those in `eager` wait for the device, so they cannot be."""
    graphs = {
        key: replayed(run, device) for key, run in candidates.items() if device.type == "cuda" and key not in eager
    }
    seconds = median_seconds({**candidates, **graphs}, rounds, device)
    return {key: total / REPLAYS if key in graphs else total for key, total in seconds.items()}


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _now(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()
