"""Fixes each layer's head statistics before the first request."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from vllm import SamplingParams
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput

import kvpack
from kvpack.calibration import load_calibration
from kvpack.integrations.vllm.attention import PackAttention
from kvpack.integrations.vllm.plugin import logger
from kvpack.integrations.vllm.statistics import Observer, heads_of_rank
from kvpack.pages import pages_for

TEXT = Path(kvpack.__file__).parent / "evaluation" / "texts" / "search.txt"
TOKENS, PASSAGE_TOKENS = 1024, 256


def read_statistics(config: Any, layers: Mapping[str, PackAttention], path: str) -> None:
    model, ranks = config.model_config, config.parallel_config.tensor_parallel_size
    plan = kvpack.plan(model.hf_config, "cpu", config.cache_config.cache_dtype, dtype=model.dtype, log=False)
    known = load_calibration(plan, calibration=path)
    for layer in layers.values():
        entry = known[layer.served.config.layer]
        if entry.balance is None or entry.query_moment is None:
            raise ValueError(f"'{path}' has no head statistics. Run `kvpack calibrate` without --scales-only.")
        heads = heads_of_rank(len(entry.balance), get_tensor_model_parallel_rank(), ranks)
        layer.served.fix_statistics(entry.balance[heads], entry.query_moment[heads])


def measure_statistics(worker: Any, layers: Mapping[str, PackAttention]) -> None:
    """Runs built-in text through the worker as vLLM's own warm-up does, so every rank takes the same steps."""
    observers = {layer: Observer() for layer in layers.values()}
    for layer, observer in observers.items():
        layer.observer = observer
    for index, passage in enumerate(_passages(worker.vllm_config)):
        _read(worker, f"_kvpack_statistics_{index}", passage)
    for layer, observer in observers.items():
        layer.observer = None
        layer.served.fix_statistics(*observer.statistics(shaped=layer.served.backend.name != "triton"))


def _passages(config: Any) -> list[list[int]]:
    model = config.model_config
    length = min(PASSAGE_TOKENS, model.max_model_len - 1, config.scheduler_config.max_num_batched_tokens)
    count = -(-TOKENS // length)
    if (tokenizer := cached_tokenizer_from_config(model)) is None:
        logger.warning("kvpack has no tokenizer, so it measures the heads on random tokens. A calibration is better.")
        return torch.randint(
            model.get_vocab_size(), (count, length), generator=torch.Generator().manual_seed(0)
        ).tolist()
    logger.info("kvpack measures the heads on %d tokens of built-in text.", count * length)
    text = TEXT.read_text(encoding="utf-8").replace("\f", "\n")
    size = len(text) // count
    return [tokenizer.encode(text[index * size :][: 16 * length])[:length] for index in range(count)]


def _read(worker: Any, request: str, tokens: list[int]) -> None:
    # A first chunk reads no page, so all of them can go to vLLM's null block.
    groups = worker.model_runner.kv_cache_config.kv_cache_groups
    step = SchedulerOutput.make_empty()
    step.scheduled_new_reqs = [
        NewRequestData(
            req_id=request,
            prompt_token_ids=tokens,
            mm_features=[],
            sampling_params=SamplingParams(max_tokens=1, temperature=0),
            pooling_params=None,
            block_ids=tuple([0] * pages_for(len(tokens)) for _ in groups),
            num_computed_tokens=0,
            lora_request=None,
            prefill_token_ids=tokens,
        )
    ]
    step.num_scheduled_tokens, step.total_num_scheduled_tokens = {request: len(tokens)}, len(tokens)
    worker.execute_model(step)
    worker.sample_tokens(None)
    finish = SchedulerOutput.make_empty()
    finish.finished_req_ids = {request}
    worker.execute_model(finish)
