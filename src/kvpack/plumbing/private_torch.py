"""The private names of torch that the default path uses. Each has a slower public stand-in, for when it changes.

The compiler's own are in `inference/programs.py`, which only `--compile` runs, and goes on without if they fail.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

Function = Callable[..., Any]
#: What a name that is gone raises, or one whose arguments have changed.
_CHANGED = AttributeError, TypeError, RuntimeError


def _working(private: Any, public: Function, *example: Any) -> Function:
    with suppress(*_CHANGED):
        private(*example)
        return private
    return public


class _Example(Tensor):
    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise NotImplementedError


def _expanded(kind: Any, shape: Sequence[int], *layout: Any, dtype: torch.dtype, device: torch.device | str) -> Any:
    return torch.empty((), dtype=dtype, device=device).expand(*shape).detach().as_subclass(kind)


#: A tensor of a subclass with `__torch_dispatch__`, which has no memory. Strides and an offset may follow the shape.
hollow_tensor = _working(getattr(Tensor, "_make_wrapper_subclass", None), _expanded, _Example, (1,), (1,), 0)
#: A module's own parameters by name. Reading them as attributes is several times slower.
own_parameters = _working(
    lambda module: module._parameters, lambda module: dict(module.named_parameters(recurse=False)), nn.Module()
)


def float32_linear(x: Tensor, matrix: Tensor, bias: Tensor | None, *, onednn: bool) -> Tensor:
    if onednn:
        with suppress(*_CHANGED):
            return torch.ops.mkldnn._linear_pointwise(x, matrix, bias, "none", [], "")
    with torch.autocast("cpu", enabled=False):
        return nn.functional.linear(x, matrix, bias)


def attention_with_lse(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float | None, *, flash: bool) -> Any:
    """The output and the log-sum-exp of what `scaled_dot_product_attention` calls, or None if that has changed."""
    aten = torch.ops.aten
    with suppress(*_CHANGED):
        if q.is_cpu:
            return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, is_causal=causal, scale=scale)
        if flash:
            return aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal, scale=scale)[:2]
        return aten._scaled_dot_product_efficient_attention(q, k, v, None, True, 0.0, causal, scale=scale)[:2]
    return None


def may_have_hooks(module: nn.Module) -> bool:
    return bool(getattr(module, "_forward_hooks", True) or getattr(module, "_forward_pre_hooks", True))


def uncompiled(function: Any) -> Any:
    return getattr(function, "_torchdynamo_orig_callable", function)


def mark_static(tensor: Tensor) -> None:
    """A CUDA graph then reads the tensor where it is, and is recorded anew when that changes."""
    torch._dynamo.mark_static_address(tensor, guard=False)
