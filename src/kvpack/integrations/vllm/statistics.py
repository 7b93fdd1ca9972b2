"""Fixes the head statistics that all requests share: those that came with the plan, or else from some text."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from vllm import SamplingParams
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.worker.extensible_kv_cache import ensure_kv_cache_blocks

from kvpack.cache.shared_pages import heads_of_rank, replace_statistics
from kvpack.cache.store import LayerStore
from kvpack.calibration.file import read_statistics
from kvpack.codecs.statistics import HeadStatistics
from kvpack.integrations.starting import passages_for_statistics
from kvpack.integrations.vllm.config import served_layers
from kvpack.integrations.vllm.plugin import logger
from kvpack.methods import LayerFormat

#: A first chunk reads nothing that is stored, so all its parts can go to one block. Recurrent layers skip block 0.
SCRATCH_BLOCK = 1

Execute = Callable[[SchedulerOutput], Any]  # the stock worker's `execute_model`


@torch.inference_mode()
def fix(worker: Any, execute: Execute) -> None:
    config = worker.vllm_config
    served, ranks = served_layers(config), config.parallel_config.tensor_parallel_size
    for store in _target_stores(worker).values():
        layer = served[store.config.layer]
        if layer.statistics and (known := read_statistics(layer.statistics, layer.kv_heads, layer.key_dim)):
            heads = heads_of_rank(layer.kv_heads, get_tensor_model_parallel_rank(), ranks)
            replace_statistics(store, *(tensor[heads] for tensor in known))
    if _unknown_layers(config):
        if config.load_config.load_format == "dummy":
            logger.warning("kvpack measures the heads on dummy weights, and again when real ones are loaded.")
        ensure_kv_cache_blocks(worker.model_runner, SCRATCH_BLOCK + 1)
        _measure(worker, execute, set())


def renew(worker: Any, execute: Execute, step: SchedulerOutput, pages_in_use: bool) -> None:
    """Before the first step that admits a request after the weights have changed."""
    if not _unknown_layers(worker.vllm_config):
        return
    if pages_in_use or worker.parallel_config.data_parallel_size > 1:  # replicas may have to take their steps together
        why = "pages that were encoded with them are in use" if pages_in_use else "of data parallelism"
        logger.warning("kvpack keeps the head statistics of the former weights, because %s.", why)
        return
    pool = worker.pool
    kept = None if pool is None else pool.blocks[SCRATCH_BLOCK].clone()
    _measure(worker, execute, {*step.finished_req_ids, *(step.preempted_req_ids or ())})
    if pool is not None:
        pool.blocks[SCRATCH_BLOCK] = kept


def _target_stores(worker: Any) -> dict[str, LayerStore]:
    """A draft's layers have no statistics, and numbers of their own that say nothing about the plan's layers."""
    return {name: store for name, store in worker.stores.items() if not worker.attention_layers[name].is_draft_layer}


def _unknown_layers(config: Any) -> set[int]:
    layers = served_layers(config).items()
    return {
        index for index, layer in layers if LayerFormat.parse(layer.format).keys.statistics and not layer.statistics
    }


def _measure(worker: Any, execute: Execute, finished: set[str]) -> None:
    """Runs passages through the worker as vLLM's own warm-up does, so every rank takes the same steps."""
    runner, unknown = worker.model_runner, _unknown_layers(worker.vllm_config)
    names = [name for name, store in _target_stores(worker).items() if store.config.layer in unknown]
    watched = {name: worker.attention_layers[name].impl for name in names}
    for attention in watched.values():
        attention.observer = HeadStatistics()
    runner.kv_connector.set_disabled(True)
    with runner.eplb.suppress() if hasattr(runner, "eplb") else nullcontext():
        for index, passage in enumerate([*_passages(worker.vllm_config), []]):
            step = _step(worker, request := f"_kvpack_statistics_{index}", passage)
            step.finished_req_ids, finished = finished, {request}
            execute(step)
            if passage:
                worker.sample_tokens(None)
            torch.accelerator.synchronize()  # the runner reuses its staging buffers as if the engine had waited
    runner.kv_connector.set_disabled(False)
    for name, attention in watched.items():
        replace_statistics(worker.stores[name], attention.observer.balance(), attention.observer.query_moment())
        attention.observer = None


def _passages(config: Any) -> list[list[int]]:
    model, drafts = config.model_config, config.speculative_config
    room = config.scheduler_config.max_num_batched_tokens - (drafts.max_num_new_slots_for_drafting if drafts else 0)
    longest = min(model.max_model_len - 1, room)
    return passages_for_statistics(cached_tokenizer_from_config(model), model.get_vocab_size(), longest, logger)


def _step(worker: Any, request: str, tokens: list[int]) -> SchedulerOutput:
    step = SchedulerOutput.make_empty()
    if tokens:
        groups = worker.model_runner.kv_cache_config.kv_cache_groups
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
        ]
        step.num_scheduled_tokens, step.total_num_scheduled_tokens = {request: len(tokens)}, len(tokens)
    return step
