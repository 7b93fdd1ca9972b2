"""The private names of torch that the default path uses. Each has a slower public stand-in, for when it changes.

The compiler's own are in `inference/programs.py`, which only `--compile` runs, and goes on without if they fail.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

Function = TypeVar("Function", bound=Callable[..., Any])


def _working(private: Callable[[], Any], public: Function, *example: Any, **options: Any) -> Function:
    """The function that `private` finds, if it still takes these arguments."""
    with suppress(AttributeError, TypeError, RuntimeError):
        (function := private())(*example, **options)
        return function
    return public


class _Example(Tensor):
    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise NotImplementedError


def _expanded(kind: Any, shape: Sequence[int], *layout: Any, dtype: torch.dtype, device: torch.device | str) -> Any:
    return torch.empty((), dtype=dtype, device=device).expand(*shape).detach().as_subclass(kind)


def _linear(x: Tensor, matrix: Tensor, bias: Tensor | None, *fused: Any) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        return nn.functional.linear(x, matrix, bias)


_ONE, _NOTHING_FUSED = torch.ones(1, 1, dtype=torch.float32, device="cpu"), ("none", list[float](), "")
_onednn_linear = _working(lambda: torch.ops.mkldnn._linear_pointwise, _linear, _ONE, _ONE, None, *_NOTHING_FUSED)

#: A tensor of a subclass with `__torch_dispatch__`, which has no memory. Strides and an offset may follow the shape.
hollow_tensor = _working(
    lambda: Tensor._make_wrapper_subclass, _expanded, _Example, (1,), (1,), 0, dtype=torch.float32, device="cpu"
)
#: A module's own parameters by name. As attributes, they would cost a hundredth of a decode step.
own_parameters = _working(
    lambda: lambda module: module._parameters, lambda module: dict(module.named_parameters(recurse=False)), nn.Module()
)


def float32_linear(x: Tensor, matrix: Tensor, bias: Tensor | None, *, onednn: bool) -> Tensor:
    return (_onednn_linear if onednn else _linear)(x, matrix, bias, *_NOTHING_FUSED)


def may_have_hooks(module: nn.Module) -> bool:
    return bool(getattr(module, "_forward_hooks", True) or getattr(module, "_forward_pre_hooks", True))


def uncompiled(function: Any) -> Any:
    return getattr(function, "_torchdynamo_orig_callable", function)


def mark_static(tensor: Tensor) -> None:
    """A CUDA graph then reads the tensor where it is, and is recorded anew when that changes."""
    torch._dynamo.mark_static_address(tensor, guard=False)
