"""MLA in its absorbed form, without touching a model's code.

Such a module caches a latent and a rotary part, and hands both to its `expand_kv`, which projects the whole past to
every head. An `Expander` takes that method's place and returns lazy tensors again. If they reach attention untouched,
the projection's key half is applied to the queries instead, and its value half to the output.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.functional import pad, scaled_dot_product_attention

from kvpack.backends.call import AttentionOptions
from kvpack.backends.prompt import PROMPT_TOKENS
from kvpack.cache.checks import RefuseGradients
from kvpack.integrations.transformers.compiled import traced_attention
from kvpack.integrations.transformers.passes import Chunk, RefuseStateGradients
from kvpack.integrations.transformers.protocol import Handoff, LazyKeys, LazyTensor, LazyValues, make_lazy
from kvpack.weights.modules import NarrowLinear
from kvpack.weights.tensor import NarrowWeight

#: The method of transformers' MLA modules: (latent, rotary part) -> (keys, values).
EXPAND = "expand_kv"
#: 16-bit weights are widened this many at a time, which stay in the processor's cache.
WIDENED_AT_ONCE = 2**18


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
            handoff.expander = self
            return latent, rotary
        if type(latent) is Tensor and latent.shape[2]:
            return self.expand(latent, rotary)
        return self._defer_untraced(latent, rotary)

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
        # accelerate's own stand-in only moves the input to the weights.
        replaced = "forward" in child.__dict__ and type(getattr(child, "_hf_hook", None)).__name__ != "AlignDevicesHook"
        if replaced or child._forward_hooks or child._forward_pre_hooks:
            return f"{self.projection.name} has hooks"
        return None

    def attend(self, chunk: Chunk, query: Tensor, options: AttentionOptions, selected: Tensor | None) -> Tensor:
        """Like `Batch.attend`, for the query that the model made for expanded keys."""
        if selected is None and query.shape[2] >= PROMPT_TOKENS and _is_whole_context(chunk, options):
            return self._attend_expanded(chunk, query, options)
        out = chunk.batch.attend(chunk, self._absorb(query), _with_scale(options, query), None, selected)
        return self._by_head(out, values=True)

    def attend_traced(self, handoff: Handoff, query: Tensor, options: AttentionOptions) -> Tensor:
        out = traced_attention(handoff, self._absorb(query), _with_scale(options, query))
        return self._by_head(out.transpose(1, 2), values=True).transpose(1, 2).contiguous()

    def _defer(self, latent: Tensor, rotary: Tensor) -> tuple[Tensor, Tensor]:
        if type(latent) is not LazyKeys or type(rotary) is not LazyValues or latent.source is not rotary.source:
            return self.expand(latent, rotary)
        chunk: Chunk = latent.source
        if not chunk.batch.model.stores[chunk.layer].config.latent:
            return self.expand(latent, rotary)
        if not self.examined:
            self.projection, self.examined = _find_projection(self, latent, rotary), True
        if self.projection is None:
            return self.expand(latent, rotary)
        _, heads, key_width, value_width = self.projection
        shape, dtype, device = (len(latent), heads, latent.shape[2]), latent.dtype, latent.device
        keys = make_lazy(ExpandedKeys, (*shape, key_width + rotary.shape[3]), dtype=dtype, device=device)
        values = make_lazy(ExpandedValues, (*shape, value_width), dtype=dtype, device=device)
        keys.source = values.source = chunk
        keys.expansion = values.expansion = Expansion(self, latent, rotary)
        if torch.is_grad_enabled() and (latent.requires_grad or rotary.requires_grad):
            return RefuseStateGradients.apply((keys, values), latent, rotary)
        return keys, values

    _defer_untraced = torch.compiler.disable(_defer)

    def _absorb(self, query: Tensor) -> Tensor:
        assert self.projection is not None
        width = self.projection.key_width
        return torch.cat([self._by_head(query[..., :width], values=False), query[..., width:]], -1)

    def _by_head(self, rows: Tensor, values: bool) -> Tensor:
        """[batch, heads, tokens, width] times each head's matrix: queries into the latent, or that into values."""
        assert self.projection is not None
        name, heads, key_width, _ = self.projection
        weight, flat = getattr(self.module, name).weight, rows.transpose(0, 1).flatten(1, 2)
        narrow = type(weight) is NarrowWeight
        matrices = (weight.narrow_values if narrow else weight).unflatten(0, (heads, -1))
        matrices = matrices[:, key_width:].mT if values else matrices[:, :key_width]
        if narrow:
            product = widening_bmm(flat.detach().float(), matrices).to(rows.dtype)
            if torch.is_grad_enabled() and rows.requires_grad and not is_dynamo_compiling():
                product = RefuseGradients.apply(product, rows)
        else:  # torch is twice as fast with the weights as they lie in memory
            product = (matrices.mT @ flat.mT).mT if values else flat @ matrices
        return product.unflatten(1, (len(rows), -1)).transpose(0, 1)

    def _attend_expanded(self, chunk: Chunk, query: Tensor, options: AttentionOptions) -> Tensor:
        """A first prompt takes a third of the arithmetic in the model's own form."""
        with torch.no_grad():
            keys, values = self.expand(chunk.keys, chunk.values)
            # torch's fused attention, whose memory is linear, needs one width for all three.
            width = max(keys.shape[3], values.shape[3])
            q, k, v = (pad(x, (0, width - x.shape[3])) if x.shape[3] < width else x for x in (query, keys, values))
            out = scaled_dot_product_attention(q, k, v, is_causal=True, scale=options.scale_for(query.shape[3]))
        chunk.batch.store_pending()
        out = out[..., : values.shape[3]]
        inputs = query, chunk.keys, chunk.values
        differentiated = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
        return RefuseGradients.apply(out, *inputs) if differentiated else out


class Expansion(NamedTuple):
    expander: Expander
    latent: Tensor
    rotary: Tensor

    def states(self) -> tuple[Tensor, Tensor]:
        return self.expander.expand(self.latent, self.rotary)


class ExpandedStates(LazyTensor):
    side: int
    source: Chunk
    expansion: Expansion
    _built: Tensor | None = None

    def materialize(self) -> Tensor:
        if self._built is None:
            self._built = self.expansion.states()[self.side].detach().to(self.dtype).contiguous()
        return self._built.to(self.device)


class ExpandedKeys(ExpandedStates):
    side = 0


class ExpandedValues(ExpandedStates):
    side = 1


@torch.library.custom_op("kvpack::widening_bmm", mutates_args=())
def widening_bmm(rows: Tensor, matrices: Tensor) -> Tensor:
    """float32 rows times 16-bit matrices. It is opaque, since a compiler would widen all of them at once."""
    out = rows.new_empty(*rows.shape[:2], matrices.shape[2])
    count = max(WIDENED_AT_ONCE // matrices[0].numel(), 1)
    wide = torch.empty_like(matrices[:count], dtype=torch.float32)
    for some, narrow, product in zip(rows.split(count), matrices.split(count), out.split(count), strict=True):
        torch.bmm(some, wide[: len(narrow)].copy_(narrow), out=product)
    return out


widening_bmm.register_fake(lambda rows, matrices: rows.new_empty(*rows.shape[:2], matrices.shape[2]))


def _with_scale(options: AttentionOptions, query: Tensor) -> AttentionOptions:
    return options._replace(scale=options.scale_for(query.shape[3]))


def _is_whole_context(chunk: Chunk, options: AttentionOptions) -> bool:
    """And plain causal attention, which nobody watches."""
    batch = chunk.batch
    if chunk.past or chunk is not batch.pending or batch.observer is not None or batch.recipe.by_token:
        return False
    if batch.current is not None and batch.current.held:  # whoever holds the pass knows of a past
        return False
    return batch.mask.padding is None and all(limit is None for limit in options[1:])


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
            if torch.allclose(own_keys, keys, 1e-2, 1e-5) and torch.allclose(
                by_head[..., key_width:], values, 1e-2, 1e-5
            ):
                return Projection(name, heads, key_width, value_width)
    return None
