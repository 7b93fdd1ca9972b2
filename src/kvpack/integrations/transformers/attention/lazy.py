"""Keys, values and masks whose numbers are only computed if somebody looks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from kvpack.cache.checks import RefuseGradients
from kvpack.integrations.transformers.passes import Chunk
from kvpack.plumbing.private_torch import hollow_tensor


class Pattern(NamedTuple):
    """A mask that the kernels can follow: causal over the stored tokens, within these limits."""

    window: int | None = None
    chunk: int | None = None
    within: Tensor | None = None  # bool [batch, tokens, tokens], where the new tokens are not causal among themselves


class LazyTensor(Tensor):
    _built: Tensor | None = None

    def build(self) -> Tensor:
        raise NotImplementedError

    def materialize(self) -> Tensor:
        """The real tensor, which is contiguous as this one claims to be."""
        if self._built is None:
            self._built = self.build().to(self.device).contiguous()
        return self._built

    def like(self, shape: tuple[int, ...], device: torch.device) -> Any:
        twin = hollow_tensor(type(self), shape, dtype=self.dtype, device=device)
        twin.__dict__.update(vars(self), _built=None)
        return twin

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        """A model that is spread over devices moves every argument to each layer's own."""
        like = torch.empty(0, dtype=self.dtype, device=self.device)
        target = like.to(*args, **kwargs)
        if target is like:
            return self
        if target.dtype == self.dtype and target.device != self.device and not self.requires_grad:
            return self.like(self.shape, target.device)
        return super().to(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return func(*map_aggregate(args, materialized), **map_aggregate(kwargs or {}, materialized))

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


class LazyStates(LazyTensor):
    side: int
    source: Chunk
    #: Of a latent layer, once its module has asked for the keys and values of every head.
    expander: Any = None

    def build(self) -> Tensor:
        states = self.source.of.states_of(self.source)
        if self.expander is None:
            return states[self.side]
        return self.expander.expand(*(x.to(self.device) for x in states))[self.side].detach().to(self.dtype)


class LazyKeys(LazyStates):
    side = 0


class LazyValues(LazyStates):
    side = 1


def lazy_pair(chunk: Chunk, expander: Any = None) -> tuple[Tensor, Tensor]:
    """The columns that attention is given, as they are stored or as `expander` would make them."""
    keys, values = chunk.keys, chunk.values
    (rows, heads, tokens, key_width), value_width, device = keys.shape, values.shape[3], keys.device
    if expander is not None:
        _, heads, key_width, value_width = expander.projection
        key_width += values.shape[3]
    columns = chunk.past - chunk.first + tokens
    lazy_keys = hollow_tensor(LazyKeys, (rows, heads, columns, key_width), dtype=keys.dtype, device=device)
    lazy_values = hollow_tensor(LazyValues, (rows, heads, columns, value_width), dtype=values.dtype, device=device)
    lazy_keys.source = lazy_values.source = chunk
    if expander is not None:
        lazy_keys.expander = lazy_values.expander = expander
    if torch.is_grad_enabled() and (keys.requires_grad or values.requires_grad):
        return _RefuseStateGradients.apply((lazy_keys, lazy_values), keys, values)
    return lazy_keys, lazy_values


class _RefuseStateGradients(RefuseGradients):
    """Ties the lazy pair to the graph. Otherwise the gradients of keys and values would silently be zero."""

    @staticmethod
    def forward(ctx: Any, states: Any, *inputs: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        return states


class LazyMask(LazyTensor):
    pattern: Pattern | None  # None if the kernels cannot follow it
    is_plain: bool  # it is causal, a window or a chunk by its arguments alone
    past: int
    first: int  # its first column
    whole: Callable[[], Tensor]

    def build(self) -> Tensor:
        return self.whole()[:, :, -self.shape[2] :]

    def __getitem__(self, index: Any) -> Tensor:
        """Layers that share keys may run on the last queries only, and cut the mask to match."""
        everything = slice(None)
        if isinstance(index, tuple) and len(index) == 4 and all(isinstance(part, slice) for part in index):
            batch, _, rows, columns = self.shape
            first, last, stride = index[2].indices(rows)
            if index[0] == index[1] == index[3] == everything and first < last == rows and stride == 1:
                return self.like((batch, 1, rows - first, columns), self.device)
        return super().__getitem__(index)
