"""The cache scales inside a checkpoint. transformers drops most of them on loading, so they come from the files."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kvpack.calibration.scales import Scales, checked_scale
from kvpack.methods.pages import Side
from kvpack.planning.result import Plan
from kvpack.plumbing.json_files import read_json_object
from kvpack.plumbing.text import one_line, quoted

INDEX_FILE = "model.safetensors.index.json"

# Where a layer has several of these, the first wins. The group says what is scaled.
_SCALE_NAMES = (
    re.compile(r"\.([kv])_scale$"),  # on the attention module, or on its k_proj, v_proj, qkv_proj or qkqkv_proj
    re.compile(r"\.([kv])_cache\.scale$"),
    re.compile(r"\.([kv])_proj\.output_scale$"),
    re.compile(r"\.(kv)_scale$"),
)
_QUERY_SCALE = re.compile(r"\.(q_scale|q\.scale|q_proj\.output_scale|prob_output_scale|prob_scale)$")
_OFFSET = re.compile(r"\.([qkv]_zero_point|[kv]_proj\.[kv]_bias)$")
_LAYER = re.compile(r"(?:^|\.)(?:layers?|blocks?|h)\.([0-9]{1,9})\.")
_OTHER_ATTENTION = re.compile(r"vision|visual|audio|(?:^|\.)mtp|cross_?att|encoder_attn|^(?:model\.)?encoder\.")
_SIDES_OF: dict[str, tuple[Side, ...]] = {"k": ("keys",), "v": ("values",), "kv": ("keys", "values")}


def checkpoint_scales(plan: Plan, loaded: Iterable[tuple[str, Tensor]] = ()) -> Scales:
    """`loaded` is a model's own parameters, which count if its files hold no scales."""
    scales = Scales("the checkpoint")
    tensors: list[tuple[str, Tensor]] = []
    if plan.checkpoint.folder is not None:
        folder = Path(plan.checkpoint.folder)
        listed = _listed_shards(folder)
        for path in sorted(folder.glob("*.safetensors")):
            found = read_scale_tensors(path)
            if listed is None or path.name in listed:
                tensors += found.items()
            else:
                for name in found:
                    scales.ignore(name, f"{INDEX_FILE} does not list {quoted(path.name)}")
    tensors = tensors or [(name, tensor) for name, tensor in loaded if _is_declared(name) and not tensor.is_meta]
    return assign_scales(scales, tensors, plan)


@contextmanager
def open_safetensors(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise ValueError(
            f"Cannot read '{one_line(path)}' as safetensors: {one_line(error)}. "
            "It may be cut short, or a Git LFS pointer."
        ) from None


def read_scale_tensors(path: Path) -> dict[str, Tensor]:
    """Reads the header and the scales, never the weights."""
    with open_safetensors(path) as file:
        return {name: file.get_tensor(name) for name in filter(_is_declared, file.keys())}


def assign_scales(scales: Scales, tensors: Iterable[tuple[str, Tensor]], plan: Plan) -> Scales:
    """Give each tensor to its layer and side, or note why it has none."""
    heads = {layer.index: layer.geometry.kv_heads for layer in plan.layers if layer.geometry.cached}
    chosen: dict[tuple[int, Side], tuple[int, str]] = {}
    for rank, name, tensor in sorted(((_rank(name), name, tensor) for name, tensor in tensors), key=lambda t: t[:2]):
        layer = _layer_of(name)
        if _OFFSET.search(name):
            if tensor.float().any():
                scales.ignore(name, "the cache formats are symmetric, and have no offset")
        elif _QUERY_SCALE.search(name):
            scales.ignore(name, "queries and attention weights are not stored")
        elif layer is None or layer not in heads:
            scales.ignore(name, "no layer of the cache has that name")
        else:
            scale = checked_scale(tensor, heads[layer], f"The scale {quoted(name)} in {scales.source}")
            for side in _SIDES_OF[_SCALE_NAMES[rank].findall(name)[0]]:
                winning_rank, winner = chosen.setdefault((layer, side), (rank, name))
                if torch.equal(scales.found.setdefault((layer, side), scale), scale):
                    continue
                if winning_rank == rank:
                    raise ValueError(
                        f"In {scales.source}, {quoted(winner)} and {quoted(name)} give the {side} of layer {layer} "
                        "different scales. Remove one, or name a scales file with --quantization-param-path."
                    )
                scales.ignore(name, "the layer has a more specific scale")
    # As in vLLM, a key scale on its own serves the values too.
    for (layer, side), scale in list(scales.found.items()):
        if side == "keys":
            scales.found.setdefault((layer, "values"), scale)
    return scales


def _listed_shards(folder: Path) -> set[str] | None:
    if not (folder / INDEX_FILE).is_file():
        return None
    # The index of a large mixture of experts names a few hundred thousand tensors.
    weight_map = read_json_object(folder / INDEX_FILE, 256 * 2**20).get("weight_map")
    return set(map(str, weight_map.values())) if isinstance(weight_map, Mapping) else None


def _is_declared(name: str) -> bool:
    return any(pattern.search(name) for pattern in (*_SCALE_NAMES, _QUERY_SCALE, _OFFSET))


def _rank(name: str) -> int:
    return next((rank for rank, pattern in enumerate(_SCALE_NAMES) if pattern.search(name)), len(_SCALE_NAMES))


def _layer_of(name: str) -> int | None:
    match = None if _OTHER_ATTENTION.search(name) else _LAYER.search(name)
    return int(match[1]) if match else None
