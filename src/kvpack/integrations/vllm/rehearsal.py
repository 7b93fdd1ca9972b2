"""Passes of the plugin's own. They run through the worker as vLLM's warm-up does, so all ranks take the same steps."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import torch
from vllm import SamplingParams
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.worker.extensible_kv_cache import ensure_kv_cache_blocks

from kvpack.backends.selection import BACKENDS
from kvpack.integrations.vllm.config import served_layers

#: A first chunk reads nothing that is stored, so all its parts can go to one block. Recurrent layers skip block 0.
SCRATCH_BLOCK = 1
#: The tokens of each request in some batches with a chunk. The GPU kernels are compiled for a tile whose height is a
#: power of two that follows a batch's mean, and these means run from 2 to 64 in steps of at most a doubling.
WARM_UP = ([9] + [1] * 7, [9, 1, 1], [9, 1], [9], [16], [32], [64])

Execute = Callable[[SchedulerOutput], Any]  # the stock worker's `execute_model`


@torch.inference_mode()
def warm_up(worker: Any, execute: Execute) -> None:
    """So that no request waits for the compiler. vLLM's own warm-up brings only batches of decoding requests."""
    config = worker.vllm_config
    if any(BACKENDS[layer.backend].device_type == "cuda" for layer in served_layers(config).values()):
        batches = [counts[: config.scheduler_config.max_num_seqs] for counts in WARM_UP]
        fitting = [counts for counts in batches if sum(counts) <= longest_prompt(config)]
        rehearse(worker, execute, [[[0] * count for count in counts] for counts in fitting])


def longest_prompt(config: Any) -> int:
    drafts = config.speculative_config
    room = config.scheduler_config.max_num_batched_tokens - (drafts.max_num_new_slots_for_drafting if drafts else 0)
    return min(config.model_config.max_model_len - 1, room)


def rehearse(worker: Any, execute: Execute, batches: list[list[list[int]]], finished: Iterable[str] = ()) -> None:
    """Each batch is some prompts. `finished` are requests that the runner has yet to forget."""
    runner = worker.model_runner
    ensure_kv_cache_blocks(runner, SCRATCH_BLOCK + 1)
    runner.kv_connector.set_disabled(True)
    with runner.eplb.suppress() if hasattr(runner, "eplb") else nullcontext():
        for index, batch in enumerate([*batches, []]):
            step = _step(worker, prompts := {f"_kvpack_{index}_{row}": tokens for row, tokens in enumerate(batch)})
            step.finished_req_ids, finished = set(finished), prompts
            execute(step)
            if prompts:
                worker.sample_tokens(None)
            torch.accelerator.synchronize()  # the runner reuses its staging buffers as if the engine had waited
    runner.kv_connector.set_disabled(False)


def _step(worker: Any, prompts: dict[str, list[int]]) -> SchedulerOutput:
    step, groups = SchedulerOutput.make_empty(), worker.model_runner.kv_cache_config.kv_cache_groups
    step.scheduled_new_reqs = [
        NewRequestData(
            req_id=request,
            prompt_token_ids=tokens,
            mm_features=[],
            sampling_params=SamplingParams(max_tokens=1, temperature=0),
            pooling_params=None,
            block_ids=tuple([SCRATCH_BLOCK] * group.max_num_blocks_per_req(worker.vllm_config) for group in groups),
            num_computed_tokens=0,
            lora_request=None,
            prefill_token_ids=tokens,
        )
        for request, tokens in prompts.items()
    ]
    step.num_scheduled_tokens = {request: len(tokens) for request, tokens in prompts.items()}
    step.total_num_scheduled_tokens = sum(step.num_scheduled_tokens.values())
    return step
