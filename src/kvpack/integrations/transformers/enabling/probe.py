"""Runs a few tokens through a model while it is being enabled, to learn what its config cannot tell.

Whatever would go wrong in the first request then goes wrong here, and the plan can name each layer that is slow.
"""

from __future__ import annotations

from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from kvpack.backends.faults import is_cuda_fault
from kvpack.backends.partial import Partial, attend_rows, visibility
from kvpack.integrations.transformers.attention.function import attention, attention_options, selection_in
from kvpack.integrations.transformers.attention.lazy import LazyKeys, LazyMask, Pattern
from kvpack.integrations.transformers.attention.names import NAME_FOR, AttentionName, eager_function
from kvpack.integrations.transformers.cache import LEFT_UNQUANTIZED, PackedCache
from kvpack.integrations.transformers.layers import PackedLayer
from kvpack.integrations.transformers.recipe import Recipe
from kvpack.methods.spec import name_layers
from kvpack.plumbing import private_transformers as private
from kvpack.plumbing.private_torch import uncompiled
from kvpack.plumbing.text import one_line

PROBE_TOKENS = 4
#: A GPU compiles and checks its kernels in the first call of each kind, which must not fall inside a graph.
WARM_UP_TOKENS = (9, 1)
# Scores of about this size make soft-capping and the like stand out.
PROBE_SCORE = 20.0


@dataclass
class Findings:
    #: The backend that holds each layer, or None for one that stays with transformers.
    stored_by: dict[int, str | None] = field(default_factory=dict)
    fused: set[int] = field(default_factory=set)
    #: Why a layer is not fused, where more is known than that the model reads its keys.
    causes: dict[int, str] = field(default_factory=dict)
    #: The attention modules whose own function does more than the kernels.
    unfused: list[nn.Module] = field(default_factory=list)
    #: Every call of attention was fused, under the very mask that its layer implies.
    traceable: bool = False
    warnings: list[str] = field(default_factory=list)

    @property
    def slow(self) -> list[int]:
        return [index for index, backend in self.stored_by.items() if backend and index not in self.fused]


_PROBED: ContextVar[tuple[PackedCache, Findings]] = ContextVar("probed")


def probe(model: Any, configs: list[Any], recipe: Recipe) -> Findings:
    """Raises if the model only fails with kvpack's cache, or would store nothing in a format that was asked for."""
    name, plan = type(model).__name__, recipe.plan
    planned, found = [layer.index for layer in plan.layers if layer.format is not None], Findings()
    if private.takes_stock_cache(model) and not _watch(model, configs, recipe, found):
        warning = f"{name} does not run on token ids alone, so kvpack could not check its layers beforehand."
        return Findings(fused=set(planned), warnings=[warning])
    stored, found.stored_by = set(found.stored_by), dict.fromkeys(planned) | found.stored_by
    if not stored and plan.kv_cache_dtype != plan.model_dtype:
        raise ValueError(
            f"kvpack cannot store {plan.kv_cache_dtype} for {name}: it keeps a cache of its own kind in every "
            f"layer. Only {plan.model_dtype} runs, on that cache."
        )
    # A layer of the config that the model no longer has is no cause for a warning.
    numbered = {getattr(module, "layer_idx", None) for module in model.modules()}
    present = numbered if stored and stored <= numbered else set(planned)
    if stock := [index for index in planned if index not in stored and index in present]:
        found.warnings.append(LEFT_UNQUANTIZED.format(name_layers(stock)))
    by_cause: dict[str, list[int]] = {}
    for index in filter(recipe.is_fused, found.slow):
        cause = found.causes.get(index, "the model's own attention reads them dequantized")
        by_cause.setdefault(cause, []).append(index)
    found.warnings += [f"Packed but slow, because {cause}: {name_layers(some)}." for cause, some in by_cause.items()]
    return found


def _watch(model: Any, configs: list[Any], recipe: Recipe, found: Findings) -> bool:
    """False for a model that does not run on token ids alone."""
    cache = PackedCache(model.config, replace(recipe, by_token=False, ruin_check=None))
    count = len(cache.layers)
    plain = all(type(layer) in (PackedLayer, private.DummyLayer, private.RecurrentLayer) for layer in cache.layers)
    compiles = private.compiles_whole(model) and not model.config.is_encoder_decoder
    found.traceable = plain and compiles and not model.config.output_attentions
    try:
        with ExitStack() as undo:
            undo.callback(_PROBED.reset, _PROBED.set((cache, found)))
            for config in configs:
                undo.callback(private.set_attention, config, name := private.attention_of(config))
                private.set_attention(config, AttentionName(f"{name}_probe"))
            _run(model, cache)
        if any(store.device.type == "cuda" for store in cache.batch.model.stores.values()):
            warmed = PackedCache(model.config, cache.recipe)
            for tokens in WARM_UP_TOKENS:
                _run(model, warmed, tokens)
    except Exception as error:
        if is_cuda_fault(error):  # the stock cache would now fail too, and hide the cause
            raise
        try:
            _run(model, DynamicCache(config=model.config))
        except Exception:
            return False
        if len(cache.layers) == count:  # or else the next refusal names the cause
            raise ValueError(f"kvpack cannot run {type(model).__name__}: {one_line(error)}") from error
    if len(cache.layers) != count:
        raise ValueError(f"kvpack cannot run {type(model).__name__}: it adds layers of its own to the cache.")
    stores = cache.batch.model.stores
    found.stored_by = {index: stores[index].backend.name for index in stores if cache.batch.length(index)}
    found.traceable &= found.fused == cache.windows.keys() != set()
    return True


@torch.no_grad()
def _run(model: Any, cache: DynamicCache, tokens: int = PROBE_TOKENS) -> None:
    ids = torch.zeros(1, tokens, dtype=torch.long, device=model.device if model.device.type != "meta" else "cpu")
    # Neither the hooks of an earlier `enable` nor a compiled forward must see the probe.
    forward = uncompiled(model.forward)
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        if model.config.is_encoder_decoder:
            both = EncoderDecoderCache(cache, DynamicCache(config=model.config))
            forward(decoder_input_ids=ids, cache=both, use_cache=True, **_encoder_inputs(model, ids))
        else:
            forward(input_ids=ids, cache=cache, use_cache=True)
    finally:
        for module in training:
            module.training = True


def _encoder_inputs(model: Any, ids: Tensor) -> dict[str, Any]:
    if model.main_input_name == "input_ids":
        return {"input_ids": ids}
    width = model.get_encoder().config.hidden_size
    states = torch.zeros(1, PROBE_TOKENS, width, dtype=model.dtype, device=ids.device)
    return {"encoder_outputs": BaseModelOutput(states)}


def _watched(eager: bool, module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    result = attention(eager, module, query, key, value, *args, **kwargs)
    (cache, found), mask = _PROBED.get(), args[0] if args else kwargs.pop("attention_mask", None)
    as_implied = False
    if type(key) is LazyKeys:
        chunk = key.source
        if key.expander and (cause := key.expander.why_not()):
            found.causes[chunk.layer] = cause
        if chunk.states is None and chunk is not chunk.of.pending:
            if _matches_stock(eager, module, (query, key, value), mask, kwargs):
                found.fused.add(chunk.layer)
                implied = cache.patterns.get(chunk.layer)
                as_implied = type(mask) is LazyMask and mask.is_plain and mask.pattern == implied
            else:
                found.unfused.append(module)
    # Code from elsewhere may read the name of the attention in ways that four tokens do not show.
    found.traceable &= as_implied and type(module).__module__.startswith("transformers.")
    return result


def _is_causal_selection(indices: Tensor, mask: Tensor) -> bool:
    """Whether both show each query of a short first chunk the tokens up to its own, and each of them once."""
    columns = torch.arange(indices.shape[1], device=indices.device)
    causal, shown = columns[:, None] >= columns, mask if mask.dtype is torch.bool else mask == 0
    counts = (indices[..., None] == columns).sum(2)
    return shown.shape[-2:] == causal.shape and bool((counts == causal).all() and (shown == causal).all())


def _matches_stock(eager: bool, module: Any, like: tuple[Tensor, ...], mask: Any, kwargs: dict[str, Any]) -> bool:
    """A model's own eager function may do more, or less, than its arguments say, and its mask than its selection."""
    indices = selection_in(like[0], mask, kwargs)
    if indices is not None and not _is_causal_selection(indices, mask):
        return False
    if not eager:
        return True
    generator, pattern = torch.Generator().manual_seed(0), mask.pattern if indices is None else Pattern()
    q, k, v = (torch.randn(x.shape, generator=generator).to(x.device) for x in like)
    options = attention_options(pattern, kwargs, eager=True)
    if q.shape[2] != k.shape[2] or pattern.within is not None:
        return False
    positions = torch.arange(q.shape[2], device=q.device)
    visible, sinks = visibility(positions, positions, options), Partial.of_sinks(q[0], v.shape[3], options.sinks)
    for score in (1.0, PROBE_SCORE):
        scaled = q * score / (options.scale_for(q.shape[3]) * q.shape[3] ** 0.5)
        try:
            with torch.autocast(q.device.type, enabled=False):
                own, _ = eager_function(module.__class__)(module, scaled, k, v, mask.float(), **kwargs)
                ours = attend_rows(scaled[0], k[0], v[0], visible, options).merge(sinks).out.transpose(0, 1)[None]
        except RuntimeError:  # it mixes in weights of another dtype
            return False
        if own.shape != ours.shape or not torch.allclose(own.float(), ours, atol=1e-2):
            return False
    return True


for _stock, _name in NAME_FOR.items():
    AttentionInterface.register(f"{_name}_probe", partial(_watched, _stock == "eager"))
    AttentionMaskInterface.register(f"{_name}_probe", AttentionMaskInterface()[_name])
