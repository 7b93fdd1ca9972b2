"""transformers' continuous batching on packed pages. Its manager, scheduler and sampler stay, and the pass is ours."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import psutil
import torch
from torch import Tensor
from transformers import ContinuousBatchingConfig
from transformers.generation.continuous_batching.continuous_api import (
    ContinuousBatchingManager,
    ContinuousBatchProcessor,
)
from transformers.generation.continuous_batching.requests import TMP_TOKEN_ID
from transformers.generation.continuous_batching.scheduler import SCHEDULER_MAPPING

from kvpack.backends.openmp import dismiss_workers
from kvpack.integrations.transformers.batching.books import SPARE_BLOCKS, BlockBooks
from kvpack.integrations.transformers.batching.paged import BatchedModel, Work
from kvpack.integrations.transformers.enabling.hooks import enabled_recipe
from kvpack.integrations.transformers.reader import positions_of
from kvpack.methods.pages import PAGE_TOKENS, SINK_TOKENS, pages_for
from kvpack.plumbing.notices import logger

#: Unless the config says otherwise. Each running request holds exact rows, which would crowd out the pages.
MAX_REQUESTS = 64
BATCH_TOKENS = 2048


class Passes:
    """In the place of transformers' batch tensors, which hold an index for each cached token and a dense mask."""

    compute_stream = None

    def __init__(self, manager: Any, books: BlockBooks) -> None:
        self._books, self._processors = books, manager.logit_processor
        self._logprobs = manager.continuous_batching_config.return_logprobs
        #: In the place of transformers' sampler: a request's next token from its logits.
        self.choose: Callable[[str, Tensor], int] | None = None
        self.reset()

    def reset(self) -> None:
        self._requests: list[Any] = []
        self._works: list[Work] = []
        self._sampled = torch.zeros(2, 0, dtype=torch.int32)  # the tokens, and the bits of their log-probabilities

    def prepare_batch_tensors(self, requests_in_batch: list[Any], **_: Any) -> None:
        self.reset()
        for scheduled in requests_in_batch:
            state = scheduled.state
            opening, blocks = state.initial_tokens[:SINK_TOKENS], self._books.blocks_of(state.request_id)
            self._works.append(Work(state.request_id, opening, state.position_offset, state.tokens_to_process, blocks))
            self._requests.append(scheduled)
            state.position_offset += scheduled.query_length
            if scheduled.has_new_token:
                state.tokens_to_process = [TMP_TOKEN_ID]

    def compute(self, sample: Callable[[Tensor, Tensor], None]) -> None:
        wanted = [index for index, scheduled in enumerate(self._requests) if scheduled.has_new_token]
        scores, works = self._books.batched.logits(self._works, wanted, self._books.epoch), self._works
        self._sampled = torch.zeros(2, len(wanted), dtype=torch.int32, device=scores.device)
        if self.choose is not None:
            chosen = [self.choose(works[index].request, row) for index, row in zip(wanted, scores, strict=True)]
            self._sampled[0] = torch.tensor(chosen, dtype=torch.int32)
        elif wanted:
            if (processors := self._processors).do_processing:
                settings = self._sampled.new_zeros(processors.tensors_required, len(wanted))
                last = torch.tensor([works[index].tokens[-1] for index in wanted], device=scores.device)
                scores = processors(last, scores, processors.prepare_tensor_args(self._requests, settings))
            sample(scores[None], self._sampled)

    def prepare_batch_update(self) -> tuple[list[Any], list[int], list[float] | None]:
        logprobs = self._sampled[1].view(torch.float32).tolist() if self._logprobs else None
        return self._requests, self._sampled[0].tolist(), logprobs


class Processor(ContinuousBatchProcessor):
    cache: BlockBooks
    inputs_and_outputs: Any
    #: False where nothing can change the weights.
    watches_weights = True
    _stamp: Tensor | None = None

    def _update_tp_group_state(self) -> bool:
        """Takes in new requests, and waits out a pause. Weights may change in a pause, or while nothing runs."""
        self.cache.has_rested |= not self.has_pending_requests()
        stops = super()._update_tp_group_state()
        if self.cache.has_rested and self.watches_weights and self.has_pending_requests():
            stamp = self.cache.batched.stamp()
            self.cache.epoch += self._stamp is not None and not torch.equal(stamp, self._stamp)
            self._stamp, self.cache.has_rested = stamp, False
        return stops

    @torch.no_grad()
    def _generation_step(self, model: Any) -> None:
        try:
            self.inputs_and_outputs.compute(self.model_runner._sample)
        except Exception as error:  # the requests of this pass fail, and the others go on
            logger.exception("A forward pass failed.")
            self.handle_batch_error(error)
            self.inputs_and_outputs.reset()


def _scheduler(books: BlockBooks, settings: Any) -> Any:
    stock: Any = SCHEDULER_MAPPING[settings.scheduler_type]

    class Scheduler(stock):
        block_new_requests: bool

        def clear_cancelled_requests(self) -> list[Any]:
            """Once it has set a request aside, the stock class waits for one to finish, even if all have left."""
            cancelled = super().clear_cancelled_requests()
            self.block_new_requests = self.block_new_requests and bool(self.active_requests) and not cancelled
            return cancelled

        def _get_waiting_candidates(self) -> list[Any]:
            """No more than there are slots for."""
            return super()._get_waiting_candidates()[: max(self.max_requests_per_batch - len(self.active_requests), 0)]

    return Scheduler(books, settings.safety_margin, settings.max_requests_per_batch)


class PackedManager(ContinuousBatchingManager):
    continuous_batching_config: Any  # with every size resolved

    def __init__(self, model: Any, generation_config: Any, settings: ContinuousBatchingConfig, hints: Any) -> None:
        if getattr(model, "_device_mesh", None) is not None:
            raise ValueError("kvpack's continuous batching runs on one device. For tensor parallelism, use vLLM.")
        if settings.cpu_offload_space:
            raise ValueError(f"cpu_offload_space must be 0 on packed pages, not {settings.cpu_offload_space}.")
        chosen = settings.max_requests_per_batch, settings.max_batch_tokens
        needed = hints and hints.max_prompt_length + hints.max_generated_length
        self.batched = BatchedModel(model.eval(), enabled_recipe(model), needed)
        super().__init__(model, generation_config, settings, hints)

        own = self.continuous_batching_config
        own.max_requests_per_batch = chosen[0] or min(own.max_requests_per_batch, MAX_REQUESTS)
        own.max_batch_tokens = chosen[1] or BATCH_TOKENS
        own.num_blocks, own.num_sectors, own.page_size = self._block_count(), None, PAGE_TOKENS
        own.use_cuda_graph, own.use_async_batching, own.max_blocks_per_request = (False, False), False, 0
        own.varlen_compile_config = own.decode_compile_config = None

    def start(self) -> None:
        dismiss_workers()
        super().start()

    def switch_to_cb_friendly_attn(self, *args: Any) -> None:
        """The attention stays kvpack's."""

    def add_request(self, input_ids: list[int], *args: Any, **kwargs: Any) -> str | None:
        if not len(input_ids):
            raise ValueError("A request needs at least one token.")
        return super().add_request(input_ids, *args, **kwargs)

    def _block_count(self) -> int:
        """Of 64 tokens. `num_blocks` counts blocks of the config's own size, so it holds the tokens that it would."""
        settings, served = self.continuous_batching_config, self.batched.served
        if settings.num_blocks is not None:
            return pages_for(settings.num_blocks * settings.page_size)
        on_gpu = served.device.type == "cuda"
        free = torch.cuda.mem_get_info(served.device)[0] if on_gpu else psutil.virtual_memory().available
        budget = int(free * settings.max_memory_percent) - served.kept_sinks_bytes()
        requests = max(min(settings.max_requests_per_batch, budget // 4 // max(served.slot_bytes(), 1)), 1)
        settings.max_requests_per_batch = requests
        blocks = (budget - (requests + 1) * served.slot_bytes()) // served.page_bytes() - SPARE_BLOCKS
        if blocks < 1:
            raise MemoryError(f"{budget:,} bytes hold no KV cache for this model. Raise max_memory_percent.")
        longest = positions_of(self.model.config)
        return min(blocks, 2 * requests * pages_for(longest)) if longest else blocks

    def _get_batch_processor(self) -> ContinuousBatchProcessor:
        if self.batch_processor is not None:
            self.batch_processor.reset()
            return self.batch_processor
        settings = self.continuous_batching_config
        books = BlockBooks(self.batched, settings)
        self.batched.allocate(settings.num_blocks + SPARE_BLOCKS, settings.max_requests_per_batch)
        logger.info(
            "The cache holds %s tokens in %s MiB, for up to %s requests at once.",
            f"{settings.num_blocks * PAGE_TOKENS:,}",
            f"{settings.num_blocks * self.batched.served.page_bytes() / 2**20:,.0f}",
            settings.max_requests_per_batch,
        )
        # The stock processor sizes its batch tensors by these two, and ours replace them.
        books.max_tokens_read = books.max_batch_tokens = settings.max_requests_per_batch
        processor = Processor(
            *(books, books.config, self.generation_config, settings, self.logit_processor),
            *(self.input_queue, self.cancel_queue, self.output_router, self.background_thread_status),
            *(torch.device("cpu"), self.model.dtype, _scheduler(books, settings), self.distributed_helper),
        )
        processor.inputs_and_outputs = processor.model_runner.inputs_and_outputs = Passes(self, books)  # type: ignore[assignment]
        # Nothing is gathered into a buffer, so a batch may read any number of tokens.
        books.max_tokens_read = 2**62
        books.max_batch_tokens = processor.max_batch_tokens = settings.max_batch_tokens
        self._use_prefix_sharing = books.use_prefix_sharing
        return processor


def init_continuous_batching(
    model: Any, generation_config: Any = None, continuous_batching_config: Any = None, workload_hints: Any = None
) -> PackedManager:
    if model._cached_continuous_batching_manager is not None:
        return model._cached_continuous_batching_manager
    generation_config = generation_config or model.generation_config
    if generation_config.eos_token_id is None:
        generation_config.eos_token_id = -1
    settings = continuous_batching_config or getattr(generation_config, "continuous_batching_config", None)
    return PackedManager(model, generation_config, settings or ContinuousBatchingConfig(), workload_hints)
