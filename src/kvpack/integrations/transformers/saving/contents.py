"""A whole `PackedCache` as the contents of a cache file, and back.

settings        of the config, as `identity.py` chooses them. Version 1 has only a few, under `model`
kv_cache_dtype  the plan's name, which for a mix is not that of its layers' formats
layers          for each: `format`, `length`, `dtype` and `shape` if it is packed, with the tensors of `cache.snapshot`
                under `layers.N.`; and whatever transformers keeps there, as `stock_state.py` describes
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from kvpack import planning
from kvpack.backends.torch_names import DTYPES, choose_device
from kvpack.cache.file import CacheFile, refusal
from kvpack.cache.model import INTERRUPTED
from kvpack.cache.snapshot import restore, snapshot
from kvpack.integrations.transformers.batch import PaddedBatch
from kvpack.integrations.transformers.padding import trimmed
from kvpack.integrations.transformers.recipe import Recipe, as_it_runs
from kvpack.integrations.transformers.saving import stock_state
from kvpack.integrations.transformers.saving.identity import check_settings, settings_of
from kvpack.methods import CacheSpec, LayerFormat
from kvpack.planning.hardware.detection import torch_device
from kvpack.plumbing.files import FilePath
from kvpack.plumbing.notices import logger
from kvpack.plumbing.text import one_line, quoted


def cache_to_file(cache: Any) -> CacheFile:
    batch: PaddedBatch = cache.batch
    batch.settle()
    if batch.columns.count and max(batch.windows) not in batch.model.stores:
        raise RuntimeError(INTERRUPTED)
    tensors: dict[str, Tensor] = {}
    layers = []
    for index, layer in enumerate(cache.layers):
        name = f"layers.{index}"
        entry = stock_state.to_entry(layer, tensors, name)
        if index in batch.windows:
            entry |= {"format": batch.recipe.plan.spec.for_layer(index).name, "length": batch.length(index)}
        if entry.get("length"):
            held = batch.model.stores[index].config
            entry |= {"format": held.format.name, "dtype": str(held.dtype).removeprefix("torch.")}
            entry["shape"] = [held.kv_heads, held.key_dim, held.value_dim]
            tensors |= {f"{name}.{key}": tensor for key, tensor in snapshot(batch.model, index).items()}
            if batch.columns.padding is not None:
                tensors[f"{name}.padding"] = torch.tensor(batch.columns.padding, dtype=torch.uint8)
        layers.append(entry)
    if cache.rope_deltas is not None:
        tensors["rope_deltas"] = cache.rope_deltas.to("cpu", torch.int64, copy=True).contiguous()
    contents = {"settings": settings_of(cache.config), "kv_cache_dtype": cache.plan.kv_cache_dtype, "layers": layers}
    return CacheFile(contents, tensors)


def cache_from_file(kind: type, file: CacheFile, path: FilePath, config: PreTrainedConfig, device: Any = "cpu") -> Any:
    """`kind` is `PackedCache` or a subclass."""
    geometry, device = planning.geometry_of(config), choose_device(device)
    try:
        if file.version == 1:
            _check_first_version(file.contents["model"], config, geometry)
        else:
            check_settings(file.contents["settings"], config)
        with torch.inference_mode(False):
            cache = _empty_cache(kind, file.contents, config, device)
            _fill(cache, file, device)
    except ValueError as error:
        raise refusal(path, str(error)) from error
    except (LookupError, TypeError, AttributeError, RuntimeError, OverflowError) as error:
        raise refusal(path, f"it is corrupted ({type(error).__name__}: {one_line(error)[:200]})") from error
    if cache.rope_deltas is None and "mrope_section" in str(config.get_text_config(decoder=True).to_dict()):
        logger.warning(
            "The cache file '%s' does not record the positions of images. If it holds any, read them again.",
            one_line(path),
        )
    return cache


def _check_first_version(saved: dict[str, Any], config: PreTrainedConfig, geometry: planning.ModelGeometry) -> None:
    text = config.get_text_config(decoder=True)
    facts = {
        "type": text.model_type,
        "number_of_layers": len(geometry.layers),
        "hidden_size": getattr(text, "hidden_size", None),
        "rotary_base": (getattr(text, "rope_parameters", None) or {}).get("rope_theta"),
    }
    for index, layer in enumerate(geometry.layers):
        kind = f"{layer.kind} {layer.window or ''}".strip()
        facts[f"layer_{index}"] = (
            "{}, {} KV heads, keys {}, values {}".format(kind, *layer.shape) if layer.shape else kind
        )
    for key, value in facts.items():
        if saved[key] != value:
            difference = f"{quoted(saved[key])}, not {quoted(value)}"
            raise ValueError(f"it was saved from another model, whose {key.replace('_', ' ')} was {difference}")


def _empty_cache(kind: type, contents: dict[str, Any], config: PreTrainedConfig, device: torch.device) -> Any:
    # Never `CacheSpec.parse`, which would open any path that the file names.
    formats = [LayerFormat.parse(entry["format"]) if "format" in entry else None for entry in contents["layers"]]
    spec = CacheSpec.from_layers(formats if any(formats) else ["float32"])
    plan = planning.plan(config, [torch_device(device)], spec, log=False)
    packed = {index for index, entry in enumerate(formats) if entry}
    stock = dict.fromkeys(layer.index for layer in plan.layers if layer.index not in packed)
    name = one_line(contents.get("kv_cache_dtype", spec.name))
    plan = as_it_runs(plan, stored_by=stock, kv_cache_dtype=name if "mix" in name else spec.name)
    cache = kind(config, Recipe.for_config(config, plan))
    if len(cache.layers) != len(formats) or cache.batch.windows.keys() != packed:
        raise ValueError("it was saved from another model, with other kinds of layers")
    return cache


def _fill(cache: Any, file: CacheFile, device: torch.device) -> None:
    batch: PaddedBatch = cache.batch
    reader = stock_state.Reader(file.tensors, device)
    for index, (layer, entry) in enumerate(zip(cache.layers, file.contents["layers"], strict=True)):
        try:
            reader.fill(layer, entry)
            if index in batch.windows and entry["length"] != 0:
                _fill_packed(batch, index, entry, file, device)
        except ValueError as error:
            raise ValueError(f"its layer {index} is corrupted: {error}") from error
    stores, recipe = batch.model.stores, batch.recipe
    if stores and max(batch.windows) not in stores:
        raise ValueError("it is corrupted: its layers hold different tokens")
    known = tuple(stores[i].config.calibration if i in stores else each for i, each in enumerate(recipe.calibration))
    batch.recipe = replace(recipe, calibration=known)
    if (deltas := file.tensors.get("rope_deltas")) is not None:
        cache.rope_deltas = deltas.to(device, torch.int64, copy=True)


def _fill_packed(batch: PaddedBatch, index: int, entry: dict[str, Any], file: CacheFile, device: torch.device) -> None:
    prefix = f"layers.{index}."
    tensors = {name.removeprefix(prefix): tensor for name, tensor in file.tensors.items() if name.startswith(prefix)}
    heads, key_dim, value_dim = entry["shape"]
    config = batch.recipe.layer_config(index, (heads, key_dim, value_dim), DTYPES[entry["dtype"]])
    if reasons := config.format.why_not(key_dim, value_dim):
        raise ValueError(reasons[0])
    restore(batch.model, config, tensors, batch.recipe.backend_for(config, device), device)
    lengths, columns = [sequence.length for sequence in batch.model.sequences], entry["length"]
    padding = tensors.get("padding", torch.zeros(len(lengths), 0)) != 0
    held, starts = batch.columns, batch.model.table_of[index].starts
    fits = type(columns) is int and padding.ndim == 2 and padding.shape[1] <= columns == (held.count or columns)
    if not fits or len(padding) != len(lengths) or [columns - n for n in padding.sum(1).tolist()] != lengths:
        raise ValueError("its lengths disagree")
    held.count, held.padding = columns, trimmed(padding.numpy())
    needed = held.tokens_from(len(lengths), columns + 1 - (batch.windows[index] or columns + 1))
    if any(length - start < count for length, start, count in zip(lengths, starts, needed, strict=True)):
        raise ValueError("it lacks tokens that attention needs")
