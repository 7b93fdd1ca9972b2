"""What writing costs a server: decode steps with and without a page to seal, and storing a prompt."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch

from kvpack.backends.call import AttentionOptions
from kvpack.backends.trust.trial import Bind, Subject, empty_cache, random_call, spans_for
from kvpack.bench.timing import median_device_seconds
from kvpack.codecs.statistics import freeze
from kvpack.methods.pages import PAGE_TOKENS, pages_for

KV_HEADS = 8


@dataclass(frozen=True)
class StepTiming:
    """For one layer."""

    kernels: str
    batch: int
    context: int
    quiet_ms: float  # a step in which no sequence fills a page
    sealing_ms: float  # one in which a single sequence does
    staggered_ms: float  # the mean of 64 steps, with each sequence a token longer than the one before
    prompt_ms: float  # storing the whole context of one sequence


@torch.no_grad()
def measure_steps(
    subject: Subject, kernels: Mapping[str, Bind], batch: int, context: int, rounds: int, device: torch.device
) -> list[StepTiming]:
    """Each step also copies its spans, as a server's does."""
    context = max(pages_for(context), 2) * PAGE_TOKENS
    kv = replace(empty_cache(subject, batch, context + PAGE_TOKENS, device, KV_HEADS), encodes_when_full=True)
    first = replace(kv, block_table=kv.block_table[:1], sequences=kv.sequences[:1].clone())
    first.sequences.copy_(torch.tensor(spans_for([0], [context], None)))
    token, (q, k, v, _) = random_call(subject, kv, 1), random_call(subject, first, context)
    if kv.frozen is not None:
        queries = q[0, :KV_HEADS].float().cpu()
        kv.frozen.shaping.copy_(freeze(kv.frozen.balance.cpu(), queries.mT @ queries)[1])

    def steps(bind: Bind, extras: list[list[int]]) -> Callable[[], None]:
        lengths = [[context + extra % PAGE_TOKENS for extra in step] for step in extras]
        tables = torch.tensor([spans_for(each, [1] * batch, 1) for each in lengths]).to(kv.sequences)
        bound, (q, k, v, out) = bind(kv), token

        def run() -> None:
            for spans in tables:
                kv.sequences.copy_(spans)
                bound.step(q, k, v, out, AttentionOptions())

        return run

    half, timings = PAGE_TOKENS // 2, []
    staggered = [[step + row for row in range(batch)] for step in range(PAGE_TOKENS)]
    for name, bind in kernels.items():
        runs: dict[str, Callable[[], object]] = {
            "prompt": partial(bind(first).store, k, v, q),
            "quiet": steps(bind, [[half] * batch]),
            "sealing": steps(bind, [[-1] + [half] * (batch - 1)]),
            "staggered": steps(bind, staggered),
        }
        ms = {key: seconds * 1e3 for key, seconds in median_device_seconds(runs, (), rounds, device).items()}
        mean = ms["staggered"] / len(staggered)
        timings.append(StepTiming(name, batch, context, ms["quiet"], ms["sealing"], mean, ms["prompt"]))
    return timings
