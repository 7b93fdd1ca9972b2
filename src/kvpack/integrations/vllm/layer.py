"""One attention layer's share of the side pool, and its view of vLLM's blocks.

A block of one KV head is its key page, then its value page. vLLM counts bytes by token, so it is padded to a multiple
of 64 bytes. A sink block has the same size, and begins with the first 4 exact keys and then the first 4 exact values.
"""

import torch
from torch import Tensor

from kvpack.backends.call import AttentionOptions, Kernels, PagedKV, Pool
from kvpack.backends.selection import Backend
from kvpack.cache.config import LayerConfig
from kvpack.cache.slots import Slots
from kvpack.codecs.statistics import fold_moment
from kvpack.methods import LayerFormat
from kvpack.pages import PAGE_TOKENS, SINK_TOKENS, pages_for

# `step` adds its queries to the moment. Only the moment's shape counts, and at this size float32 drops what is added.
PINNED_POWER = 2.0**80


def page_sizes(layer_format: LayerFormat, key_dim: int, value_dim: int) -> tuple[int, int]:
    return layer_format.keys.page_bytes(key_dim, "keys"), layer_format.values.page_bytes(value_dim, "values")


def token_bytes(layer_format: LayerFormat, key_dim: int, value_dim: int) -> int:
    """A 64th of a block of one KV head."""
    return pages_for(sum(page_sizes(layer_format, key_dim, value_dim)))


class ServedLayer:
    """`blocks` is always vLLM's uint8 [blocks, kv_heads, 64, token_bytes], dense in the last two axes."""

    def __init__(self, config: LayerConfig, backend: Backend, slots: int, device: torch.device) -> None:
        self.config, self.backend = config, backend
        self.slots = Slots(config, slots, device)
        self.slots.tensors["balance"].fill_(1)
        self._scale = torch.ones(config.kv_heads, dtype=torch.float32, device=device)
        self._bound: tuple[tuple[int, ...], Kernels] | None = None

    def fix_statistics(self, balance: Tensor, query_moment: Tensor) -> None:
        """[kv_heads, width] and [kv_heads, width, width], for every request from now on."""
        power = query_moment.diagonal(dim1=1, dim2=2).mean(1)[:, None, None]
        shape = torch.where(power > 0, query_moment / power, torch.eye(self.config.key_dim).to(query_moment))
        self.slots.tensors["balance"].copy_(balance)
        self.slots.tensors["moment"].copy_(fold_moment(shape) * PINNED_POWER)

    def step(
        self,
        blocks: Tensor,
        block_table: Tensor,
        spans: Tensor,
        chunk: tuple[Tensor, Tensor, Tensor, Tensor],
        options: AttentionOptions,
    ) -> None:
        """`chunk` is the queries, keys, values and output, each [tokens, heads, width]."""
        addresses = (blocks.data_ptr(), len(blocks), block_table.data_ptr(), spans.data_ptr(), len(spans))
        if self._bound is None or self._bound[0] != addresses:
            self._bound = addresses, self.backend.bind(self.paged(blocks, block_table, spans))
        q, k, v, out = (tensor.transpose(0, 1)[None] for tensor in chunk)
        self._bound[1].step(q, k, v, out, options)

    def paged(self, blocks: Tensor, block_table: Tensor, spans: Tensor) -> PagedKV:
        config, held = self.config, self.slots.tensors
        key_bytes, value_bytes = page_sizes(config.format, config.key_dim, config.value_dim)
        pages = _as_bytes(blocks)
        keys, values = pages[..., :key_bytes], pages[..., key_bytes : key_bytes + value_bytes]
        return PagedKV(
            Pool(config.format.keys, config.key_dim, keys, self._scale, held["keys"]),
            Pool(config.format.values, config.value_dim, values, self._scale, held["values"]),
            block_table,
            spans,
            held["balance"],
            held["moment"],
            config.layer,
        )

    def save_sinks(self, blocks: Tensor, block: int, slot: int) -> None:
        for stored, exact in self._sinks(blocks, block, slot):
            stored.copy_(exact)

    def load_sinks(self, blocks: Tensor, block: int, slot: int) -> None:
        for stored, exact in self._sinks(blocks, block, slot):
            exact.copy_(stored)

    def move(self, source: int, slot: int) -> None:
        for side in ("keys", "values"):
            self.slots.tensors[side][slot] = self.slots.tensors[side][source]

    def _sinks(self, blocks: Tensor, block: int, slot: int) -> list[tuple[Tensor, Tensor]]:
        """Even in float32, they are no larger than the codes of a pack2 page."""
        keys, values = (self.slots.tensors[side][slot, :, :SINK_TOKENS].flatten(1) for side in ("keys", "values"))
        numbers, middle = _as_bytes(blocks)[block].view(self.config.dtype), keys.shape[1]
        return [(numbers[:, :middle], keys), (numbers[:, middle : middle + values.shape[1]], values)]


def _as_bytes(blocks: Tensor) -> Tensor:
    # `view`, because a layout that needed a copy would lose every write.
    return blocks.view(*blocks.shape[:2], PAGE_TOKENS * blocks.shape[3])
