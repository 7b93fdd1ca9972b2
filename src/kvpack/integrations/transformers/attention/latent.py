"""MLA in its absorbed form, without touching a model's code.

Such a module caches a latent and a rotary part, and hands both to its `expand_kv`, which projects the whole past to
every head. An `Expander` takes that method's place and returns lazy tensors again. If they reach attention untouched,
the projection's key half is applied to the queries instead, and its value half to the output.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.functional import pad, scaled_dot_product_attention

from kvpack.backends.call import AttentionOptions
from kvpack.backends.prompt import PROMPT_TOKENS
from kvpack.cache.checks import RefuseGradients
from kvpack.integrations.transformers.attention.lazy import LazyKeys, LazyValues, lazy_pair
from kvpack.integrations.transformers.attention.tracing import untraced
from kvpack.integrations.transformers.passes import Chunk, OwnPass
from kvpack.plumbing.private_torch import may_have_hooks
from kvpack.plumbing.private_transformers import EXPAND, has_own_forward
from kvpack.weights.modules import NarrowLinear
from kvpack.weights.products import multiply_by_head
from kvpack.weights.tensor import NarrowWeight


class Projection(NamedTuple):
    """A linear child of the module. For each head, its outputs are the key less its rotary part, and then the value."""

    name: str
    heads: int
    key_width: int
    value_width: int


class Expander:
    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.projection: Projection | None = None
        self.examined = False

    def __call__(self, latent: Tensor, rotary: Tensor) -> tuple[Tensor, Tensor]:
        if not is_dynamo_compiling():
            return self._defer(latent, rotary)
        if (handoff := getattr(latent, "handoff", None)) is not None:
            handoff.expander, handoff.width = self, latent.shape[3]
            return latent, rotary
        if type(latent) is Tensor and latent.shape[2]:
            return self.expand(latent, rotary)
        return untraced(self._defer, latent, rotary)

    def expand(self, latent: Tensor, rotary: Tensor) -> tuple[Tensor, Tensor]:
        return getattr(type(self.module), EXPAND)(self.module, latent, rotary)

    def why_not(self) -> str | None:
        """Asked at every step, since adapters and hooks come and go."""
        if self.projection is None:
            return "the model does more to its latent than project it"
        child = getattr(self.module, self.projection.name)
        if type(child) not in (nn.Linear, NarrowLinear):
            kind = f"{type(child).__module__.partition('.')[0]}'s {type(child).__name__}"
            return f"{self.projection.name} is {kind}, and only a plain linear layer can be absorbed"
        if type(child.weight) not in (nn.Parameter, NarrowWeight) or child.weight.is_meta or child.bias is not None:
            return f"{self.projection.name} has quantized or offloaded weights, or a bias"
        return f"{self.projection.name} has hooks" if has_own_forward(child) or may_have_hooks(child) else None

    def absorbed(self, attend: Callable[..., Tensor], query: Tensor, options: AttentionOptions) -> Tensor:
        """`attend` is the layer's attention, like any other's. `query` is the one that the model made for its heads."""
        assert self.projection is not None
        name, heads, width, _ = self.projection
        weight = getattr(self.module, name).weight
        widen = type(weight) is NarrowWeight
        matrices = (weight.narrow_values if widen else weight).unflatten(0, (heads, -1))
        q = torch.cat([multiply_by_head(query[..., :width], matrices[:, :width], widen), query[..., width:]], -1)
        out = attend(q, options._replace(scale=options.scale_for(query.shape[3])))
        return multiply_by_head(out, matrices[:, width:].mT, widen)

    def first_prompt(self, chunk: Chunk, query: Tensor, options: AttentionOptions) -> Tensor | None:
        """It takes a third of the arithmetic in the model's own form, if it is plainly causal and nobody watches."""
        current = chunk.of
        if query.shape[2] < PROMPT_TOKENS or chunk.past or not isinstance(current, OwnPass):
            return None
        watched = current.observer is not None or current.recipe.by_token
        plain = current.padding is None and all(limit is None for limit in options[1:])
        if watched or not plain or chunk is not current.pending:
            return None
        with torch.no_grad():
            keys, values = self.expand(chunk.keys, chunk.values)
            # torch's fused attention, whose memory is linear, needs one width for all three.
            width = max(keys.shape[3], values.shape[3])
            q, k, v = (pad(x, (0, width - x.shape[3])) if x.shape[3] < width else x for x in (query, keys, values))
            out = scaled_dot_product_attention(q, k, v, is_causal=True, scale=options.scale_for(query.shape[3]))
        current.store_pending()
        out, inputs = out[..., : values.shape[3]], (query, chunk.keys, chunk.values)
        differentiated = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
        return RefuseGradients.apply(out, *inputs) if differentiated else out

    def _defer(self, latent: Tensor, rotary: Tensor) -> tuple[Tensor, Tensor]:
        if type(latent) is LazyKeys and type(rotary) is LazyValues and (chunk := latent.source) is rotary.source:
            is_latent = chunk.of.layers.stores[chunk.layer].config.latent and latent.device == chunk.keys.device
            if is_latent and not self.examined:
                self.projection, self.examined = _find_projection(self, latent, rotary), True
            if is_latent and self.projection is not None:
                return lazy_pair(chunk, self)
        return self.expand(latent, rotary)


@torch.no_grad()
def _find_projection(expander: Expander, latent: Tensor, rotary: Tensor) -> Projection | None:
    """The child whose output alone, cut up by head, gives the module's own keys and values for some random tokens."""
    generator = torch.Generator().manual_seed(0)
    latent, rotary = (
        torch.randn(1, 1, 3, x.shape[3], generator=generator).to(x.device, x.dtype) for x in (latent, rotary)
    )
    keys, values = expander.expand(latent, rotary)
    heads, key_width, value_width = keys.shape[1], keys.shape[3] - rotary.shape[3], values.shape[3]
    sizes = latent.shape[3], heads * (key_width + value_width)
    for name, child in expander.module.named_children():
        if (getattr(child, "in_features", None), getattr(child, "out_features", None)) == sizes:
            by_head = child(latent)[:, 0].unflatten(2, (heads, -1)).transpose(1, 2)
            own_keys = torch.cat([by_head[..., :key_width], rotary.to(keys.dtype).expand(-1, heads, -1, -1)], -1)
            own = torch.cat([own_keys, by_head[..., key_width:]], -1)
            if torch.allclose(own, torch.cat([keys, values], -1), 1e-2, 1e-5):
                return Projection(name, heads, key_width, value_width)
    return None
