"""Tells one model's weights from another's."""

import hashlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def weights_fingerprint(model: torch.nn.Module, any_precision: bool = False) -> str:
    """Covers every bit of every weight at the speed of memory: it hashes integer sums of rows and of columns.

    With `any_precision` it covers their nearest bfloat16, so a checkpoint keeps its fingerprint in float32.
    """
    digest = hashlib.sha256()
    for name, entry in model.state_dict(keep_vars=True).items():  # weights that are held in 16 bits count as float32
        for tensor in _tensors(_offloaded(model, name) if getattr(entry, "is_meta", False) else entry, any_precision):
            words = torch.atleast_2d(tensor).view(_WORDS[tensor.element_size()]).flatten(0, -2)
            for axis in (0, 1):
                digest.update(words.sum(axis, dtype=words.dtype).cpu().numpy().tobytes())
    return digest.hexdigest()


def _tensors(entry: Any, any_precision: bool) -> Iterator[Tensor]:
    """Quantization libraries put tuples, quantized tensors and wrappers around plain tensors into a state dict."""
    if isinstance(entry, tuple | list):
        for part in entry:
            yield from _tensors(part, any_precision)
    elif not isinstance(entry, Tensor) or not entry.numel():
        return
    elif any_precision and hasattr(entry, "__tensor_flatten__"):
        yield from _tensors([getattr(entry, name) for name in entry.__tensor_flatten__()[0]], any_precision)
    else:
        tensor = entry.dequantize() if entry.is_quantized else entry.detach()
        yield tensor.bfloat16() if any_precision and tensor.is_floating_point() else tensor


def _offloaded(model: torch.nn.Module, name: str) -> Tensor:
    owner, _, leaf = name.rpartition(".")
    if not hasattr(module := model.get_submodule(owner), "_hf_hook"):
        raise ValueError(f"The weight {name} is on the meta device. Load the model's weights first.")
    from accelerate.utils import align_module_device  # installed, since it has offloaded this module

    with align_module_device(module, torch.device("cpu")):
        return getattr(module, leaf)
