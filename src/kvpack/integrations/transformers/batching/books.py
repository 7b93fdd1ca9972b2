"""transformers' allocator of blocks, shown a cache whose blocks hold next to nothing. Their numbers are our pages'."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, Protocol

import torch
from transformers import ContinuousBatchingConfig, PreTrainedConfig
from transformers.generation.continuous_batching.cache import PagedAttentionCache

from kvpack.integrations.transformers.batching.paged import BatchedModel
from kvpack.methods.pages import PAGE_TOKENS
from kvpack.served import TOKENS_AFTER_HIT

#: The allocator never hands out this many first blocks.
SPARE_BLOCKS = 2


class Archive(Protocol):
    """Full pages that outlive the pool."""

    def keep(self, tokens: list[int], blocks: list[int]) -> None: ...

    def pages_after(self, hit: int, tokens: list[int]) -> Iterator[tuple[int, Callable[[list[int]], None]]]:
        """Runs of pages that follow the first `hit` tokens: how many, and what copies them into as many blocks."""


class BlockBooks(PagedAttentionCache):
    """Every layer counts as full attention, so a window keeps its old pages."""

    def __init__(self, batched: BatchedModel, settings: ContinuousBatchingConfig) -> None:
        nothing = (torch.Size([1, 1, 1, 1]), torch.float16, torch.device("cpu"))
        config = PreTrainedConfig.from_dict({"num_hidden_layers": 1})
        super().__init__(config, settings, torch.device("cpu"), {0: [nothing, nothing]})
        self.max_single_request_tokens = min(self.max_single_request_tokens, batched.longest)
        self.batched, self._allocator = batched, self.layer_to_allocator[0]
        self.archive: Archive | None = None
        #: Counts the changes of the weights. A request shares pages only with those that began at the same count.
        self.epoch, self.has_rested = 0, True
        #: By request: its epoch, its hit, and the tokens of its full pages.
        self.requests: dict[str, SimpleNamespace] = {}

    def blocks_of(self, request_id: str) -> list[int]:
        return self._allocator.block_table[request_id]

    def search_prefix_match(self, request_id: str, prompt_ids: list[int]) -> int:
        is_new = request_id not in self.requests  # the scheduler asks at every step for as long as a request waits
        own = self.requests[request_id] = SimpleNamespace(epoch=self.epoch, hit=0, full=[])
        key = _salted(prompt_ids[: 1 - TOKENS_AFTER_HIT], own.epoch)  # the stock search leaves the last token
        own.hit = super().search_prefix_match(request_id, key)
        for count, fill in self.archive.pages_after(own.hit, key[:-1]) if self.archive and is_new else ():
            state: Any = SimpleNamespace(request_id=request_id, current_len=lambda: own.hit)
            if not self.can_store_request_tokens(state, count * PAGE_TOKENS):
                break
            fill(self.blocks_of(request_id)[-count:])
            self._allocator.mark_complete_blocks(request_id, key, count)
            own.hit += count * PAGE_TOKENS
        return own.hit

    def can_store_request_tokens(self, state: Any, request_len: int, dry_run: bool = False) -> bool:
        """The scheduler would keep a new request waiting for all the others to end, beside pages that nobody uses."""
        fits = super().can_store_request_tokens(state, request_len, dry_run)
        if not fits and not dry_run and self.evict_cached_blocks():
            self.pool.try_to_free_sectors()
            return super().can_store_request_tokens(state, request_len)
        return fits

    def mark_complete_blocks(self, state: Any, complete_blocks: dict[str, int]) -> None:
        """Also for a request that has just ended, or a prompt whose answer is one token would never be shared."""
        for count in complete_blocks.values():
            own, tokens = self.requests[state.request_id], state.initial_tokens + state.generated_tokens
            own.full = _salted(tokens[: state.position_offset // PAGE_TOKENS * PAGE_TOKENS], own.epoch)
            self._allocator.mark_complete_blocks(state.request_id, own.full, count)

    def free_blocks(self, request_id: str, no_cache: bool = False) -> None:
        if (own := self.requests.pop(request_id, None)) and own.full and self.archive and not no_cache:
            self.archive.keep(own.full, self.blocks_of(request_id))
        super().free_blocks(request_id, no_cache)
        self.batched.slots.pop(request_id, None)

    def free_all_requests(self, clear_ledgers: bool = False) -> None:
        super().free_all_requests(clear_ledgers)
        self.batched.slots.clear()
        self.requests.clear()

    def restore_memory(self) -> bool:
        """Called at the end of every pause."""
        self.has_rested = True
        return super().restore_memory()

    def prepare_fork_request(self, *args: Any) -> list[str]:
        """None is forked: each further sequence of a request waits as a new one, and shares its prompt's pages."""
        return []


def _salted(tokens: list[int], epoch: int) -> list[int]:
    """Each page's hash depends on all the tokens before it, so another first token is another chain."""
    return [hash((epoch, tokens[0])) % 2**31, *tokens[1:]] if epoch and tokens else tokens
