"""Tells one model's weights from another's."""

import hashlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
#: Pieces of this size are hashed side by side.
_PIECE_BYTES = 2**22


def weights_fingerprint(model: torch.nn.Module, any_precision: bool = False) -> str:
    """A SHA-256 of every weight's shape, dtype and bytes.

    With `any_precision` it covers their nearest bfloat16, so a checkpoint keeps its fingerprint in float32.
    """
    digest = hashlib.sha256()
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for tensor in _weights(model, any_precision):
            digest.update(f"{tensor.dtype} {list(tensor.shape)}".encode())
            pieces = tensor.cpu().contiguous().view(-1).view(torch.uint8).split(_PIECE_BYTES)
            digest.update(b"".join(pool.map(lambda piece: hashlib.sha256(piece.numpy().data).digest(), pieces)))
    return digest.hexdigest()


def summed_fingerprint(model: torch.nn.Module) -> str:
    """What the first prompt caches record: wrapping sums of rows and columns, which a scaled matrix can share."""
    digest = hashlib.sha256()
    for tensor in _weights(model):
        words = torch.atleast_2d(tensor).view(_WORDS[tensor.element_size()]).flatten(0, -2)
        for axis in (0, 1):
            digest.update(words.sum(axis, dtype=words.dtype).cpu().numpy().tobytes())
    return digest.hexdigest()


def row_sums(model: torch.nn.Module) -> Iterator[Tensor]:
    """float32, made on the weights' device at the speed of memory. Enough to notice that a loaded model has changed."""
    for tensor in _weights(model):
        numbers = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
        yield torch.atleast_1d(numbers).sum(-1, dtype=torch.float32).flatten()


def _weights(model: torch.nn.Module, any_precision: bool = False) -> Iterator[Tensor]:
    for name, entry in model.state_dict(keep_vars=True).items():  # weights that are held in 16 bits count as float32
        yield from _tensors(_offloaded(model, name) if getattr(entry, "is_meta", False) else entry, any_precision)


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
