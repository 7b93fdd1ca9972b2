"""Tensors that are only computed if somebody looks at their values.

Models pass keys, values and masks around as tensors. The fused path needs none of their values, and any other code
gets the right ones by touching them, so a model that kvpack has never met is slow at worst.
"""

from __future__ import annotations

from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

Lazy = TypeVar("Lazy", bound="LazyTensor")


class LazyTensor(Tensor):
    # Reading a shape or a dtype then costs what it does on any tensor.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def shaped(cls: type[Lazy], shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Lazy:
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)

    def materialize(self) -> Tensor:
        """The real tensor. It must be contiguous, as this one claims to be."""
        raise NotImplementedError

    def on(self, device: torch.device) -> LazyTensor:
        """The same tensor on another device, still lazy."""
        raise NotImplementedError

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        """A model that is spread over devices moves every argument to each layer's own."""
        like = torch.empty(0, dtype=self.dtype, device=self.device)
        target = like.to(*args, **kwargs)
        if target is like:
            return self
        if target.dtype == self.dtype and target.device != self.device and not self.requires_grad:
            return self.on(target.device)
        return super().to(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(LazyTensor, materialized, (args, kwargs or {}))
        return func(*args, **kwargs)

    # These bypass the dispatcher.

    def numpy(self, *, force: bool = False) -> Any:
        return self.materialize().numpy(force=force)

    def tolist(self) -> list[Any]:
        return self.materialize().tolist()

    def data_ptr(self) -> int:
        return self.materialize().data_ptr()

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.materialize().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.materialize().__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({list(self.shape)}, {self.dtype})"


def materialized(tensor: Any) -> Any:
    return tensor.materialize() if isinstance(tensor, LazyTensor) else tensor
