"""What transformers itself keeps in a cache layer, as a part of that layer's entry in a cache file.

recurrent   for a recurrence: `tokens`, and for each of its `states` the tensors `conv` and `recurrent`. These are our
            names, and a layer is refilled through its own methods, so a file outlives changes to its attributes
stock       for any other class, and for every layer in version 1: its attributes, as far as it has state
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from kvpack.backends.torch_names import DTYPES
from kvpack.integrations.transformers.layers import PackedHybridLayer, own_state
from kvpack.plumbing.notices import warn_once
from kvpack.plumbing.private_transformers import RecurrentLayer
from kvpack.plumbing.text import quoted

_RECURRENT = (RecurrentLayer, PackedHybridLayer)


def to_entry(layer: Any, tensors: dict[str, Tensor], name: str) -> dict[str, Any]:
    """Each tensor goes into `tensors`, under a name that begins with `name`."""
    if type(layer) not in _RECURRENT:
        return {"stock": _encoded(own_state(layer), tensors, f"{name}.stock")}
    return {"recurrent": _encoded(_recurrence(vars(layer)), tensors, f"{name}.recurrent")}


def _recurrence(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Without the history that a layer keeps while it records, so a loaded recurrence cannot be cropped."""
    states = []
    for index, conv in attributes["conv_states"].items():
        if conv is not None:
            conv = conv[..., -attributes["conv_kernel_size"][index] :]
        begun = attributes["has_previous_state"][index]
        states.append({"conv": conv, "recurrent": attributes["recurrent_states"][index], "begun": begun})
    return {"tokens": int(attributes.get("cumulative_length_linear", 0)), "states": states}


def _encoded(state: Any, tensors: dict[str, Tensor], name: str) -> Any:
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
        return {"items": [[key, _encoded(value, tensors, f"{name}.{key}")] for key, value in state.items()]}
    if isinstance(state, list | tuple):
        return [_encoded(value, tensors, f"{name}.{index}") for index, value in enumerate(state)]
    raise ValueError(f"Cannot save this cache: {name} is a {type(state).__name__}.")


class Reader:
    def __init__(self, tensors: Mapping[str, Tensor], device: torch.device) -> None:
        self._tensors, self._device = tensors, device
        self._used: set[str] = set()

    def fill(self, layer: Any, entry: Mapping[str, Any]) -> None:
        if type(layer) not in _RECURRENT:
            _set_attributes(layer, self._decoded(entry["stock"]))
        elif "recurrent" in entry:
            _set_recurrence(layer, self._decoded(entry["recurrent"]))
        else:
            _set_recurrence(layer, _recurrence(self._decoded(entry["stock"])))

    def _decoded(self, state: Any) -> Any:
        if isinstance(state, list):
            return [self._decoded(value) for value in state]
        if not isinstance(state, dict):
            return state
        if "tensor" in state:
            if state["tensor"] in self._used:  # or a small file could ask for any amount of memory
                raise ValueError("it uses a tensor twice")
            self._used.add(state["tensor"])
            return self._tensors[state["tensor"]].to(self._device, copy=True)
        if "dtype" in state:
            return DTYPES[state["dtype"]]
        if "device" in state:
            return self._device
        return {key: self._decoded(value) for key, value in state["items"]}


def _set_recurrence(layer: Any, saved: Mapping[str, Any]) -> None:
    if len(saved["states"]) != layer.number_of_states:
        raise ValueError(f"it has {len(saved['states'])} recurrent states, not {layer.number_of_states}")
    for index, state in enumerate(saved["states"]):
        for kind in ("conv", "recurrent"):
            if state[kind] is not None:
                layer.lazy_initialization(**{f"{kind}_states": state[kind]}, state_idx=index)
                getattr(layer, f"{kind}_states")[index].copy_(state[kind])
        layer.has_previous_state[index] = bool(state["begun"])
    if hasattr(layer, "cumulative_length_linear"):
        layer.cumulative_length_linear.fill_(saved["tokens"])


def _set_attributes(layer: Any, saved: Mapping[str, Any]) -> None:
    known = own_state(layer).keys()
    if lacking := known - saved.keys():
        warn_once(
            f"This cache file has no {quoted(min(lacking))} for its {type(layer).__name__}, since another transformers "
            "saved it. That starts out empty, so check the first answers."
        )
    for name, value in saved.items():
        if name == "record_past":
            continue
        # A layer gains attributes as it fills, but none may replace a method or the packed state.
        if name not in known and hasattr(layer, name):
            raise ValueError(f"it sets {quoted(name)}")
        if isinstance(present := getattr(layer, name, None), dict):
            present.update(value)  # it may be a defaultdict
        else:
            setattr(layer, name, value)
