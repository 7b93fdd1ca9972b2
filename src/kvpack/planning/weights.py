"""What can be learned about a checkpoint's weights without loading them: their size and their dtype."""

import json
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kvpack.json_files import MAX_JSON_BYTES, read_json_object
from kvpack.planning import hub
from kvpack.planning.checkpoint import Checkpoint
from kvpack.planning.directive import quantization_section
from kvpack.planning.layers import LayerGeometry
from kvpack.planning.section import Section, as_number
from kvpack.planning.text_config import HIDDEN_SIZE, text_config

_INDEX = "model.safetensors.index.json"
_FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_MLP_SIZE = ("intermediate_size", "ffn_hidden_size", "ffn_dim", "n_inner", "d_ff", "decoder_ffn_dim")
_EXPERTS = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")
_SMALLEST_WEIGHT_FILE = 1024  # anything less is a Git LFS pointer


@dataclass(frozen=True)
class Weights:
    size: int  # bytes
    #: From the config's sizes, because no file gives it.
    estimated: bool


def stored_dtype(folder: str | None) -> str | None:
    """The commonest float type in the header of the first local weight file."""
    try:
        with open(next(iter(_weight_files(folder, "*.safetensors"))), "rb") as file:
            header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), MAX_JSON_BYTES)))
        dtypes = Counter(_FLOATS[entry["dtype"]] for entry in header.values() if entry.get("dtype") in _FLOATS)
        return dtypes.most_common(1)[0][0]
    except (StopIteration, OSError, ValueError, LookupError, AttributeError, TypeError, RecursionError):
        return None


def measure_weights(
    checkpoint: Checkpoint, layers: Sequence[LayerGeometry], stored: str | None, running: str
) -> Weights | None:
    """Their size in memory, where the checkpoint holds the dtype `stored` and the model runs in `running`."""
    value_bytes = 4 if running == "float32" else 2
    try:
        bits = _quantized_bits(checkpoint)
        if size := _size_on_disk(checkpoint):
            return Weights(
                size if bits else size * value_bytes // (4 if (stored or running) == "float32" else 2), estimated=False
            )
        embeddings, blocks = _parameters(text_config(checkpoint.config), layers)
    except (ValueError, OSError):  # the plan is about the cache, and stands without this
        return None
    size = int(embeddings * value_bytes + blocks * (bits / 8 if bits else value_bytes))
    return Weights(size, estimated=True) if blocks else None


def _weight_files(folder: str | None, pattern: str) -> list[Path]:
    files = sorted(Path(folder).glob(pattern)) if folder else []
    files = [file for file in files if file.is_file() and file.stat().st_size > _SMALLEST_WEIGHT_FILE]
    # Mistral ships its weights twice.
    return [file for file in files if not file.name.startswith("consolidated")] or files


def _size_on_disk(checkpoint: Checkpoint) -> int | None:
    index = os.path.join(checkpoint.folder, _INDEX) if checkpoint.folder else None
    files = _weight_files(checkpoint.folder, "*.safetensors") or _weight_files(checkpoint.folder, "pytorch_model*.bin")
    try:
        if checkpoint.hub_name and not any(file.name == "model.safetensors" for file in files):
            index = hub.download(checkpoint.hub_name, _INDEX, checkpoint.revision)
            if index is None:
                return hub.file_size(checkpoint.hub_name, "model.safetensors", checkpoint.revision)
        total = Section(read_json_object(index), _INDEX).child("metadata").get("total_size") if index else None
    except (ValueError, OSError):
        total = None
    if 0 < (size := as_number(total, default=0)) < 2**60:
        return int(size)
    return sum(file.stat().st_size for file in files)


def _quantized_bits(checkpoint: Checkpoint) -> float | None:
    """Bits for each weight of the blocks, with half a bit for the scales of 4-bit groups."""
    for section in (checkpoint.sidecar, quantization_section(checkpoint.config)):
        if section is None:
            continue
        groups = section.child("config_groups")
        stated = [groups.child(name).child("weights").count("num_bits") for name in groups.values]
        words = (
            section.child("quantization").word("quant_algo") or section.word("quant_algo"),
            section.child("global_quant_config").child("weight").word("dtype"),
            section.word("quant_method"),
        )
        name = " ".join(filter(None, words))
        four = section.get("load_in_4bit") is True or any(word in name for word in ("fp4", "int4", "w4", "mixed"))
        eight = section.get("load_in_8bit") is True or "8" in name
        bits = as_number(section.get("bits", "w_bit"), default=0) or min(filter(None, stated), default=0)
        if bits := (bits if 0 < bits <= 32 else 4 if four else 8 if eight else 0):
            return bits + 0.5 if bits < 8 else bits
    return None


def _parameters(text: Section, layers: Sequence[LayerGeometry]) -> tuple[int, int]:
    """Of the embeddings and of the blocks, taking each block for a usual decoder layer."""
    hidden = text.count(*HIDDEN_SIZE) or 0
    model_type = text.word("model_type") or ""
    tied = text.flag("tie_word_embeddings") or (
        "tie_word_embeddings" not in text.values and model_type.startswith(("gemma", "gpt2"))
    )
    embeddings = (text.count("vocab_size", "padded_vocab_size") or 0) * hidden * (1 if tied else 2)
    gated = not (text.find("activation_function") or model_type in ("falcon", "gpt_neox", "phi", "bloom", "nemotron_h"))
    matrices = 3 if gated else 2
    experts = text.count(*_EXPERTS, minimum=0) or 0
    searched = text.sequence("block_configs") or ()
    letters = text.word("hybrid_override_pattern") or ""
    first_sparse = text.count("first_k_dense_replace", minimum=0) or 0

    blocks = 0
    for index, layer in enumerate(layers):
        width = text.count(*_MLP_SIZE, layer=index) or 4 * hidden
        if index < len(searched):
            mlp = Section({"block": searched[index]}, text.source).child("block").child("ffn")
            width = int(2 * min(max(0.0, as_number(mlp.get("ffn_mult"), default=0)), 64) * hidden / 3)
        if experts > 1 and index >= first_sparse and letters[index : index + 1] != "-":
            shared = text.count("n_shared_experts", minimum=0) or 0
            width = (experts + shared) * (text.count("moe_intermediate_size") or width)
        if not letters or layer.kind == "none":  # with a pattern, a layer is either a mixer or an MLP
            blocks += matrices * hidden * width
        if layer.latent:
            blocks += hidden * 3 * 128 * layer.query_heads // 2
        elif layer.cached:
            blocks += hidden * (layer.query_heads + layer.kv_heads) * (layer.key_dim + layer.value_dim)
        elif layer.kind != "none":
            blocks += (6 if layer.kind == "recurrent" else 2) * hidden * hidden
    return embeddings, blocks
