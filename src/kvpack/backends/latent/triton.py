"""Latent and sparse attention on Triton. Only shapes decide what is launched, so a step can be captured in a graph."""

import torch
from torch import Tensor
from triton import cdiv

from kvpack.backends.call import AttentionOptions, LatentKernels, PagedKV
from kvpack.backends.latent import reference
from kvpack.backends.latent.triton_attention import attend_split, merge_splits
from kvpack.backends.triton.kernels import TritonKernels
from kvpack.backends.triton.launches import (
    MAX_SPLITS,
    UNLIMITED,
    WAVES,
    Card,
    Launch,
    Tensors,
    pools_of,
    register_limit,
    rows_like,
    statistics_of,
)
from kvpack.backends.triton.runner import Launcher, card_of, on_device
from kvpack.backends.triton.tuning import query_rows, tiling
from kvpack.methods.pages import PAGE_TOKENS
from kvpack.plumbing.notices import warn_once

# A latent's sums take 32 registers of each thread with this many warps.
WARPS = 8


class TritonLatentKernels:
    def __init__(self, kv: PagedKV) -> None:
        self.kv, self.ordinary, self.card = kv, TritonKernels(kv), card_of(kv.sequences.device)

    def attend(
        self,
        q: Tensor,
        out: Tensor,
        lse: Tensor | None,
        options: AttentionOptions,
        ahead: bool,
        selected: Tensor | None = None,
    ) -> None:
        self._attend(Tensors(q, None, None, out, lse), options, ahead, selected)

    def store(self, k: Tensor, v: Tensor, q: Tensor | None) -> None:
        self.ordinary.store(k, v, None if self.kv.latent else q)

    def step(
        self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, options: AttentionOptions, selected: Tensor | None = None
    ) -> None:
        self._attend(Tensors(q, k, v, out), options, True, selected)
        self.store(k, v, q)

    def _attend(self, given: Tensors, options: AttentionOptions, ahead: bool, selected: Tensor | None) -> None:
        if given.q.numel() and len(self.kv.sequences):
            with on_device(given.q.device):
                for launch in attention_launches(self.card, self.kv, given, options, ahead, selected):
                    Launcher(launch)(given)


def attention_launches(
    card: Card, kv: PagedKV, given: Tensors, options: AttentionOptions, ahead: bool, selected: Tensor | None
) -> list[Launch]:
    q, architecture = given.q, card.architecture
    batch, heads, tokens, width = q.shape
    sequences, kv_heads = len(kv.sequences), kv.keys.kv_heads
    group, (keys, values) = heads // kv_heads, pools_of(card, kv, q.dtype)
    padded = max(keys.format.padded.value, values.format.padded.value)
    wide = str(q.dtype).removeprefix("torch.") not in architecture.operands
    rows = query_rows(architecture, group if selected is not None else tokens * group, padded, wide)
    tile = tiling(architecture, rows, padded, wide).tile

    token_rows = group if selected is None else cdiv(group, rows) * rows
    tiles_each = cdiv(tokens * token_rows, rows)
    tiles = sequences * tiles_each
    if (ragged := batch * tokens * token_rows // rows + sequences) < tiles:
        tiles, tiles_each = ragged, 0
    # The lengths are on the device, so the block table's width stands in for them.
    longest = kv.block_table.shape[1] * PAGE_TOKENS if selected is None else selected.shape[2]
    wanted = WAVES * card.processors // (tiles * kv_heads)
    splits = max(min(wanted, cdiv(longest, architecture.least_share), MAX_SPLITS), 1)
    parts = {"pages": splits, "rest": 1} if selected is None else {"selected": splits}
    splits = sum(parts.values())

    partial_lse = q.new_empty(tiles * kv_heads * splits * rows, dtype=torch.float32)
    partial_out = partial_lse.new_empty(len(partial_lse), given.out.shape[3])
    reach = (min(int(limit or UNLIMITED), UNLIMITED) for limit in (options.window, options.chunk))
    sizes = (sequences, tokens, group, token_rows, tiles_each, int(ahead), *reach, splits)
    shared = (partial_out, partial_lse, kv.sequences, *sizes)
    launch_options = {"num_warps": WARPS if padded > 128 else 4, "num_stages": 1, **register_limit(card)}

    def launch(kernel: object, programs: int, *arguments: object) -> Launch:
        return Launch(kernel, (tiles, kv_heads, programs), lambda _: (), (*arguments, *shared, rows), launch_options)

    # What is absent gets a stand-in of the same type and a flag, so that one compiled kernel serves every call.
    chunk = (q, q) if given.k is None else (given.k, given.v)
    tensors = (*(rows_like(x)(x) for x in (q, *chunk)), keys, values, statistics_of(kv), kv.block_table)
    positions, count = (kv.sequences, 0) if selected is None else (selected.contiguous(), selected.shape[2])
    numbers = float(options.scale_for(width)), float(options.softcap or 0), kv.block_table.stride(0), count
    launches = [
        launch(attend_split, programs, *tensors, positions, *numbers, int(given.k is not None), kv.latent, reads, tile)
        for reads, programs in parts.items()
    ]
    optional = given.lse, None if options.sinks is None else options.sinks.contiguous()
    present = (*(partial_lse if x is None else x for x in optional), *(int(x is not None) for x in optional))
    output = (keys if kv.latent else values).format
    return [*launches, launch(merge_splits, 1, rows_like(given.out)(given.out), *present, output)]


def bind(kv: PagedKV) -> LatentKernels:
    if kv.keys.method.head_bits or kv.values.method.head_bits:
        warn_once("Sparse attention is slow here: on a GPU, its kernel needs the same bits in every head of a layer.")
        return reference.bind(kv)
    return TritonLatentKernels(kv)
