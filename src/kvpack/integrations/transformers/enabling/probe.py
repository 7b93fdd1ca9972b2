"""Runs a few tokens through a model while it is being enabled, to learn what its config cannot tell.

Whatever would go wrong in the first request then goes wrong here, and the plan can name each layer that is slow.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from kvpack.backends.faults import is_cuda_fault
from kvpack.backends.partial import Partial, attend_rows, visibility
from kvpack.integrations.transformers import attention, sparse
from kvpack.integrations.transformers.cache import PackedCache
from kvpack.integrations.transformers.latent import ExpandedKeys
from kvpack.integrations.transformers.protocol import (
    NAME_FOR,
    Attention,
    AttentionName,
    LazyKeys,
    LazyMask,
    Pattern,
    eager_function,
)
from kvpack.integrations.transformers.recipe import Recipe
from kvpack.methods.spec import name_layers
from kvpack.planning import Plan
from kvpack.planning.engines.native import STOCK
from kvpack.plumbing.text import one_line

PROBE_TOKENS = 4
#: A GPU compiles and checks its kernels in the first call of each kind, which must not fall inside a graph.
WARM_UP_TOKENS = (9, 1)
# Scores of about this size make soft-capping and the like stand out.
PROBE_SCORE = 20.0
_TRACEABLE_LAYERS = ("PackedLayer", "DummyLayer", "LinearAttentionLayer")


@dataclass
class Findings:
    cache: PackedCache | None = None
    stored: set[int] = field(default_factory=set)
    fused: set[int] = field(default_factory=set)
    #: Why a layer is not fused, where more is known than that the model reads its keys.
    causes: dict[int, str] = field(default_factory=dict)
    #: Layers of the config that the model no longer has.
    removed: set[int] = field(default_factory=set)
    #: Every call of attention was fused, under the very mask that its layer implies.
    traceable: bool = False


_FINDINGS: ContextVar[Findings] = ContextVar("findings")


def probe(model: Any, configs: list[Any], recipe: Recipe) -> Findings | None:
    """None for a model that does not run on token ids alone. Raises if it only fails with kvpack's cache."""
    cache = PackedCache(model.config, replace(recipe, by_token=False))
    count, plain = len(cache.layers), all(type(layer).__name__ in _TRACEABLE_LAYERS for layer in cache.layers)
    compiles = model._can_compile_fullgraph and not model.config.is_encoder_decoder
    findings = Findings(cache, traceable=plain and compiles and not model.config.output_attentions)
    try:
        with _probing(configs, findings):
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
            return None
        if len(cache.layers) == count:  # or else the next refusal names the cause
            raise ValueError(f"kvpack cannot run {type(model).__name__}: {one_line(error)}") from error
    if len(cache.layers) != count:
        raise ValueError(f"kvpack cannot run {type(model).__name__}: it adds layers of its own to the cache.")
    findings.stored = {layer.index for layer in cache.packed_layers if layer.get_seq_length()}
    findings.traceable &= findings.fused == cache.batch.windows.keys() != set()
    numbered = {getattr(module, "layer_idx", None) for module in model.modules()}
    if findings.stored and findings.stored <= numbered:
        findings.removed = cache.batch.windows.keys() - numbered
    return findings


def amended(plan: Plan, findings: Findings) -> tuple[Plan, list[str]]:
    """The plan as it will really run, and the warnings that were added to it."""
    plan = findings.cache.plan if findings.cache is not None else plan
    planned = [layer for layer in plan.layers if layer.format is not None]
    unused = [layer.index for layer in planned if layer.index not in findings.stored]
    slow = sorted(findings.stored - findings.fused)
    layers = list(plan.layers)
    for index in unused:
        layers[index] = replace(layers[index], format=None, backend=None, storage_backend=None)
    unforeseen: dict[str, list[int]] = {}
    for index in slow:
        if layers[index].backend != "torch":
            cause = findings.causes.get(index, "the model's own attention reads them dequantized")
            unforeseen.setdefault(cause, []).append(index)
        layers[index] = replace(layers[index], backend="torch")
    warnings = []
    if stock := set(unused) - findings.removed:
        warnings.append(f"Left unquantized, because the model keeps its own kind of cache there: {name_layers(stock)}.")
    warnings += [f"Packed but slow, because {cause}: {name_layers(some)}." for cause, some in unforeseen.items()]
    backend = plan.backend if findings.fused else "torch" if slow else STOCK
    return replace(plan, layers=tuple(layers), backend=backend, warnings=plan.warnings + warnings), warnings


@torch.no_grad()
def _run(model: Any, cache: DynamicCache, tokens: int = PROBE_TOKENS) -> None:
    ids = torch.zeros(1, tokens, dtype=torch.long, device=model.device if model.device.type != "meta" else "cpu")
    # Neither the hooks of an earlier `enable` nor a compiled forward must see the probe.
    forward = getattr(model.forward, "_torchdynamo_orig_callable", model.forward)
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


@contextmanager
def _probing(configs: list[Any], findings: Findings) -> Iterator[None]:
    token = _FINDINGS.set(findings)
    names = [config._attn_implementation for config in configs]
    for config, name in zip(configs, names, strict=True):
        config._attn_implementation_internal = AttentionName(f"{name}_probe")
    try:
        yield
    finally:
        _FINDINGS.reset(token)
        for config, name in zip(configs, names, strict=True):
            config._attn_implementation_internal = name


def _watcher(eager: bool) -> Attention:
    def watched(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = attention.attention(eager, module, query, key, value, *args, **kwargs)
        findings, mask = _FINDINGS.get(), args[0] if args else kwargs.pop("attention_mask", None)
        chunk = key.source if type(key) is LazyKeys or type(key) is ExpandedKeys else None
        fused = chunk is not None and chunk.states is None and chunk is not chunk.batch.pending
        if type(key) is ExpandedKeys and (cause := key.expansion.expander.why_not()):
            findings.causes[key.source.layer] = cause
        if fused and not _matches_stock(eager, module, (query, key, value), mask, kwargs):
            fused = False
            setattr(module, attention.UNFUSED, True)
        if fused and findings.cache is not None:
            layer: Any = findings.cache.layers[key.source.layer]  # type: ignore[attr-defined]
            findings.fused.add(layer.index)
            # Code from elsewhere may read the name of the attention in ways that four tokens do not show.
            known = type(module).__module__.startswith("transformers.")
            fused = known and type(mask) is LazyMask and mask.is_plain and mask.pattern == layer.pattern
        findings.traceable &= fused
        return result

    return watched


def _matches_stock(eager: bool, module: Any, like: tuple[Tensor, ...], mask: Any, kwargs: dict[str, Any]) -> bool:
    """A model's own eager function may do more, or less, than its arguments say, and its mask than its selection."""
    indices = sparse.indices_of(like[0], mask, kwargs)
    if indices is not None and not sparse.is_causal_selection(indices, mask):
        return False
    if not eager:
        return True
    generator, pattern = torch.Generator().manual_seed(0), mask.pattern if indices is None else Pattern()
    q, k, v = (torch.randn(x.shape, generator=generator).to(x.device) for x in like)
    options = attention.attention_options(pattern, kwargs, eager=True)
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
    AttentionInterface.register(f"{_name}_probe", _watcher(_stock == "eager"))
    AttentionMaskInterface.register(f"{_name}_probe", AttentionMaskInterface()[_name])
