"""A whole `PackedCache` as the contents of a cache file, and back."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from kvpack import planning
from kvpack.cache.file import CacheFile, refusal
from kvpack.cache.snapshot import restore, snapshot
from kvpack.files import FilePath
from kvpack.integrations.transformers.cache import PackedCache
from kvpack.integrations.transformers.hybrid import own_state
from kvpack.integrations.transformers.layer import PackedLayer
from kvpack.integrations.transformers.padding import Gaps
from kvpack.integrations.transformers.recipe import Recipe
from kvpack.integrations.transformers.stock_layers import decoded_state, encoded_state
from kvpack.methods import CacheSpec, LayerFormat
from kvpack.planning import Plan
from kvpack.text import one_line, quoted
from kvpack.torch_names import DTYPES, choose_device


def cache_to_file(cache: PackedCache) -> CacheFile:
    cache.check_whole()
    tensors: dict[str, Tensor] = {}
    layers = []
    for index, layer in enumerate(cache.layers):
        name = f"layers.{index}"
        entry: dict[str, Any] = {"stock": encoded_state(own_state(layer), tensors, f"{name}.stock")}
        if isinstance(layer, PackedLayer):
            entry |= {"format": cache.plan.spec.for_layer(index).name, "length": layer.length}
            if layer.store is not None and layer.length:
                held = layer.store.config
                entry |= {"format": held.format.name, "dtype": str(held.dtype).removeprefix("torch.")}
                entry["shape"] = [held.kv_heads, held.key_dim, held.value_dim]
                tensors |= {f"{name}.{key}": tensor for key, tensor in snapshot(layer.store).items()}
            if layer.gaps is not None:
                tensors[f"{name}.padding"] = torch.tensor(layer.gaps.flags, dtype=torch.uint8)
        layers.append(entry)
    return CacheFile({"model": _identity(cache.config, cache.plan), "layers": layers}, tensors)


def cache_from_file(
    file: CacheFile, path: FilePath, config: PreTrainedConfig, device: torch.device | str = "cpu"
) -> PackedCache:
    plain = planning.plan(config, devices="cpu", kv_cache_dtype="float32", dtype="float32", log=False)
    device = choose_device(device)
    try:
        for key, value in _identity(config, plain).items():
            if (saved := file.contents["model"][key]) != value:
                difference = f"{quoted(saved)}, not {quoted(value)}"
                raise ValueError(f"it was saved from another model, whose {key.replace('_', ' ')} was {difference}")
        cache = _empty_cache(file.contents["layers"], config, plain)
        with torch.inference_mode(False):
            _fill(cache, file, device)
    except ValueError as error:
        raise refusal(path, str(error)) from error
    except (LookupError, TypeError, AttributeError, RuntimeError, OverflowError) as error:
        raise refusal(path, f"it is corrupted ({type(error).__name__}: {one_line(error)[:200]})") from error
    return cache


def _identity(config: PreTrainedConfig, plan: Plan) -> dict[str, Any]:
    """What a config can tell about whose keys these are. It cannot tell two sets of weights apart."""
    text = config.get_text_config(decoder=True)
    facts = {
        "type": text.model_type,
        "number_of_layers": len(plan.layers),
        "hidden_size": getattr(text, "hidden_size", None),
        "rotary_base": (getattr(text, "rope_parameters", None) or {}).get("rope_theta"),
    }
    for layer in plan.layers:
        shape, kind = layer.geometry.shape, f"{layer.geometry.kind} {layer.geometry.window or ''}".strip()
        facts[f"layer_{layer.index}"] = "{}, {} KV heads, keys {}, values {}".format(kind, *shape) if shape else kind
    return facts


def _empty_cache(entries: list[dict[str, Any]], config: PreTrainedConfig, plain: Plan) -> PackedCache:
    # Never `CacheSpec.parse`, which would open any path that the file names.
    formats = [LayerFormat.parse(entry["format"]) if "format" in entry else None for entry in entries]
    plan = plain
    if any(formats):
        plan = planning.plan(config, devices="cpu", kv_cache_dtype=CacheSpec.from_layers(formats), log=False)
    packed = {index for index, entry in enumerate(formats) if entry}
    layers = tuple(layer if layer.index in packed else replace(layer, format=None) for layer in plan.layers)
    cache = PackedCache(config, Recipe.for_config(config, replace(plan, layers=layers)))
    if len(cache.layers) != len(entries) or {layer.index for layer in cache.packed_layers} != packed:
        raise ValueError("it was saved from another model, with other kinds of layers")
    return cache


def _fill(cache: PackedCache, file: CacheFile, device: torch.device) -> None:
    by_layer: dict[str, dict[str, Tensor]] = {}
    for name, tensor in file.tensors.items():
        if name.startswith("layers."):
            number, _, key = name.removeprefix("layers.").partition(".")
            by_layer.setdefault(number, {})[key] = tensor
    used: set[str] = set()
    for index, (layer, entry) in enumerate(zip(cache.layers, file.contents["layers"], strict=True)):
        known, state = own_state(layer).keys(), decoded_state(entry["stock"], file.tensors, device, used)
        if lacking := known - state.keys():
            raise ValueError(f"its layer {index} lacks {quoted(min(lacking))}: another transformers may have saved it")
        for name, value in state.items():
            # A layer gains attributes as it fills, but none may replace a method or the packed state.
            if name not in known and hasattr(layer, name):
                raise ValueError(f"it is corrupted: its layer {index} sets {quoted(name)}")
            if isinstance(present := getattr(layer, name, None), dict):
                present.update(value)  # it may be a defaultdict
            else:
                setattr(layer, name, value)
        if isinstance(layer, PackedLayer) and entry["length"] != 0:
            _fill_packed(layer, entry, by_layer[str(index)], device)
    if len({(layer.length, layer.rows) for layer in cache.packed_layers}) > 1:
        raise ValueError("it is corrupted: its layers hold different tokens")


def _fill_packed(layer: PackedLayer, entry: dict[str, Any], tensors: dict[str, Tensor], device: torch.device) -> None:
    assert layer.format is not None
    heads, key_dim, value_dim = entry["shape"]
    try:
        shape, dtype = (heads, key_dim, value_dim), DTYPES[entry["dtype"]]
        store = restore(tensors, layer.format, shape, dtype, layer=layer.index, device=device)
    except ValueError as error:
        raise ValueError(f"its layer {layer.index} is corrupted: {error}") from error
    length, padding = entry["length"], tensors.get("padding", torch.zeros(len(store.lengths), 0)) != 0
    fits = type(length) is int and padding.ndim == 2 and padding.shape[1] <= length
    if not fits or len(padding) != len(store.lengths) or [length - n for n in padding.sum(1).tolist()] != store.lengths:
        raise ValueError(f"its layer {layer.index} is corrupted: its lengths disagree")
    layer.store, layer.length, layer.gaps = store, length, Gaps.of(padding.numpy())
    layer.calibration = store.config.calibration
    if not layer.holds(layer.first_column()):
        raise ValueError(f"its layer {layer.index} is corrupted: it lacks tokens that attention needs")
