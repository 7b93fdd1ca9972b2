"""Measures the heads. The passes run through the worker as vLLM's warm-up does, so all ranks take the same steps."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from vllm import SamplingParams
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.worker.extensible_kv_cache import ensure_kv_cache_blocks

#: A first chunk reads nothing that is stored, so all its parts can go to one block. Recurrent layers skip block 0.
SCRATCH_BLOCK = 1
REQUEST = "_kvpack"


@torch.inference_mode()
def measure(worker: Any, execute: Callable[[SchedulerOutput], Any], finished: Iterable[str] = ()) -> None:
    """While no block is in use. `finished` are requests that the runner has yet to forget."""
    runner, config, gone = worker.model_runner, worker.vllm_config, set(finished)
    model, drafts, groups = config.model_config, config.speculative_config, runner.kv_cache_config.kv_cache_groups
    blocks = tuple([SCRATCH_BLOCK] * group.max_num_blocks_per_req(config) for group in groups)

    def run(prompts: Mapping[int, Sequence[int]]) -> None:
        step = SchedulerOutput.make_empty()
        step.finished_req_ids = {REQUEST, *gone}
        for tokens in map(list, prompts.values()):  # at most one
            settings = SamplingParams(max_tokens=1, temperature=0)
            step.scheduled_new_reqs = [NewRequestData(REQUEST, tokens, [], settings, None, blocks, 0, None, tokens)]
            step.num_scheduled_tokens, step.total_num_scheduled_tokens = {REQUEST: len(tokens)}, len(tokens)
            worker.pool.admit([(blocks, 0)])
        execute(step)
        if prompts:
            worker.sample_tokens(None)
        torch.accelerator.synchronize()  # the runner reuses its staging buffers as if the engine had waited

    room = config.scheduler_config.max_num_batched_tokens - (drafts.max_num_new_slots_for_drafting if drafts else 0)
    longest = min(model.max_model_len - 1, room)
    ensure_kv_cache_blocks(runner, SCRATCH_BLOCK + 1)
    runner.kv_connector.set_disabled(True)
    with runner.eplb.suppress() if hasattr(runner, "eplb") else nullcontext():
        worker.pool.cache.measure(cached_tokenizer_from_config(model), model.get_vocab_size(), longest, run)
        run({})
    runner.kv_connector.set_disabled(False)
