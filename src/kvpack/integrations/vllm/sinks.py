"""Lets a prefix hit find its first 4 exact rows, which no page holds.

Each attention layer gets a twin that computes nothing. In the twins' cache group a request holds one block, whatever
its length, which is cached under the hash of its first page. So vLLM counts, shares and evicts the sinks like any other
block, and a prefix whose sinks were evicted is a miss.
"""

from collections.abc import Sequence
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import torch
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder
from vllm.v1.core.single_type_kv_cache_manager import SingleTypeKVCacheManager

from kvpack.pages import PAGE_TOKENS


class SinkManager(SingleTypeKVCacheManager):
    """Also ends a hit before the pages that the coming step has yet to write: a step reads first and writes after."""

    uses_slot_mapping = False
    # By block pool, because vLLM looks for hits through the class.
    _unwritten: ClassVar[WeakKeyDictionary[Any, set[bytes]]] = WeakKeyDictionary()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._unwritten[self.block_pool] = set()
        self._pages: dict[str, int] = {}  # of each request, how many were hit or have been announced as cached

    @classmethod
    def max_allocated_blocks_per_request(cls, *args: Any, **kwargs: Any) -> int:
        return 1

    @classmethod
    def find_longest_cache_hit(
        cls, block_hashes: Sequence[bytes], max_length: int, kv_cache_group_ids: list[int], block_pool: Any, **_: Any
    ) -> tuple[tuple[list[Any], ...], int]:
        unwritten, most = cls._unwritten[block_pool], min(max_length // PAGE_TOKENS, len(block_hashes))
        pages = next((page for page in range(most) if block_hashes[page] in unwritten), most)
        if pages and (blocks := block_pool.get_cached_block(block_hashes[0], kv_cache_group_ids)):
            return tuple([block] for block in blocks), pages * PAGE_TOKENS
        return tuple([] for _ in kv_cache_group_ids), 0

    def get_num_blocks_to_allocate(self, request_id: str, num_tokens: int, *args: Any, **kwargs: Any) -> int:
        return super().get_num_blocks_to_allocate(request_id, min(num_tokens, PAGE_TOKENS), *args, **kwargs)

    def allocate_new_blocks(self, request_id: str, num_tokens: int, num_tokens_main_model: int) -> list[Any]:
        return super().allocate_new_blocks(request_id, min(num_tokens, PAGE_TOKENS), num_tokens_main_model)

    def add_local_computed_blocks(
        self, request_id: str, new_computed_blocks: Any, num_local_computed_tokens: int, *args: Any, **kwargs: Any
    ) -> None:
        super().add_local_computed_blocks(request_id, new_computed_blocks, num_local_computed_tokens, *args, **kwargs)
        self._pages[request_id] = num_local_computed_tokens // PAGE_TOKENS

    def cache_blocks(self, request: Any, num_tokens: int, *args: Any, **kwargs: Any) -> None:
        super().cache_blocks(request, min(num_tokens, PAGE_TOKENS), *args, **kwargs)
        known = self._pages.get(request.request_id, 0)
        fresh = request.block_hashes[known : num_tokens // PAGE_TOKENS]
        self._unwritten[self.block_pool].update(fresh)
        self._pages[request.request_id] = known + len(fresh)

    def pop_blocks_for_free(self, request_id: str) -> list[Any]:
        self._pages.pop(request_id, None)
        return super().pop_blocks_for_free(request_id)

    def new_step_starts(self) -> None:
        self._unwritten[self.block_pool].clear()


class NoMetadata(AttentionMetadataBuilder[None]):
    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> None:
        return None


class SinkLayer(torch.nn.Module, AttentionLayerBase):
    def __init__(self, attention: Any) -> None:
        super().__init__()
        self.impl, self.kv_cache = attention.impl, torch.tensor([])
        self._describe = attention.get_kv_cache_config
        self._backend = type("SinkBackend", (attention.attn_backend,), {"get_builder_cls": lambda: NoMetadata})

    def get_attn_backend(self) -> type:
        return self._backend

    def get_kv_cache_config(self, vllm_config: Any) -> Any:
        return SinkManager.layer_config(self._describe(vllm_config).spec)
