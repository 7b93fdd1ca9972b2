"""Fixes the head statistics that all requests share: those that came with the plan, or else from some text."""

from typing import Any

import torch
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.core.sched.output import SchedulerOutput

from kvpack.cache.shared_pages import heads_of_rank, replace_statistics
from kvpack.cache.store import LayerStore
from kvpack.calibration.file import read_statistics
from kvpack.codecs.statistics import HeadStatistics
from kvpack.integrations.starting import passages_for_statistics
from kvpack.integrations.vllm.config import served_layers
from kvpack.integrations.vllm.plugin import logger
from kvpack.integrations.vllm.rehearsal import SCRATCH_BLOCK, Execute, longest_prompt, rehearse
from kvpack.methods import LayerFormat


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
    config = worker.vllm_config
    model, unknown = config.model_config, _unknown_layers(config)
    names = [name for name, store in _target_stores(worker).items() if store.config.layer in unknown]
    watched = {name: worker.attention_layers[name].impl for name in names}
    for attention in watched.values():
        attention.observer = HeadStatistics()
    tokenizer = cached_tokenizer_from_config(model)
    passages = passages_for_statistics(tokenizer, model.get_vocab_size(), longest_prompt(config), logger)
    rehearse(worker, execute, [[passage] for passage in passages], finished)
    for name, attention in watched.items():
        replace_statistics(worker.stores[name], attention.observer.balance(), attention.observer.query_moment())
        attention.observer = None
