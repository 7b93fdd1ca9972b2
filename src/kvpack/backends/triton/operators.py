"""The torch operators `kvpack::attend` and `kvpack::store`, which are what `torch.compile` sees of this backend.

Eager calls skip the dispatcher, which would cost more than a launch.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from kvpack.backends.call import AttentionOptions, FrozenStatistics, PagedKV, Pool
from kvpack.backends.triton.choosing import Chooser
from kvpack.methods import LayerFormat


class Memory(NamedTuple):
    """A `PagedKV` as plain tensors and names, which is all that a torch operator can take."""

    key_format: str
    value_format: str
    key_pages: Tensor
    value_pages: Tensor
    key_scale: Tensor
    value_scale: Tensor
    key_exact: Tensor | None
    value_exact: Tensor | None
    balance: Tensor | None  # the frozen one, if the operator is given `shaping`
    moment: Tensor | None
    block_table: Tensor
    sequences: Tensor

    @classmethod
    def of(cls, kv: PagedKV) -> "Memory":
        keys, values = kv.keys, kv.values
        key_format, value_format = str(keys.method.kernel_format), str(values.method.kernel_format)
        statistics = (kv.balance, kv.moment) if kv.frozen is None else (kv.frozen.balance, None)
        pools = (keys.pages, values.pages, keys.scale, values.scale, keys.exact, values.exact)
        return cls._make((key_format, value_format, *pools, *statistics, kv.block_table, kv.sequences))

    def chooser(self, key_width: int, value_width: int, shaping: Tensor | None, when_full: bool) -> Chooser:
        layer = LayerFormat.parse(f"{self.key_format}/{self.value_format}")
        frozen = None if shaping is None or self.balance is None else FrozenStatistics(self.balance, shaping)
        keys = Pool(layer.keys, key_width, self.key_pages, self.key_scale, self.key_exact)
        values = Pool(layer.values, value_width, self.value_pages, self.value_scale, self.value_exact)
        running = (None, None) if frozen else (self.balance, self.moment)
        return Chooser(
            PagedKV(
                keys, values, self.block_table, self.sequences, *running, frozen=frozen, encodes_when_full=when_full
            )
        )


def attend(
    key_format: str,
    value_format: str,
    key_pages: Tensor,
    value_pages: Tensor,
    key_scale: Tensor,
    value_scale: Tensor,
    key_exact: Tensor | None,
    value_exact: Tensor | None,
    balance: Tensor | None,
    moment: Tensor | None,
    block_table: Tensor,
    sequences: Tensor,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    out: Tensor,
    lse: Tensor | None,
    ahead: bool,
    scale: float | None,
    window: int | None,
    chunk: int | None,
    softcap: float | None,
    sinks: Tensor | None,
    shaping: Tensor | None = None,
) -> None:
    """Attend to the stored tokens, and to the exact chunk `k`, `v` if there is one."""
    pools = (key_format, value_format, key_pages, value_pages, key_scale, value_scale, key_exact, value_exact)
    memory = Memory(*pools, balance, moment, block_table, sequences)
    options = AttentionOptions(scale, window, chunk, softcap, sinks)
    kernels = memory.chooser(q.shape[3], out.shape[3], shaping, False).kernels_for(q)
    if k is None or v is None:
        kernels.attend(q, out, lse, options, ahead)
    else:
        kernels.attend_with_chunk(q, k, v, out, options, lse)


def store(
    key_format: str,
    value_format: str,
    key_pages: Tensor,
    value_pages: Tensor,
    key_scale: Tensor,
    value_scale: Tensor,
    key_exact: Tensor | None,
    value_exact: Tensor | None,
    balance: Tensor | None,
    moment: Tensor | None,
    block_table: Tensor,
    sequences: Tensor,
    k: Tensor,
    v: Tensor,
    q: Tensor | None,
    shaping: Tensor | None = None,
    encodes_when_full: bool = False,
) -> None:
    pools = (key_format, value_format, key_pages, value_pages, key_scale, value_scale, key_exact, value_exact)
    memory = Memory(*pools, balance, moment, block_table, sequences)
    chooser = memory.chooser(k.shape[3], v.shape[3], shaping, encodes_when_full)
    chooser.kernels_for(k if q is None else q, q is not None).store(k, v, q)


# The kernels take any strides but the last, so inductor must not be free to choose them.
_TAGS = (torch.Tag.needs_exact_strides,)
_STORED = ("key_pages", "value_pages", "key_exact", "value_exact", "balance", "moment")
attend_operator = torch.library.custom_op("kvpack::attend", attend, mutates_args=("out", "lse"), tags=_TAGS)
store_operator = torch.library.custom_op("kvpack::store", store, mutates_args=_STORED, tags=_TAGS)


for operator in (attend_operator, store_operator):
    operator.register_fake(lambda *arguments: None)  # both only write into their arguments
