"""A GPU kernel can finish sooner than Python launches the next, so GPU candidates are timed as CUDA graphs."""

from collections.abc import Callable, Collection, Mapping

import torch

from kvpack.bench.timing import median_seconds

# Replays queue up behind each other, so the cost of starting the first and waiting for the last is shared.
REPLAYS = 10


def median_graph_seconds(
    candidates: Mapping[str, Callable[[], object]], eager: Collection[str], rounds: int, device: torch.device
) -> dict[str, float]:
    """As `median_seconds`. The candidates named in `eager` wait for the device, so they cannot be captured."""
    with torch.cuda.device(device):
        runs = {name: run if name in eager else _captured(run) for name, run in candidates.items()}
        seconds = median_seconds(runs, rounds, device)
    return {name: total if name in eager else total / REPLAYS for name, total in seconds.items()}


def _captured(run: Callable[[], object]) -> Callable[[], None]:
    run()  # compiles, and uploads what the kernels read
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        run()

    def replay() -> None:
        for _ in range(REPLAYS):
            graph.replay()

    return replay
