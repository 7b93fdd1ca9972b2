"""transformers' continuous batching on packed pages.

Its manager, scheduler, block allocator and sampler stay as they are. They are shown a cache whose blocks hold next to
nothing, and each block's number is that of our pages. Only the batch's tensors and the forward pass are ours.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import psutil
import torch
from torch import Tensor
from transformers import ContinuousBatchingConfig, PreTrainedConfig
from transformers.generation.continuous_batching.cache import PagedAttentionCache
from transformers.generation.continuous_batching.continuous_api import (
    ContinuousBatchingManager,
    ContinuousBatchProcessor,
)
from transformers.generation.continuous_batching.requests import TMP_TOKEN_ID
from transformers.generation.continuous_batching.scheduler import SCHEDULER_MAPPING

from kvpack.backends.openmp import dismiss_workers
from kvpack.cache.shared_pages import TOKENS_AFTER_HIT
from kvpack.integrations.transformers.batching.paged import PagedCache, PagePool, Work
from kvpack.integrations.transformers.enabling.enabled import STATE
from kvpack.methods.pages import PAGE_TOKENS, SINK_TOKENS, pages_for
from kvpack.plumbing.notices import logger

#: Unless the config says otherwise. Each running request holds exact rows, which would crowd out the pages.
MAX_REQUESTS = 64
BATCH_TOKENS = 2048
#: transformers' allocator numbers this many blocks that it never hands out.
SPARE_BLOCKS = 2
#: A compiled step: the logits [rows, 1, vocabulary] from a cache and its inputs.
Decode = Callable[[PagedCache, Mapping[str, Tensor]], Tensor]


class BlockBooks(PagedAttentionCache):
    """Every layer counts as full attention, so a window keeps its old pages."""

    def __init__(self, pool: PagePool, settings: ContinuousBatchingConfig) -> None:
        nothing = (torch.Size([1, 1, 1, 1]), torch.float16, torch.device("cpu"))
        config = PreTrainedConfig.from_dict({"num_hidden_layers": 1})
        self.pages = pool
        super().__init__(config, settings, torch.device("cpu"), {0: [nothing, nothing]})

    def blocks_of(self, request_id: str) -> list[int]:
        return self.layer_to_allocator[0].block_table[request_id]

    def search_prefix_match(self, request_id: str, prompt_ids: list[int]) -> int:
        shares = self.pages.can_share(request_id, tuple(prompt_ids[:SINK_TOKENS]))
        # The stock search leaves the last of the tokens that it is given.
        return super().search_prefix_match(request_id, prompt_ids[: 1 - TOKENS_AFTER_HIT]) if shares else 0

    def mark_complete_blocks(self, state: Any, complete_blocks: dict[str, int]) -> None:
        """Also for a request that has just ended, or a prompt whose answer is one token would never be shared."""
        for name, count in complete_blocks.items() if self.allow_block_sharing else ():
            tokens = state.initial_tokens + state.generated_tokens
            self.cache_allocators[name].mark_complete_blocks(state.request_id, tokens, count)

    def free_blocks(self, request_id: str, no_cache: bool = False) -> None:
        super().free_blocks(request_id, no_cache)
        self.pages.release(request_id)

    def free_all_requests(self, clear_ledgers: bool = False) -> None:
        super().free_all_requests(clear_ledgers)
        self.pages.release()

    def prepare_fork_request(self, *args: Any) -> list[str]:
        """None is forked: each further sequence of a request waits as a new one, and shares its prompt's pages."""
        return []


class Passes:
    """In the place of transformers' batch tensors, which hold an index for each cached token and a dense mask."""

    compute_stream = None

    def __init__(self, manager: PackedManager, books: BlockBooks) -> None:
        self._cache, self._compiled, self._books = manager.cache, manager.compiled, books
        self._processors: Any = manager.logit_processor
        self._model: Any = manager.model
        self._logprobs = manager.continuous_batching_config.return_logprobs
        self.reset()

    def reset(self) -> None:
        self._requests: list[Any] = []
        self._works: list[Work] = []
        self._sampled = torch.zeros(2, 0, dtype=torch.int32)  # the tokens, and the bits of their log-probabilities

    def prepare_batch_tensors(self, requests_in_batch: list[Any], **_: Any) -> None:
        self.reset()
        for scheduled in requests_in_batch:
            state = scheduled.state
            opening = tuple((state.initial_tokens[:SINK_TOKENS] + state.generated_tokens[:SINK_TOKENS])[:SINK_TOKENS])
            blocks = self._books.blocks_of(state.request_id)
            self._works.append(Work(state.request_id, opening, state.position_offset, state.tokens_to_process, blocks))
            self._requests.append(scheduled)
            state.position_offset += scheduled.query_length
            if scheduled.has_new_token:
                state.tokens_to_process = [TMP_TOKEN_ID]

    def compute(self, sample: Callable[[Tensor, Tensor], None]) -> None:
        works, device = self._works, self._model.device
        wanted = [index for index, scheduled in enumerate(self._requests) if scheduled.has_new_token]
        scores = self._decode(wanted) if all(len(work.tokens) == 1 for work in works) else self._read(wanted)
        self._cache.pool.keep_sinks(works)
        if not wanted:
            return
        if self._processors.do_processing:
            settings = torch.zeros(self._processors.tensors_required, len(wanted), dtype=torch.int32, device=device)
            last = torch.tensor([works[index].tokens[-1] for index in wanted], device=device)
            scores = self._processors(last, scores, self._processors.prepare_tensor_args(self._requests, settings))
        self._sampled = torch.zeros(2, len(wanted), dtype=torch.int32, device=device)
        sample(scores[None], self._sampled)

    def prepare_batch_update(self) -> tuple[list[Any], list[int], list[float] | None]:
        logprobs = self._sampled[1].view(torch.float32).tolist() if self._logprobs else None
        return self._requests, self._sampled[0].tolist(), logprobs

    def _decode(self, wanted: list[int]) -> Tensor:
        rows = min((size for size in self._compiled if size >= len(self._works)), default=0)
        inputs = self._cache.inputs_for(self._works, rows or len(self._works))
        if rows:
            return self._compiled[rows](self._cache, inputs)[wanted, 0].float()
        return self._forward(inputs)[wanted, 0].float()

    def _read(self, wanted: list[int]) -> Tensor:
        inputs = self._cache.inputs_for(self._works)
        ends = torch.tensor([len(work.tokens) for work in self._works]).cumsum(0)[wanted].to(self._model.device) - 1
        if self._model._supports_logits_to_keep() and wanted:
            return self._forward(inputs, logits_to_keep=ends)[0].float()
        if self._model._supports_logits_to_keep():
            return self._forward(inputs, logits_to_keep=1)[0, :0].float()
        return self._forward(inputs)[0, ends].float()

    def _forward(self, inputs: Mapping[str, Tensor], **options: Any) -> Tensor:
        return self._model.forward(**inputs, cache=self._cache, use_cache=True, **options).logits


class Processor(ContinuousBatchProcessor):
    @torch.no_grad()
    def _generation_step(self, model: Any) -> None:
        self.inputs_and_outputs.compute(self.model_runner._sample)  # type: ignore[union-attr]


class PackedManager(ContinuousBatchingManager):
    continuous_batching_config: Any  # with every size resolved

    def __init__(self, model: Any, generation_config: Any, settings: ContinuousBatchingConfig, hints: Any) -> None:
        if getattr(model, "_device_mesh", None) is not None:
            raise ValueError("kvpack's continuous batching runs on one device. For tensor parallelism, use vLLM.")
        if settings.cpu_offload_space:
            raise ValueError(f"cpu_offload_space must be 0 on packed pages, not {settings.cpu_offload_space}.")
        chosen = settings.max_requests_per_batch, settings.max_batch_tokens
        with torch.no_grad():
            self.cache = PagedCache(model.eval(), getattr(model, STATE).recipe)
        super().__init__(model, generation_config, settings, hints)
        #: Compiled decode steps by their rows. The one with the fewest that hold a batch runs it.
        self.compiled: dict[int, Decode] = {}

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

    def _block_count(self) -> int:
        """Of 64 tokens. `num_blocks` counts blocks of the config's own size, so it holds the tokens that it would."""
        settings, pool = self.continuous_batching_config, self.cache.pool
        if settings.num_blocks is not None:
            return pages_for(settings.num_blocks * settings.page_size)
        free = (
            torch.cuda.mem_get_info(pool.device)[0] if pool.device.type == "cuda" else psutil.virtual_memory().available
        )
        budget = int(free * settings.max_memory_percent)
        # The slots double as they fill, so up to twice as many may exist.
        while (
            settings.max_requests_per_batch > 1 and 2 * settings.max_requests_per_batch * pool.slot_bytes > budget // 2
        ):
            settings.max_requests_per_batch //= 2
        blocks = (budget - 2 * settings.max_requests_per_batch * pool.slot_bytes) // pool.block_bytes
        if blocks < 1:
            raise MemoryError(f"{budget:,} bytes hold no KV cache for this model. Raise max_memory_percent.")
        longest = getattr(self.model.config.get_text_config(decoder=True), "max_position_embeddings", None)
        return min(blocks, 2 * settings.max_requests_per_batch * pages_for(longest)) if longest else blocks

    def _get_batch_processor(self) -> ContinuousBatchProcessor:
        if self.batch_processor is not None:
            self.batch_processor.reset()
            return self.batch_processor
        settings, pool = self.continuous_batching_config, self.cache.pool
        books = BlockBooks(pool, settings)
        pool.allocate(settings.num_blocks + SPARE_BLOCKS, settings.max_requests_per_batch)
        logger.info(
            "The cache holds %s tokens in %s MiB, for up to %s requests at once.",
            f"{settings.num_blocks * PAGE_TOKENS:,}",
            f"{settings.num_blocks * pool.block_bytes / 2**20:,.0f}",
            settings.max_requests_per_batch,
        )
        kind: Any = SCHEDULER_MAPPING[settings.scheduler_type]
        scheduler = kind(books, settings.safety_margin, settings.max_requests_per_batch)
        # The stock processor sizes its batch tensors by these two, and ours replace them.
        books.max_tokens_read = books.max_batch_tokens = settings.max_requests_per_batch
        processor = Processor(
            *(books, books.config, self.generation_config, settings, self.logit_processor),
            *(self.input_queue, self.cancel_queue, self.output_router, self.background_thread_status),
            *(torch.device("cpu"), self.model.dtype, scheduler, self.distributed_helper),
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
