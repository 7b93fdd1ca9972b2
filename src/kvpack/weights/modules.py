"""Puts a model's matrices in 16 bits, and gives their modules a forward pass that reads them as they are."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import Conv1D

from kvpack.cache.heap import release_heap_holes
from kvpack.plumbing.private_torch import own_parameters
from kvpack.plumbing.private_transformers import loading_one_by_one, was_loaded
from kvpack.weights.products import NARROW_DTYPES, linear, multiply
from kvpack.weights.tensor import Arena, NarrowWeight

Model = TypeVar("Model", bound=nn.Module)


class NarrowLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        weight, bias = (parameters := own_parameters(self)).get("weight"), parameters.get("bias")
        if type(weight) is not NarrowWeight or input.dtype is not torch.float32:
            return super().forward(input)
        if torch.is_grad_enabled() or type(input) is not Tensor or is_compiling():
            return linear(input, weight.narrow_values, bias)
        return multiply(input, weight.narrow_values, bias)


class NarrowConv1D(Conv1D):
    """GPT-2's linear layer. Its weight is [depth, columns], and is held as the transpose of a dense matrix."""

    def forward(self, x: Tensor) -> Tensor:
        if type(self.weight) is not NarrowWeight or x.dtype is not torch.float32:
            return super().forward(x)
        product = linear if torch.is_grad_enabled() or type(x) is not Tensor or is_compiling() else multiply
        return product(x, self.weight.narrow_values.T.contiguous(), self.bias)


_NARROW_CLASS: dict[type, type] = {nn.Linear: NarrowLinear, Conv1D: NarrowConv1D}


def keep_16bit_weights(model: Model) -> Model:
    """Make a model on the CPU compute in float32, while its linear layers and embeddings stay in 16 bits.

    A token then reads half the bytes that it does in float32, for the same result. Load the model in its checkpoint's
    dtype. A matrix that 16 bits cannot hold stays in float32, and all other weights become float32. The 16-bit weights
    take no gradients. Changes the model in place, and returns it.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected a torch module (of a pipeline, its .model), not {type(model).__name__}.")
    for name, parameter in model.named_parameters():
        if not parameter.is_cpu:
            raise ValueError(f"keep_16bit_weights needs a model on the cpu, but {name} is on {parameter.device}.")
    if "_kvpack" in vars(model) and model.dtype != torch.float32:
        raise ValueError(f"This model's cache was planned for {model.dtype}. Call keep_16bit_weights before enable.")

    arena, owners = Arena(), _owners(model)
    while owners:
        parameter, places = owners.popitem()
        if type(parameter) is not nn.Parameter:
            continue
        if (narrow := _narrowed(arena, *places[0], parameter)) is not None:
            for module, name in places:
                setattr(module, name, narrow)
        elif parameter.dtype in NARROW_DTYPES:
            parameter.data = parameter.data.float()
    for module in model.modules():
        _adapt(module)
    return model


def load_with_16bit_weights(load: Callable[[], Model]) -> Model:
    """`load` is a call of `from_pretrained` in float32. The float32 model never exists as a whole.

    Each matrix is narrowed as it arrives. Loading in 16 bits instead would round the checkpoint's float32 tensors, and
    the buffers that the model computes.
    """
    arena = Arena()

    def narrow_if_loaded(module: nn.Module, name: str, parameter: Tensor | None) -> nn.Parameter | None:
        if not was_loaded(parameter):
            return None
        release_heap_holes()  # that the float32 matrices before this one have left
        return _narrowed(arena, module, name, parameter)

    with loading_one_by_one(), register_module_parameter_registration_hook(narrow_if_loaded):  # type: ignore[arg-type]
        return keep_16bit_weights(load())


def narrow_share(model: nn.Module) -> float:
    """The share of the weights that stays in 16 bits. The model may be on the meta device."""
    sizes = [(weight.numel(), _reads_narrow(*places[0])) for weight, places in _owners(model).items()]
    return sum(size for size, narrow in sizes if narrow) / max(sum(size for size, _ in sizes), 1)


def _owners(model: nn.Module) -> dict[nn.Parameter, list[tuple[nn.Module, str]]]:
    """A tied weight has several."""
    owners: dict[nn.Parameter, list[tuple[nn.Module, str]]] = {}
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            owners.setdefault(parameter, []).append((module, name))
    return owners


def _narrowed(arena: Arena, module: nn.Module, name: str, parameter: Tensor | None) -> nn.Parameter | None:
    if type(parameter) is not nn.Parameter or not _reads_narrow(module, name):
        return None
    is_matrix = parameter.is_cpu and parameter.ndim == 2 and parameter.numel()
    if not is_matrix or parameter.dtype not in (torch.float32, *NARROW_DTYPES):
        return None
    with torch.inference_mode(False), torch.no_grad():
        transposed = isinstance(module, Conv1D)
        if (values := arena.narrowed(parameter.T if transposed else parameter)) is None:
            return None
        narrow = nn.Parameter(NarrowWeight(values.T if transposed else values), requires_grad=False)
    vars(narrow).update(vars(parameter))  # transformers marks what it has loaded
    return narrow


def _reads_narrow(module: nn.Module, name: str) -> bool:
    """A linear layer with a forward pass of its own would widen its whole matrix at each call."""
    if name != "weight":
        return False
    if isinstance(module, nn.Embedding):
        return module.max_norm is None
    return type(module) in _NARROW_CLASS and "forward" not in vars(module)


def _adapt(module: nn.Module) -> None:
    for name, buffer in module.named_buffers(recurse=False):
        if buffer.dtype in NARROW_DTYPES:
            setattr(module, name, buffer.float())
    if getattr(config := getattr(module, "config", None), "dtype", None) in NARROW_DTYPES:
        config.dtype = torch.float32  # type: ignore[union-attr]
    if any(type(parameter) is NarrowWeight for parameter in module.parameters(recurse=False)):
        module.__class__ = _NARROW_CLASS.get(type(module), type(module))
        module.register_state_dict_post_hook(_save_narrow)


def _save_narrow(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """A state dict has plain tensors in the checkpoint's own 16 bits, unless it was asked for the parameters."""
    for name, parameter in module.named_parameters(recurse=False):
        if type(parameter) is NarrowWeight and state.get(prefix + name, parameter) is not parameter:
            state[prefix + name] = parameter.narrow_values.contiguous()
