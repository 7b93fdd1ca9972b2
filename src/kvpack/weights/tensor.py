"""A weight that is float32 to all who look, and is held in 16 bits.

Model code asks weights for their dtype, casts activations to it, and now and then uses another module's weight itself.
A plain 16-bit parameter would make that code round or fail. This one keeps it as it is in a float32 model.
"""

from __future__ import annotations

import contextlib
import copy
import mmap
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from kvpack.plumbing.private_torch import hollow_tensor
from kvpack.weights.products import NARROW_DTYPES

aten = torch.ops.aten
ARENA_BYTES = 2**28
CACHE_LINE = 64
CHECKED_AT_ONCE = 2**17  # so many weights stay in the processor's cache


class NarrowWeight(Tensor):
    """Views of it stay narrow. Any other operation gets a float32 copy, so it is right, if slow."""

    narrow_values: Tensor

    @staticmethod
    def __new__(cls, values: Tensor) -> NarrowWeight:
        weight = hollow_tensor(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=torch.float32, device=values.device
        )
        weight.narrow_values = values
        return weight

    def __repr__(self) -> str:  # type: ignore[override]
        return f"NarrowWeight({self.narrow_values!r})"

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        """`Module.to` and others give a parameter new contents this way. It then becomes an ordinary one, in place."""
        if values is not self:
            torch.utils.swap_tensors(self, torch.nn.Parameter(values, requires_grad=False))

    def __deepcopy__(self, memo: dict[int, Any]) -> NarrowWeight:
        twin = NarrowWeight(self.narrow_values)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["narrow_values"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], *_: Any) -> NarrowWeight:
        return NarrowWeight(inner["narrow_values"])

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0]
        if isinstance(first, NarrowWeight):
            values = first.narrow_values
            if func in _VIEWS:
                with torch.inference_mode(first.is_inference()):  # a view must be of the same kind as its base
                    views = func(values, *args[1:], **kwargs)
                    return NarrowWeight(views) if isinstance(views, Tensor) else [*map(NarrowWeight, views)]
            if func is aten.embedding.default:
                return func(values, *args[1:], **kwargs).float()
            if func is aten.copy_.default and _holds(values.dtype, source := _widened(args[1])):
                values.copy_(source)
                return first
        if isinstance(target := first if func.overloadpacket.__name__.endswith("_") else kwargs.get("out"), cls):
            raise RuntimeError(
                f"This weight is held in {target.narrow_values.dtype}, and {func} would round it. "
                "Change the weights before kvpack.keep_16bit_weights(model), or assign a new Parameter."
            )
        with torch.inference_mode(first.is_inference()) if func.is_view else contextlib.nullcontext():
            return func(*_widened(args), **_widened(kwargs))


_VIEWS = {
    *(aten.detach.default, aten.alias.default, aten.view.default, aten.expand.default),
    *(aten.t.default, aten.transpose.int, aten.permute.default, aten.unsqueeze.default, aten.squeeze.dim),
    *(aten.select.int, aten.slice.Tensor, aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int),
}


def _widened(arguments: Any) -> Any:
    return map_aggregate(arguments, lambda x: x.narrow_values.float() if isinstance(x, NarrowWeight) else x)


def _holds(dtype: torch.dtype, values: Tensor) -> bool:
    parts = values.reshape(-1).split(CHECKED_AT_ONCE)
    return values.dtype == dtype or all(torch.equal(part.to(dtype).to(part.dtype), part) for part in parts)


class Arena:
    """Lays matrices end to end on huge pages. On small ones, a token would miss the TLB for every 2,048 weights."""

    def __init__(self) -> None:
        self._map: mmap.mmap | None = None
        self._used = 0

    def narrowed(self, matrix: Tensor) -> Tensor | None:
        """A dense 16-bit copy, or None if that would change a number."""
        choices = [matrix.dtype] if matrix.dtype in NARROW_DTYPES else NARROW_DTYPES
        dense = matrix if matrix.is_contiguous() else matrix.T
        dtype = next((dtype for dtype in choices if _holds(dtype, dense)), None)
        return None if dtype is None else self._take(dtype, matrix.numel()).view(matrix.shape).copy_(matrix)

    def _take(self, dtype: torch.dtype, count: int) -> Tensor:
        size = -(-count * dtype.itemsize // CACHE_LINE) * CACHE_LINE
        if self._map is None or self._used + size > len(self._map):
            self._map, self._used = mmap.mmap(-1, max(size, ARENA_BYTES), flags=mmap.MAP_PRIVATE), 0
            with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
                self._map.madvise(mmap.MADV_HUGEPAGE)
        self._used += size
        return torch.frombuffer(self._map, dtype=dtype, count=count, offset=self._used - size)
