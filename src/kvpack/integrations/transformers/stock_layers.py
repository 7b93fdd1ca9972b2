"""Looks into the cache layers that stay as transformers made them, whatever their class."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from kvpack.integrations.transformers.layer import PackedLayer


def stock_nbytes(layer: Any) -> int:
    storages = [tensor.untyped_storage() for tensor in _batched_tensors(vars(layer))]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def batch_rows(layer: Any) -> int:
    """Zero while the layer is empty."""
    if isinstance(layer, PackedLayer):
        return layer.rows
    return next((len(tensor) for tensor in _batched_tensors(vars(layer))), 0)


def _batched_tensors(state: Any) -> Iterator[Tensor]:
    if isinstance(state, Tensor) and state.ndim > 1:
        yield state
    elif isinstance(state, dict | list | tuple):
        for part in state.values() if isinstance(state, dict) else state:
            yield from _batched_tensors(part)
