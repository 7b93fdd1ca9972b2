"""How vLLM's scheduler hands out blocks. Everything that a request stores lies in vLLM's one pool.

A layer has up to three parts there, which vLLM takes for layers:

    pages   as many blocks as its attention reaches over
    ring    the 132 exact rows, in a block that the request holds only while it runs
    sinks   a copy of the first 4 exact rows, which a prefix hit finds in no page

All blocks have one size, and each holds the parts of one group of layers side by side.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from vllm.utils.math_utils import cdiv, round_up
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.kv_cache_planning import DefaultKVCacheConfigBuilder
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheGroup, KVQuantMode, MambaSpec

from kvpack.integrations.vllm.config import sends_by_layer
from kvpack.methods.pages import PAGE_TOKENS
from kvpack.planning.engines.vllm_pack import PART_ALIGNMENT, STATE_ALIGNMENT, cheapest_split, part_bytes


def byte_spec(size: int, block_tokens: int) -> AttentionSpec:
    """`size` bytes of each block. vLLM counts them by token, and they split evenly among the block's pages."""
    return AttentionSpec(
        block_size=block_tokens,
        num_kv_heads=1,
        head_size=1,
        dtype=torch.uint8,
        kv_quant_mode=KVQuantMode.CUSTOM,
        state_content_bytes=part_bytes(size, block_tokens) // block_tokens,
        block_stride_alignment=block_tokens // PAGE_TOKENS * PART_ALIGNMENT,
    )


class WrittenFirst(managers.SingleTypeKVCacheManager):
    """Offers a block for hits from the step after the one that fills it, since a step reads first and writes after."""

    uses_slot_mapping = False
    zeroes_new_blocks = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._offers: defaultdict[str, list[Callable[[], None]]] = defaultdict(list)

    def cache_blocks(self, request: Any, *args: Any, **kwargs: Any) -> None:
        self._offers[request.request_id].append(partial(super().cache_blocks, request, *args, **kwargs))

    def new_step_starts(self) -> None:
        for offers in self._offers.values():
            for offer in offers:
                offer()
        self._offers.clear()

    def cache_blocks_on_free(self, request: Any) -> None:
        for offer in self._offers.pop(request.request_id, ()):
            if request.is_finished():  # a preempted request is taken out of the step that would have written them
                offer()


class Pages(WrittenFirst):
    """A hit leaves at least `tokens_after_hit` of its prompt to compute."""

    @classmethod
    def find_longest_cache_hit(cls, *, max_length: int, **lookup: Any) -> Any:
        if (tokens := lookup.get("num_request_tokens")) is not None:
            max_length = min(max_length, max(tokens - lookup["manager_config"].params.tokens_after_hit, 0))
        return super().find_longest_cache_hit(max_length=max_length, **lookup)


class FullPages(Pages, managers.FullAttentionManager):
    @dataclass(frozen=True)
    class Params(managers.FullAttentionManager.Params):
        tokens_after_hit: int = 0


class SlidingPages(Pages, managers.SlidingWindowManager):
    @dataclass(frozen=True)
    class Params(managers.SlidingWindowManager.Params):
        tokens_after_hit: int = 0

    def cache_blocks(self, request: Any, *args: Any, replay_boundaries: Sequence[int], **kwargs: Any) -> None:
        """vLLM keeps a window only where it expects a hit to end, and ours may end earlier."""
        ends = (request.num_prompt_tokens, request.shared_prefix_boundary)
        earlier = [max(end - self.manager_config.params.tokens_after_hit, 0) for end in ends]
        super().cache_blocks(request, *args, replay_boundaries=[*replay_boundaries, *earlier], **kwargs)


class ChunkedPages(Pages, managers.ChunkedLocalAttentionManager):
    @dataclass(frozen=True)
    class Params(managers.ChunkedLocalAttentionManager.Params):
        tokens_after_hit: int = 0


class Sinks(WrittenFirst):
    """One block, whatever the length, which is cached under the hash of the first. Without it, a prefix is a miss."""

    @classmethod
    def max_allocated_blocks_per_request(cls, *args: Any, **kwargs: Any) -> int:
        return 1

    @classmethod
    def find_longest_cache_hit(
        cls, block_hashes: Sequence[bytes], max_length: int, kv_cache_group_ids: list[int], block_pool: Any, **_: Any
    ) -> tuple[tuple[list[Any], ...], int]:
        hashes = min(max_length // block_pool.hash_block_size, len(block_hashes))
        if hashes and (blocks := block_pool.get_cached_block(block_hashes[0], kv_cache_group_ids)):
            return tuple([block] for block in blocks), hashes * block_pool.hash_block_size
        return tuple([] for _ in kv_cache_group_ids), 0

    def get_num_blocks_to_allocate(self, request_id: str, num_tokens: int, *args: Any, **kwargs: Any) -> int:
        return super().get_num_blocks_to_allocate(request_id, min(num_tokens, self.block_size), *args, **kwargs)

    def allocate_new_blocks(self, request_id: str, num_tokens: int, num_tokens_main_model: int) -> list[Any]:
        return super().allocate_new_blocks(request_id, min(num_tokens, self.block_size), num_tokens_main_model)

    def cache_blocks(self, request: Any, num_tokens: int, *args: Any, **kwargs: Any) -> None:
        super().cache_blocks(request, min(num_tokens, self.block_size), *args, **kwargs)


class Grouping(DefaultKVCacheConfigBuilder):
    """vLLM's own grouping pads every layer to the largest, or widens every block to the largest kind of layer."""

    def get_kv_cache_groups(self, vllm_config: Any, layer_configs: dict[str, Any]) -> list[KVCacheGroup]:
        layers = {name: _unpadded(layer) for name, layer in layer_configs.items()}
        kinds: defaultdict[Any, list[str]] = defaultdict(list)
        for name, layer in layers.items():
            kinds[layer.manager_config, layer.spec if isinstance(layer.spec, MambaSpec) else None].append(name)

        def group(names: list[str]) -> KVCacheGroup:
            return KVCacheGroup.from_layers({name: layers[name] for name in names})

        def blocks_held(names: list[str], tokens: int) -> int:
            whole = group(names)
            blocks = cdiv(min(whole.sliding_window_reach or tokens, tokens), whole.block_size)
            return min(blocks, whole.max_allocated_blocks_per_request(vllm_config))

        sized = [
            ({name: layers[name].spec.page_size_bytes for name in names}, partial(blocks_held, names))
            for names in kinds.values()
        ]
        split = [names for groups in cheapest_split(sized) for names in groups]
        if sends_by_layer(vllm_config):
            # Pages lie in slices all over their block, so a group's parts must cover its padding too.
            stride = self.get_kv_cache_config_from_groups(vllm_config, [*map(group, split)], 1).kv_cache_tensors[0].size
            for names in split:
                if issubclass((last := layers[names[-1]]).manager_cls, Pages):
                    size = last.spec.page_size_bytes + stride - group(names).page_size_bytes
                    layers[names[-1]] = replace(last, spec=byte_spec(size, last.spec.block_size))
        return [group(names) for names in split]


def _unpadded(layer: Any) -> Any:
    """vLLM pads a recurrent state to the size of one attention layer's block, which only its own grouping needs."""
    if not isinstance(layer.spec, MambaSpec):
        return layer
    size = round_up(layer.spec.state_content_size_bytes, STATE_ALIGNMENT)
    return replace(layer, spec=replace(layer.spec, page_size_padded=size, block_stride_alignment=STATE_ALIGNMENT))
