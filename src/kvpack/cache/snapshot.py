"""A layer cache's whole state as plain tensors, and back.

sequences       int32 [batch, 3]       start, length and sealed, as in a `Span`
table           int32 [batch, pages]   an index into the pages below, or -1; shared pages stay shared
pages.SIDE      uint8 [blocks, kv_heads, page_bytes]
scale.SIDE      float32 [kv_heads]
slots.NAME      [batch, kv_heads, ...] the exact rows and statistics of `Slots`
window          int32 []               what `keep_last` was last asked for
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from kvpack.cache.checks import MAX_TOKENS
from kvpack.cache.config import LayerCalibration, LayerConfig
from kvpack.cache.layer import LayerCache
from kvpack.cache.slots import Slots
from kvpack.cache.table import NO_BLOCK, SequenceState
from kvpack.methods import LayerFormat
from kvpack.pages import PAGE_TOKENS, pages_for, sealed_tokens


def snapshot(layer: LayerCache) -> dict[str, Tensor]:
    """Copies, on the CPU. The layer must have seen a chunk."""
    storage = layer._usable_storage()
    if storage is None:
        raise ValueError("The cache is empty. Store tokens with append() or step() first.")
    with storage.pool.lock:
        sequences = storage.table.sequences
        table = np.full((len(sequences), pages_for(max(layer.lengths))), NO_BLOCK, np.int32)
        for row, s in enumerate(sequences):
            pages = _stored_pages(s, layer.config.format)  # a failed write may have left empty blocks after them
            table[row, pages] = storage.table.blocks[row, pages]
        blocks, table[table != NO_BLOCK] = np.unique(table[table != NO_BLOCK], return_inverse=True)
        held = torch.from_numpy(blocks).to(layer.device)
        key_scale, value_scale = layer.config.static_scales()
        tensors = {
            "sequences": torch.tensor([(s.start, s.length, s.sealed) for s in sequences], dtype=torch.int32),
            "table": torch.from_numpy(table),
            "pages.keys": storage.pool.keys.blocks.index_select(0, held),
            "pages.values": storage.pool.values.blocks.index_select(0, held),
            "scale.keys": key_scale.clone(),
            "scale.values": value_scale.clone(),
            "window": torch.tensor(min(layer._window, MAX_TOKENS), dtype=torch.int32),
        }
        for name, tensor in storage.slots.tensors.items():
            tensors[f"slots.{name}"] = tensor[[s.slot for s in sequences]]
    return {name: tensor.cpu() for name, tensor in tensors.items()}


def restore(
    tensors: Mapping[str, Tensor],
    layer_format: LayerFormat,
    shape: tuple[int, int, int],
    dtype: torch.dtype,
    *,
    layer: int = 0,
    device: torch.device | str = "cpu",
    backend: str = "auto",
) -> LayerCache:
    """`shape` is KV heads, key width and value width. The tensors are checked before anything is allocated for them."""
    kv_heads, key_dim, value_dim = shape
    scales = [_expect(tensors, f"scale.{side}", torch.float32, kv_heads).clone() for side in ("keys", "values")]
    cache = LayerCache(
        layer_format,
        kv_heads,
        key_dim,
        dtype,
        backend=backend,
        device=device,
        value_dim=value_dim,
        layer=layer,
        calibration=LayerCalibration(*scales),
    )
    sequences, table, count = _checked_layout(tensors, cache.config)
    cache._window = int(_expect(tensors, "window", torch.int32))
    if cache._window < 0:
        raise ValueError(f"its window is {cache._window}")

    storage = cache._storage_for(len(sequences))
    pool = storage.pool
    with pool.lock:
        blocks = pool.allocate(count)
        assert blocks == list(range(count)), "a new pool hands out its blocks in order"
        pool.keys.blocks[:count] = tensors["pages.keys"]
        pool.values.blocks[:count] = tensors["pages.values"]
        pool.retain(table)
        pool.release(np.arange(count, dtype=np.int32))
        room = max(storage.table.blocks.shape[1] - table.shape[1], 0)
        storage.table.blocks = np.pad(table, ((0, 0), (0, room)), constant_values=NO_BLOCK)
        storage.table.sequences = sequences
        storage.table.revision += 1
        for name, tensor in storage.slots.tensors.items():
            tensor.copy_(tensors[f"slots.{name}"])
    return cache


def moved(cache: LayerCache, device: torch.device) -> LayerCache:
    config = cache.config
    shape = config.kv_heads, config.key_dim, config.value_dim
    return restore(snapshot(cache), config.format, shape, config.dtype, layer=config.layer, device=device)


def _stored_pages(s: SequenceState, layer_format: LayerFormat) -> slice:
    only_sealed = layer_format.keys.exact_rows and layer_format.values.exact_rows
    return slice(s.start // PAGE_TOKENS, pages_for(s.sealed if only_sealed else s.length))


def _expect(tensors: Mapping[str, Tensor], name: str, dtype: torch.dtype, *shape: int | None) -> Tensor:
    """A size of None may be anything."""
    if name not in tensors:
        raise ValueError(f"it lacks the tensor {name}")
    tensor = tensors[name]
    fits = tensor.ndim == len(shape) and all(want in (None, got) for want, got in zip(shape, tensor.shape, strict=True))
    if tensor.dtype != dtype or not fits:
        raise ValueError(f"its tensor {name} is {tensor.dtype} {list(tensor.shape)}, not {dtype} {list(shape)}")
    return tensor


def _checked_layout(tensors: Mapping[str, Tensor], config: LayerConfig) -> tuple[list[SequenceState], np.ndarray, int]:
    """The kernels trust the table and the positions, so everything that they assume is checked here."""
    rows = _expect(tensors, "sequences", torch.int32, None, 3).tolist()
    table = _expect(tensors, "table", torch.int32, len(rows), None).numpy()
    keys, values, heads = config.format.keys, config.format.values, config.kv_heads
    count = len(_expect(tensors, "pages.keys", torch.uint8, None, heads, keys.page_bytes(config.key_dim, "keys")))
    _expect(tensors, "pages.values", torch.uint8, count, heads, values.page_bytes(config.value_dim, "values"))
    for name, slots in Slots(config, 0, torch.device("cpu")).tensors.items():
        _expect(tensors, f"slots.{name}", slots.dtype, len(rows), *slots.shape[1:])
    if not rows:
        raise ValueError("it holds no sequence")

    sequences = [SequenceState(slot, *row) for slot, row in enumerate(rows)]
    for s, blocks in zip(sequences, table, strict=True):
        if keys.exact_rows or values.exact_rows:
            in_order = max(sealed_tokens(s.length), s.start) <= s.sealed <= s.length
        else:
            in_order = s.sealed == 0
        if not (in_order and 0 <= s.start <= s.length <= min(MAX_TOKENS, len(blocks) * PAGE_TOKENS)):
            raise ValueError(f"a sequence has start {s.start}, length {s.length} and {s.sealed} sealed tokens")
        stored = np.zeros(len(blocks), np.bool_)
        stored[_stored_pages(s, config.format)] = True
        if not np.where(stored, (blocks >= 0) & (blocks < count), blocks == NO_BLOCK).all():
            raise ValueError("its page table does not match its sequences")
    return sequences, table, count
