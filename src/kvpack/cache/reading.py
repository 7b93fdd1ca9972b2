"""Repeats a layer's last `attend`. At a few hundred tokens, checking and finding its kernels costs as much as they."""

from torch import Tensor

from kvpack.backends.call import AttentionOptions
from kvpack.cache.checks import layout_of
from kvpack.cache.model import ModelCache

PLAIN_ATTENTION = AttentionOptions()


class Reading:
    """Made right after `model.attend(layer, q)` gave `out`. It keeps the layer's memory alive."""

    __slots__ = ("_kernels", "_layout", "_model", "_reads", "_shape", "_step", "_table", "_versions")

    def __init__(self, model: ModelCache, layer: int, q: Tensor, out: Tensor) -> None:
        store, table = model.stores[layer], model.table_of[layer]
        self._model, self._table, self._step = model, table, table.side_steps[store.device]
        self._kernels, self._reads = store.bind(self._step), self._step.reads
        self._versions = model.revision, table.revision, table.pool.moves
        self._layout, self._shape = layout_of(q), out.shape

    def repeat(self, q: Tensor) -> Tensor | None:
        """None if the queries are of another kind, or anything has changed."""
        model, table, step = self._model, self._table, self._step
        if layout_of(q) != self._layout or q.requires_grad:
            return None
        with model.lock:
            if (model.revision, table.revision, table.pool.moves) != self._versions or step.reads is not self._reads:
                return None
            out = q.new_zeros(self._shape) if step.padded else q.new_empty(self._shape)
            self._kernels.attend(q, out, None, PLAIN_ATTENTION, False)
        return out
