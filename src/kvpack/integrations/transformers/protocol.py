"""How a forward pass of transformers reaches the packed cache, and all that has to work around its interfaces.

A model calls three things in turn, and hands none of them what the others know:

1. `cache.get_mask_sizes`, and then the registered mask function, which gets the padding but not the cache. The key
   count between them is a `KeyCount`, an `int` that also names the cache. That is how a step learns its padding.
2. For each layer `cache.update`, which gets the new keys and values but not the queries, and must return all of them.
   It stores nothing yet, and returns `LazyStates`: tensors of the right shape whose values are only computed if
   somebody looks. The mask is a `LazyMask` likewise. So a model that kvpack has never met is slow at worst.
3. The registered attention function, which gets the queries but not the cache. If the keys, the values and the mask
   arrive untouched, it runs the fused step. Otherwise it calls the function that it stands in for.

MLA expands its keys and values between 2 and 3, which `latent.py` puts off in the same way. A sparse layer replaces the
mask, and `sparse.py` reads its selection instead.

torch.compile can follow none of these objects. So `enable` probes whether a model hands everything on untouched. If it
does, the model is *traceable*: while it is traced, the mask is None, `update` returns tensors of no tokens that carry a
`Handoff`, and the step is made of the operators in `compiled.py`. Any other model breaks the graph at each layer.

`generate` has no hook for its cache or for its compilation, so `hooks.py` shadows some private methods on the instance.
The probe runs all of this at `enable`, so a release of transformers that changes it is found out there.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

Attention = Callable[..., tuple[Tensor, Tensor | None]]
Lazy = TypeVar("Lazy", bound="LazyTensor")

#: Our names in transformers' registries, by the implementation that each falls back to. transformers reads meaning into
#: a name that contains "sdpa" or "flash".
NAME_FOR = {"sdpa": "kvpack", "eager": "kvpack_eager"}
STOCK_OF = {name: stock for stock, name in NAME_FOR.items()}


class AttentionName(str):
    """One of our names that also equals the name of the stock function that it stands in for.

    Some models compare the name with "sdpa" and "eager" to choose what they hand to attention. Under any other name,
    they leave their sparse mask to a kernel that is not there, and are silently wrong. Traceable models do not, and
    have the plain string.
    """

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return str.__eq__(self, other) is True or other == ("eager" if "eager" in self else "sdpa")

    def __ne__(self, other: object) -> bool:
        return str.__eq__(self, other) is not True and other != ("eager" if "eager" in self else "sdpa")


def is_traceable(config: Any) -> bool:
    name = config._attn_implementation
    return type(name) is str and name in STOCK_OF


@cache
def eager_function(module_class: Any) -> Attention:
    """Each model has its own, which its attention module names but does not hand over."""
    for owner in module_class.__mro__:
        for member in vars(owner).values():
            if inspect.isfunction(member):
                function = inspect.unwrap(member)
                for name in function.__code__.co_names:
                    if "eager_attention" in name and callable(function.__globals__.get(name)):
                        return function.__globals__[name]
    raise ValueError(f"Cannot find the eager attention of {module_class.__name__}. Load it with another attention.")


class KeyCount(int):
    """The `kv_length` of a packed cache."""

    layer: Any  # the packed layer that was asked


class Pattern(NamedTuple):
    """A mask that the kernels can follow: causal over the stored tokens, within these limits."""

    window: int | None = None
    chunk: int | None = None
    within: Tensor | None = None  # bool [batch, tokens, tokens], where the new tokens are not causal among themselves


class Handoff:
    """In traced code, what `update` leaves for attention. It exists only while torch.compile traces."""

    def __init__(self, cache: Any = None, layer: Any = None, keys: Any = None, values: Any = None) -> None:
        self.cache, self.layer, self.keys, self.values = cache, layer, keys, values
        #: A layer has stored the chunk. Later ones that share it only read.
        self.stored = False
        self.expander: Any = None  # of a module that would project these to every head
        self.lazy: tuple[Tensor, Tensor] | None = None  # if the graph had to break after all


#: Holds the cache from `get_mask_sizes` to the mask function.
TRACING = Handoff()


class LazyTensor(Tensor):
    # Reading a shape or a dtype then costs what it does on any tensor.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def materialize(self) -> Tensor:
        """The real tensor. It must be contiguous, as this one claims to be."""
        raise NotImplementedError

    def like(self: Lazy, shape: tuple[int, ...], device: torch.device) -> Lazy:
        twin = make_lazy(type(self), shape, dtype=self.dtype, device=device)
        vars(twin).update(vars(self))
        return twin

    def on(self, device: torch.device) -> LazyTensor:
        """The same tensor on another device, still lazy."""
        return self.like(self.shape, device)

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


make_lazy = Tensor._make_wrapper_subclass


def materialized(tensor: Any) -> Any:
    return tensor.materialize() if isinstance(tensor, LazyTensor) else tensor


class LazyStates(LazyTensor):
    side: int
    source: Any  # a `passes.Chunk`

    def materialize(self) -> Tensor:
        return self.source.materialize()[self.side].to(self.device)


class LazyKeys(LazyStates):
    side = 0


class LazyValues(LazyStates):
    side = 1


class LazyMask(LazyTensor):
    pattern: Pattern | None  # None if the kernels cannot follow it
    is_plain: bool  # it is causal, a window or a chunk by its arguments alone
    past: int
    first: int  # its first column
    build: Callable[[], Tensor]
    _built: Tensor | None = None

    def materialize(self) -> Tensor:
        if self._built is None:
            self._built = self.build().contiguous()
        return self._built

    def __getitem__(self, index: Any) -> Tensor:
        """Layers that share keys may run on the last queries only, and cut the mask to match."""
        everything = slice(None)
        if isinstance(index, tuple) and len(index) == 4 and all(isinstance(part, slice) for part in index):
            batch, _, rows, columns = self.shape
            first, last, stride = index[2].indices(rows)
            if index[0] == index[1] == index[3] == everything and first < last == rows and stride == 1:
                part = self.like((batch, 1, rows - first, columns), self.device)
                part._built, part.build = None, lambda: self.materialize()[:, :, first:]
                return part
        return super().__getitem__(index)

    def on(self, device: torch.device) -> LazyMask:
        moved = self.like(self.shape, device)
        moved._built, moved.build = None, lambda: self.materialize().to(device)
        if self.pattern is not None and self.pattern.within is not None:
            moved.pattern = self.pattern._replace(within=self.pattern.within.to(device))
        return moved
