"""One layer of a cache as plain tensors, and back.

sequences       int32 [batch, 3]       start, length and sealed, as in a `Span`
table           int32 [batch, pages]   an index into the pages below, or -1; shared pages stay shared
pages.SIDE      uint8 [blocks, ...]    as in the pool
scale.SIDE      float32 [kv_heads]
slots.NAME      [batch, kv_heads, ...] the exact rows and running statistics of `LayerConfig.slot_layout`
slots.offsets   float32                from version 3 on, and only if a layer has them: as `PagedKV.key_offsets`
frozen.NAME     float32                the balance and the query moment, if the statistics are frozen
window          int32 []               how many tokens freeing was last asked to leave
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from kvpack.backends.selection import Backend
from kvpack.cache.blocks import Blocks
from kvpack.cache.checks import MAX_TOKENS
from kvpack.cache.config import LayerCalibration, LayerConfig
from kvpack.cache.model import ModelCache
from kvpack.cache.store import SIDES
from kvpack.cache.table import NO_BLOCK, PageTable, Paging
from kvpack.methods.pages import PAGE_TOKENS, pages_for, sealed_tokens


def snapshot(model: ModelCache, layer: int) -> dict[str, Tensor]:
    """Copies, on the CPU."""
    model.check_whole()
    store, table, sequences = model.stores[layer], model.table_of[layer], model.sequences
    with model.lock:
        numbers = np.full((len(sequences), pages_for(max(s.length for s in sequences))), NO_BLOCK, np.int32)
        for row, s in enumerate(sequences):
            pages = table.stored_pages(row, s)  # a failed write may have left empty blocks after them
            numbers[row, pages] = table.blocks[row, pages]
        blocks, numbers[numbers != NO_BLOCK] = np.unique(numbers[numbers != NO_BLOCK], return_inverse=True)
        rows = [
            (start, s.length, s.sealed * table.paging.seals) for s, start in zip(sequences, table.starts, strict=True)
        ]
        tensors = {
            "sequences": torch.tensor(rows, dtype=torch.int32),
            "table": torch.from_numpy(numbers),
            "window": torch.tensor(min(table.kept, MAX_TOKENS), dtype=torch.int32),
        }
        pools, held = table.pool.pages(store.config, store.device), torch.from_numpy(blocks).to(store.device)
        for side, pool, scale in zip(SIDES, pools, store.config.static_scales(), strict=True):
            tensors[f"pages.{side}"], tensors[f"scale.{side}"] = pool.index_select(0, held), scale.clone()
        for name, tensor in store.full_slots().items():
            tensors[f"slots.{name}"] = tensor[[s.slot for s in sequences]]
    for name in ("balance", "query_moment") if store.config.frozen else ():
        tensors[f"frozen.{name}"] = getattr(store.config.calibration, name).detach().float().contiguous().clone()
    return {name: tensor.cpu() for name, tensor in tensors.items()}


def restore(
    model: ModelCache, config: LayerConfig, tensors: Mapping[str, Tensor], backend: Backend, device: torch.device
) -> None:
    """Add a layer to a cache that is being restored. The tensors are checked before anything is allocated for them."""
    config = replace(config, calibration=_calibration(tensors, config))
    table = model.table_of[config.layer]
    rows, numbers = _checked_layout(tensors, config, table.paging)
    if not model.sequences:
        model.select([None] * len(rows))
        for s, (_, length, _) in zip(model.sequences, rows, strict=True):
            s.length, s.sealed = length, sealed_tokens(length)
    if [s.length for s in model.sequences] != [length for _, length, _ in rows]:
        raise ValueError("it holds other tokens than the layers before it")
    if table.paging.seals:
        sealing = any(model.table_of[other].paging.seals for other in model.stores)
        for s, (_, _, sealed) in zip(model.sequences, rows, strict=True):
            if sealing and s.sealed != sealed:
                raise ValueError("it has sealed other pages than the layers before it")
            s.sealed = sealed

    starts, used = [start for start, _, _ in rows], numbers != NO_BLOCK
    if not any(model.table_of[other] is table for other in model.stores):
        _fill_table(table, starts, numbers)
    table.kept = max(table.kept, int(tensors["window"]))
    # Each layer of a file numbers its own blocks.
    pairs = np.unique(np.stack([table.blocks[:, : numbers.shape[1]][used], numbers[used]]), axis=1)
    if starts != table.starts or len(np.unique(pairs[0])) != pairs.shape[1]:
        raise ValueError("it has other pages than the layers before it")
    ours, theirs = torch.from_numpy(pairs).long()
    model.make_room(max(s.length for s in model.sequences))
    store = model.open(config, backend, device)
    for side, pool in zip(SIDES, store.pages, strict=True):
        pool[ours.to(device)] = tensors[f"pages.{side}"][theirs].to(device)
    store.fill_slots(
        {name.removeprefix("slots."): tensor for name, tensor in tensors.items() if name.startswith("slots.")}
    )


def _fill_table(table: PageTable, starts: list[int], numbers: Blocks) -> None:
    used = numbers != NO_BLOCK
    distinct, order = np.unique(numbers[used], return_inverse=True)
    with table.pool.lock:
        blocks = np.array(table.pool.allocate(len(distinct)), np.int32)
        table.widen(numbers.shape[1])
        table.blocks[:, : numbers.shape[1]][used] = blocks[order]
        table.starts = starts
        table.pool.retain(table.blocks)
        table.pool.release(blocks)


def _calibration(tensors: Mapping[str, Tensor], config: LayerConfig) -> LayerCalibration:
    heads, width = config.kv_heads, config.key_dim
    key_scale, value_scale = (_expect(tensors, f"scale.{side}", torch.float32, heads).clone() for side in SIDES)
    if "frozen.balance" not in tensors:
        return LayerCalibration(key_scale, value_scale)
    balance = _expect(tensors, "frozen.balance", torch.float32, heads, width).clone()
    moment = _expect(tensors, "frozen.query_moment", torch.float32, heads, width, width).clone()
    return LayerCalibration(key_scale, value_scale, balance, moment, frozen=True)


def _expect(tensors: Mapping[str, Tensor], name: str, dtype: torch.dtype, *shape: int | None) -> Tensor:
    """A size of None may be anything."""
    if name not in tensors:
        raise ValueError(f"it lacks the tensor {name}")
    tensor = tensors[name]
    fits = tensor.ndim == len(shape) and all(want in (None, got) for want, got in zip(shape, tensor.shape, strict=True))
    if tensor.dtype != dtype or not fits:
        raise ValueError(f"its tensor {name} is {tensor.dtype} {list(tensor.shape)}, not {dtype} {list(shape)}")
    return tensor


def _checked_layout(
    tensors: Mapping[str, Tensor], config: LayerConfig, paging: Paging
) -> tuple[list[list[int]], Blocks]:
    """The kernels trust the table and the positions, so everything that they assume is checked here."""
    rows = _expect(tensors, "sequences", torch.int32, None, 3).tolist()
    numbers = _expect(tensors, "table", torch.int32, len(rows), None).numpy()
    key_shape, value_shape = config.block_shapes
    count = len(_expect(tensors, "pages.keys", torch.uint8, None, *key_shape))
    _expect(tensors, "pages.values", torch.uint8, count, *value_shape)
    for name, (dtype, shape) in config.slot_layout.items():
        _expect(tensors, f"slots.{name}", dtype, len(rows), config.kv_heads, *shape)
    if "slots.offsets" in tensors:
        offsets = _expect(tensors, "slots.offsets", torch.float32, len(rows), config.kv_heads, None, config.key_dim)
        if config.format.keys.family != "pack" or any(offsets.shape[2] < pages_for(sealed) for *_, sealed in rows):
            raise ValueError("its keys' offsets do not match their pages")
    if (window := int(_expect(tensors, "window", torch.int32))) < 0:
        raise ValueError(f"its window is {window}")
    if not rows:
        raise ValueError("it holds no sequence")

    for (start, length, sealed), blocks in zip(rows, numbers, strict=True):
        in_order = max(sealed_tokens(length), start) <= sealed <= length if paging.seals else sealed == 0
        if not (in_order and 0 <= start <= length <= min(MAX_TOKENS, len(blocks) * PAGE_TOKENS)):
            raise ValueError(f"a sequence has start {start}, length {length} and {sealed} sealed tokens")
        stored = np.zeros(len(blocks), np.bool_)
        stored[start // PAGE_TOKENS : pages_for(length if paging.writes_at_once else sealed)] = True
        if not np.where(stored, (blocks >= 0) & (blocks < count), blocks == NO_BLOCK).all():
            raise ValueError("its page table does not match its sequences")
    return rows, numbers[:, : pages_for(max(length for _, length, _ in rows))]
