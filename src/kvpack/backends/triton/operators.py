"""The entry points, which are also the torch operators `kvpack::attend` and `kvpack::store`.

Eager calls skip the dispatcher, which would cost more than a launch. `torch.compile` sees the operators.
"""

import torch
from torch import Tensor

from kvpack.backends.call import AttentionOptions
from kvpack.backends.triton.launches import Memory, attention_launches, store_launches
from kvpack.backends.triton.runner import card_of, run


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
) -> None:
    """Attend to the stored tokens, and to the exact chunk `k`, `v` if there is one."""
    if q.numel() and len(sequences):
        pools = (key_format, value_format, key_pages, value_pages, key_scale, value_scale, key_exact, value_exact)
        memory = Memory(*pools, balance, moment, block_table, sequences)
        new = None if k is None or v is None else (k, v)
        options = AttentionOptions(scale, window, chunk, softcap, sinks)
        run(attention_launches(card_of(q.device), memory, q, new, out, lse, options, ahead), q.device)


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
) -> None:
    if k.numel() and len(sequences):
        pools = (key_format, value_format, key_pages, value_pages, key_scale, value_scale, key_exact, value_exact)
        memory = Memory(*pools, balance, moment, block_table, sequences)
        run(store_launches(card_of(k.device), memory, k, v, q), k.device)


# The kernels take any strides but the last, so inductor must not be free to choose them.
_TAGS = (torch.Tag.needs_exact_strides,)
_STORED = ("key_pages", "value_pages", "key_exact", "value_exact", "balance", "moment")
attend_operator = torch.library.custom_op("kvpack::attend", attend, mutates_args=("out", "lse"), tags=_TAGS)
store_operator = torch.library.custom_op("kvpack::store", store, mutates_args=_STORED, tags=_TAGS)


for operator in (attend_operator, store_operator):
    operator.register_fake(lambda *arguments: None)  # both only write into their arguments
