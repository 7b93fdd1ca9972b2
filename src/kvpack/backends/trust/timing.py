"""A GPU kernel can finish sooner than Python launches the next, so it is timed in a CUDA graph."""

import time
from collections.abc import Callable

import torch

from kvpack.backends.call import AttentionOptions
from kvpack.backends.trust.trial import Bind, Subject, empty_cache, random_call, spans_for
from kvpack.methods.pages import PAGE_TOKENS

TIMED_BYTES, TIMED_SEQUENCES, ROUNDS = 2**28, 16, 3
# Replays queue up behind each other, so the cost of starting the first and waiting for the last is shared.
REPLAYS = 10


def replayed(run: Callable[[], object], device: torch.device) -> Callable[[], None]:
    """A call that does the work of `run` on the card REPLAYS times, and waits for the last."""
    run()  # compiles, and uploads what the kernels read
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    # A server's other threads may use the card meanwhile.
    with torch.cuda.device(device), torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        run()

    def replay() -> None:
        for _ in range(REPLAYS):
            graph.replay()
        torch.cuda.synchronize(device)

    return replay


def seconds_per_call(bind: Bind, subject: Subject, device: torch.device) -> float:
    """Of attention over a cache that outgrows the card's own. The pages are zeros, which take as long as any."""
    size, tokens = min(TIMED_BYTES, torch.cuda.mem_get_info(device)[0] // 8), subject.tokens[0]
    block_bytes = subject.format.block_bytes(subject.kv_heads, subject.key_dim, subject.value_dim)
    length = max(size // block_bytes // TIMED_SEQUENCES, 4) * PAGE_TOKENS
    kv = empty_cache(subject, TIMED_SEQUENCES, length, device)
    kv.sequences.copy_(torch.tensor(spans_for([length] * TIMED_SEQUENCES, [tokens] * TIMED_SEQUENCES, tokens)))
    kernels, (q, _, _, out), rounds = bind(kv), random_call(subject, kv, tokens), []
    replay = replayed(lambda: kernels.attend(q, out, None, AttentionOptions(), True), device)
    for _ in range(ROUNDS):
        start = time.perf_counter()
        replay()
        rounds.append(time.perf_counter() - start)
    return min(rounds) / REPLAYS
