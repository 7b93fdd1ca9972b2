"""Measures and saves the cache layers that stay as transformers made them, whatever their class."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from kvpack.integrations.transformers.layer import PackedLayer
from kvpack.torch_names import DTYPES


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


def encoded_state(state: Any, tensors: dict[str, Tensor], name: str) -> Any:
    """A layer's attributes as JSON. Each tensor goes into `tensors`, under a name that begins with `name`."""
    if state is None or isinstance(state, bool | int | float | str):
        return state
    if isinstance(state, Tensor):
        tensors[name] = state.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        return {"tensor": name}
    if isinstance(state, torch.dtype):
        return {"dtype": str(state).removeprefix("torch.")}
    if isinstance(state, torch.device):
        return {"device": None}
    if isinstance(state, dict):
        return {"items": [[key, encoded_state(value, tensors, f"{name}.{key}")] for key, value in state.items()]}
    if isinstance(state, list | tuple):
        return [encoded_state(value, tensors, f"{name}.{index}") for index, value in enumerate(state)]
    raise ValueError(f"Cannot save this cache: {name} is a {type(state).__name__}.")


def decoded_state(state: Any, tensors: Mapping[str, Tensor], device: torch.device, used: set[str]) -> Any:
    if isinstance(state, list):
        return [decoded_state(value, tensors, device, used) for value in state]
    if not isinstance(state, dict):
        return state
    if "tensor" in state:
        if state["tensor"] in used:  # or a small file could ask for any amount of memory
            raise ValueError("it uses a tensor twice")
        used.add(state["tensor"])
        return tensors[state["tensor"]].to(device, copy=True)
    if "dtype" in state:
        return DTYPES[state["dtype"]]
    if "device" in state:
        return device
    return {key: decoded_state(value, tensors, device, used) for key, value in state["items"]}
