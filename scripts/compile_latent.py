"""Compiles the Triton kernels of latent attention for DeepSeek's shape, without a GPU, and checks what they need."""

import argparse
import itertools
import sys

import torch
import triton
from offline_compiler import AbsentDriver, resources_of

from kvpack.backends.call import AttentionOptions, PagedKV, Pool
from kvpack.backends.latent.triton import attention_launches
from kvpack.backends.triton.launches import Card, Launch, Tensors
from kvpack.backends.triton.tuning import ARCHITECTURES, architecture_named
from kvpack.methods import KVCacheQuantMethodBase, LayerFormat
from kvpack.methods.pages import EXACT_ROWS, Side

LATENT, ROTARY, HEADS, BATCH = 512, 64, 128, 16


def tensor(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def decode_launches(target: str, name: str, dtype: torch.dtype) -> list[Launch]:
    """Those of a dense step, and the first of a sparse one."""

    def pool(method: KVCacheQuantMethodBase, width: int, side: Side) -> Pool:
        exact = tensor(BATCH, 1, EXACT_ROWS, width, dtype=dtype) if method.exact_rows else None
        return Pool(
            method, width, tensor(2**19, *method.block_shape(1, width, side), dtype=torch.uint8), tensor(1), exact
        )

    layer, table, spans = LayerFormat.parse(name), *(tensor(BATCH, size, dtype=torch.int32) for size in (512, 7))
    pools = pool(layer.keys, LATENT, "keys"), pool(layer.values, ROTARY, "values")
    kv = PagedKV(*pools, table, spans, tensor(BATCH, 1, LATENT) if layer.keys.statistics else None, latent=True)
    shapes = (HEADS, LATENT + ROTARY), (1, LATENT), (1, ROTARY), (HEADS, LATENT)
    given = Tensors(*(tensor(BATCH, heads, 1, width, dtype=dtype) for heads, width in shapes))
    dense, sparse = (
        attention_launches(Card(architecture_named(target), 100), kv, given, AttentionOptions(), True, selected)
        for selected in (None, tensor(BATCH, 1, 2048, dtype=torch.int32))
    )
    return [*dense, sparse[0]]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", nargs="+", default=list(ARCHITECTURES))
    parser.add_argument("--format", nargs="+", default=["pack4"])
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    args, failed = parser.parse_args(), False
    for target, name in itertools.product(args.target, args.format):
        triton.runtime.driver.set_active(AbsentDriver(target))
        launches = decode_launches(target, name, getattr(torch, args.dtype))
        for part, launch in zip(("pages", "rest", "merge", "selected"), launches, strict=True):
            used = resources_of(launch.kernel.warmup(*launch.fixed, grid=launch.grid, **launch.options))
            fits = used.shared_bytes <= architecture_named(target).shared_bytes and not used.narrow_strides
            failed |= not fits
            print(
                f"{target} {name} {part}: {used.registers} registers, {used.spilled_bytes} bytes spilled, "
                f"{used.shared_bytes // 1024} KiB shared, {used.matrix_instructions} matrix instructions"
                + ("" if fits else "  FAULT: too much shared memory, or offsets in 32 bits")
            )
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
