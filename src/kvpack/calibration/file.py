"""The calibration file: one versioned document, inside either of the two containers that the engines load.

As JSON it is also SGLang's scales file. As safetensors its tensors are the scales under their checkpoint names, and
the document is in the header. Statistics are little-endian float32 in base64: the balance is [kv_heads, head_dim], and
the query moment is each head's lower triangle, row by row. An empty moment is zero, as a latent's is.
"""

import base64
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from kvpack.cache.config import LayerCalibration
from kvpack.calibration.checkpoint import open_safetensors
from kvpack.calibration.scales import checked_scale
from kvpack.calibration.sglang import check_model_type, lowered, other_model, sglang_fields
from kvpack.planning.result import Plan
from kvpack.plumbing.file_kinds import CALIBRATION, CALIBRATION_KEY
from kvpack.plumbing.files import atomic_path
from kvpack.plumbing.json_files import read_json_object
from kvpack.plumbing.text import quoted

FORMAT_VERSION = 1
MAX_FILE_BYTES = 512 * 2**20
MAX_HEADER_BYTES = 99_000_000  # safetensors reads no header above 100 MB


def is_safetensors(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() == ".safetensors"


def write_calibration(
    path: str | os.PathLike[str],
    plan: Plan,
    layers: Sequence[LayerCalibration | None],
    checkpoint_tensors: Mapping[str, Tensor],
    ranks: int = 1,
) -> None:
    """`layers` has None where a layer stores nothing. `ranks` is SGLang's tensor-parallel size."""
    shared = [max(float(layer.key_scale), float(layer.value_scale)) if layer else 1.0 for layer in layers]
    document = {
        "format_version": FORMAT_VERSION,
        "model": plan.checkpoint.name,
        **sglang_fields(plan.checkpoint.model_type, shared, ranks),
        "cache_shapes": plan.cache_shapes,
        "layers": [layer and _layer_fields(layer) for layer in layers],
    }
    text = json.dumps(document, indent=1)
    limit = MAX_HEADER_BYTES if is_safetensors(path) else MAX_FILE_BYTES
    if len(text) > limit:
        raise ValueError(f"This model's statistics pass the limit of {limit:,} bytes. Pass --scales-only.")
    with atomic_path(path, CALIBRATION) as temporary:
        if is_safetensors(path):
            save_file(dict(checkpoint_tensors), temporary, {"format": "pt", CALIBRATION_KEY: text})
        else:
            temporary.write_text(text + "\n", encoding="utf-8")


def _read_fields(path: str | os.PathLike[str], source: str) -> dict[str, Any]:
    if not (is_safetensors(path) and os.path.isfile(path)):
        return lowered(read_json_object(path, MAX_FILE_BYTES))
    with open_safetensors(Path(path)) as file:
        text = (file.metadata() or {}).get(CALIBRATION_KEY, "{}")
    try:
        return lowered(json.loads(text))
    except (ValueError, RecursionError):
        raise ValueError(f"The header of {source} is damaged. Run `kvpack calibrate` again.") from None


def read_document(path: str | os.PathLike[str], source: str, plan: Plan) -> dict[str, Any]:
    """What the file says, with its version and its model checked where it states them."""
    document = _read_fields(path, source)
    version = document.get("format_version", document.get("version", FORMAT_VERSION))
    if _as_numbers(version) != FORMAT_VERSION:
        raise ValueError(
            f"The format version of {source} is {quoted(version)}, and this kvpack reads version {FORMAT_VERSION}. "
            "Upgrade kvpack, or run `kvpack calibrate` again."
        )
    check_model_type(document, source, plan)
    if isinstance(shapes := document.get("cache_shapes"), list):
        made_for = f"{quoted(document['model'])} " if "model" in document else "it "
        if len(shapes) != len(plan.layers):
            raise other_model(source, f"{made_for}has {len(shapes)} layers, and this model has {len(plan.layers)}")
        for index, (shape, actual) in enumerate(zip(shapes, plan.cache_shapes, strict=True)):
            if _as_numbers(shape) != actual:
                sizes = f"KV heads, key size and value size {quoted(shape)}, not {actual and list(actual)}"
                raise other_model(source, f"in layer {index}, {made_for}has {sizes}")
    return document


def calibrated_layers(document: Mapping[str, Any], source: str, plan: Plan) -> dict[int, LayerCalibration]:
    entries = document.get("layers")
    if not isinstance(entries, list) or not {"format_version", "cache_shapes"} <= document.keys():
        raise ValueError(
            f"{source[0].upper()}{source[1:]} was not written by `kvpack calibrate`. "
            "Pass a plain scales file with --quantization-param-path."
        )
    if len(entries) != len(plan.layers):
        raise other_model(source, f"it has {len(entries)} layers, and this model has {len(plan.layers)}")
    return {
        layer.index: _read_layer(lowered(entry), *shape[:2], f"of layer {layer.index} in {source}")
        for layer, entry in zip(plan.layers, entries, strict=True)
        if (shape := layer.geometry.shape)
    }


def _layer_fields(layer: LayerCalibration) -> dict[str, Any]:
    fields: dict[str, Any] = {"key_scale": float(layer.key_scale), "value_scale": float(layer.value_scale)}
    if layer.balance is not None and layer.query_moment is not None:
        fields |= statistics_fields(layer.balance, layer.query_moment)
    return fields


def statistics_fields(balance: Tensor, query_moment: Tensor) -> dict[str, str]:
    """One layer's statistics, as calibration files, plan files and stored measurements hold them."""
    rows, columns = torch.tril_indices(*query_moment.shape[1:] if query_moment.any() else (0, 0))
    return {
        name: base64.b64encode(tensor.cpu().numpy().astype("<f4").tobytes()).decode()
        for name, tensor in (("balance", balance), ("query_moment", query_moment[:, rows, columns]))
    }


def _read_layer(fields: Mapping[str, Any], heads: int, width: int, where: str) -> LayerCalibration:
    key_scale = checked_scale(fields.get("key_scale"), 1, f"The key_scale {where}")
    value_scale = checked_scale(fields.get("value_scale"), 1, f"The value_scale {where}")
    if fields.get("balance") is None and fields.get("query_moment") is None:
        return LayerCalibration(key_scale, value_scale)
    if (statistics := read_statistics(fields, heads, width)) is None:
        raise ValueError(f"The statistics {where} are damaged. Run `kvpack calibrate` again.")
    return LayerCalibration(key_scale, value_scale, *statistics)


def read_statistics(fields: Mapping[str, Any], heads: int, width: int) -> tuple[Tensor, Tensor] | None:
    """The inverse of `statistics_fields`, or None if they are damaged."""
    rows, columns = torch.tril_indices(width, width)
    balance = _read_array(fields.get("balance"), heads, width)
    text = fields.get("query_moment")
    triangle = torch.zeros(heads, len(rows)) if text == "" else _read_array(text, heads, len(rows))
    if balance is not None and triangle is not None and (balance > 0).all():
        moment = triangle.new_empty(heads, width, width)
        moment[:, rows, columns] = moment[:, columns, rows] = triangle
        # The encoder factors this matrix, which works only for a true sum of squares.
        slack = 1e-3 * moment.diagonal(dim1=1, dim2=2).abs().double() + 1e-30
        if not torch.linalg.cholesky_ex(moment.double() + slack.diag_embed()).info.any():
            return balance, moment
    return None


def _read_array(text: Any, heads: int, size: int) -> Tensor | None:
    try:
        numbers = np.frombuffer(base64.b64decode(text), "<f4").reshape(heads, size).astype(np.float32)
    except (TypeError, ValueError):
        return None
    return torch.from_numpy(numbers) if np.isfinite(numbers).all() else None


def _as_numbers(value: Any) -> Any:
    """Numbers may have been saved in quotes."""
    try:
        return tuple(map(float, value)) if isinstance(value, list) else float(value)
    except (TypeError, ValueError, OverflowError):
        return value
