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

from kvpack.cache.layer import LayerCache
from kvpack.integrations.transformers import attention
from kvpack.integrations.transformers.cache import PackedCache
from kvpack.integrations.transformers.protocol import NAME_FOR, Attention, AttentionName, LazyKeys, eager_function
from kvpack.integrations.transformers.recipe import Recipe
from kvpack.methods.spec import name_layers
from kvpack.planning import LayerPlan, Plan
from kvpack.planning.engines.native import STOCK
from kvpack.text import one_line

PROBE_TOKENS = 4
# Scores of about this size make soft-capping and the like stand out.
PROBE_SCORE = 20.0
_TRACEABLE_LAYERS = ("PackedLayer", "DummyLayer", "LinearAttentionLayer")


@dataclass
class Findings:
    cache: PackedCache | None = None
    stored: set[int] = field(default_factory=set)
    fused: set[int] = field(default_factory=set)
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
    except Exception as error:
        try:
            _run(model, DynamicCache(config=model.config))
        except Exception:
            return None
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
    unforeseen = [index for index in slow if not _known_as_slow(layers[index])]
    for index in slow:
        layers[index] = replace(layers[index], backend="torch")
    warnings = []
    if stock := set(unused) - findings.removed:
        warnings.append(f"Left unquantized, because the model keeps its own kind of cache there: {name_layers(stock)}.")
    if unforeseen:
        warnings.append(
            f"Packed but slow, because the model's own attention reads them dequantized: {name_layers(unforeseen)}."
        )
    backend = plan.backend if findings.fused else "torch" if slow else STOCK
    return replace(plan, layers=tuple(layers), backend=backend, warnings=plan.warnings + warnings), warnings


def _known_as_slow(layer: LayerPlan) -> bool:
    return layer.backend == "torch" or bool(layer.geometry.latent and layer.format and layer.format.quantized)


@torch.no_grad()
def _run(model: Any, cache: DynamicCache) -> None:
    ids = torch.zeros(1, PROBE_TOKENS, dtype=torch.long, device=model.device if model.device.type != "meta" else "cpu")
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
        fused = type(key) is LazyKeys and key.source.states is None and key.source is not key.source.batch.pending
        if fused and eager and not _matches_eager(module, (query, key, value), mask, kwargs):
            fused = False
            setattr(module, attention.UNFUSED, True)
        if fused and findings.cache is not None:
            layer: Any = findings.cache.layers[key.source.layer]  # type: ignore[attr-defined]
            findings.fused.add(layer.index)
            # Code from elsewhere may read the name of the attention in ways that four tokens do not show.
            known = type(module).__module__.startswith("transformers.")
            fused = known and mask.is_plain and mask.pattern == layer.pattern
        findings.traceable &= fused
        return result

    return watched


def _matches_eager(module: Any, like: tuple[Tensor, ...], mask: Any, kwargs: dict[str, Any]) -> bool:
    """A model's own eager function may do more, or less, than its arguments say."""
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(x.shape, generator=generator).to(x.device) for x in like)
    options = attention.attention_options(mask.pattern, kwargs, eager=True)
    if q.shape[2] != k.shape[2] or mask.pattern.within is not None:
        return False
    cache = LayerCache("float32", k.shape[1], k.shape[3], backend="torch", device=q.device, value_dim=v.shape[3])
    for score in (1.0, PROBE_SCORE):
        scaled = q * score / (options.scale_for(q.shape[3]) * q.shape[3] ** 0.5)
        try:
            with torch.autocast(q.device.type, enabled=False):
                own, _ = eager_function(module.__class__)(module, scaled, k, v, mask.float(), **kwargs)
                ours = cache.step(scaled, k, v, options).transpose(1, 2)
        except RuntimeError:  # it mixes in weights of another dtype
            return False
        cache.drop_last(k.shape[2])
        if own.shape != ours.shape or not torch.allclose(own.float(), ours, atol=1e-2):
            return False
    return True


for _stock, _name in NAME_FOR.items():
    AttentionInterface.register(f"{_name}_probe", _watcher(_stock == "eager"))
    AttentionMaskInterface.register(f"{_name}_probe", AttentionMaskInterface()[_name])
