"""The torch operator `kvpack::call`, which is what `torch.compile` sees of this backend.

Eager calls skip the dispatcher, which would cost more than a launch.
"""

import torch
from torch import Tensor

from kvpack.backends.call import AttentionOptions, FrozenStatistics, PagedKV, Pool
from kvpack.backends.triton.choosing import Chooser
from kvpack.methods import LayerFormat


def flattened(kv: PagedKV) -> tuple[object, ...]:
    """The operator's first arguments, as it can take only tensors, names and numbers."""
    pools = kv.keys, kv.values
    formats = "/".join(str(pool.method.kernel_format) for pool in pools)
    sides = [pool.width for pool in pools], [pool.pages for pool in pools], [pool.scale for pool in pools]
    rest = kv.balance, kv.moment, list(kv.frozen or ()), kv.block_table, kv.sequences
    return formats, *sides, kv.keys.exact, kv.values.exact, *rest, kv.encodes_when_full, kv.latent


@torch.library.custom_op(
    "kvpack::call",
    mutates_args=("pages", "key_exact", "value_exact", "balance", "moment", "out", "lse"),
    tags=(torch.Tag.needs_exact_strides,),  # the kernels take any strides but the last, so inductor must not choose
)
def call(
    formats: str,
    widths: list[int],
    pages: list[Tensor],
    scales: list[Tensor],
    key_exact: Tensor | None,
    value_exact: Tensor | None,
    balance: Tensor | None,
    moment: Tensor | None,
    frozen: list[Tensor],
    block_table: Tensor,
    sequences: Tensor,
    when_full: bool,
    latent: bool,
    q: Tensor | None,
    k: Tensor | None,
    v: Tensor | None,
    out: Tensor | None,
    lse: Tensor | None,
    ahead: bool,
    scale: float | None,
    window: int | None,
    chunk: int | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> None:
    """Without a chunk it is `attend`, without an output `store`, and with both `step`."""
    layer, options = LayerFormat.parse(formats), AttentionOptions(scale, window, chunk, softcap, sinks)
    keys, values = map(Pool, (layer.keys, layer.values), widths, pages, scales, (key_exact, value_exact))
    statistics = FrozenStatistics(*frozen) if frozen else None
    chooser = Chooser(PagedKV(keys, values, block_table, sequences, balance, moment, 0, statistics, when_full, latent))
    if k is None or v is None:
        assert q is not None and out is not None
        chooser.attending(q).attend(q, out, lse, options, ahead)
    elif q is None or out is None:
        chooser.writing(k.dtype).store(k, v, q)
    else:
        chooser.attending(q).step(q, k, v, out, options)


call.register_fake(lambda *arguments: None)  # it only writes into its arguments
