"""The GGUF files that the benchmarks run, made once and kept in build/gguf."""

import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import snapshot_download

from kvpack.integrations.llama_cpp.installation import Installation

FOLDER = Path(__file__).resolve().parents[1] / "build" / "gguf"
QWEN3_4B_LAYERS = "eight layers of Qwen3-4B's shape"


def checkpoint_of(model: str) -> Path:
    files = ["*.json", "*.safetensors", "*.txt", "*.model"]
    return Path(model if Path(model).is_dir() else snapshot_download(model, allow_patterns=files))


def converted(model: str, weights: str) -> Path:
    """`model` is a hub name, a folder or `QWEN3_4B_LAYERS`, and `weights` a type of llama-quantize."""
    installed = Installation.find()
    if model == QWEN3_4B_LAYERS:
        source = _kept("qwen3-4b-layers-f16", _write_qwen3_4b_layers)
    else:
        convert = [sys.executable, Path(installed.source, "convert_hf_to_gguf.py"), "--outtype", "bf16", "--outfile"]
        name = str(Path(model).resolve() if Path(model).is_dir() else model).strip("/").replace("/", "--")
        source = _kept(f"{name}-bf16", lambda target: _run(*convert, target, checkpoint_of(model)))
    name = f"{source.stem.rpartition('-')[0]}-{weights}"
    return _kept(name, lambda target: _run(installed.program("llama-quantize"), source, target, weights))


def _kept(name: str, make: Callable[[Path], None]) -> Path:
    if not (path := FOLDER / f"{name}.gguf").exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        make(unfinished := path.with_suffix(".unfinished"))
        unfinished.replace(path)
    return path


def _write_qwen3_4b_layers(path: Path) -> None:
    """Random weights, with the vocabulary cut in proportion to the layers."""
    width, mlp, heads, kv_heads, head, layers, vocabulary = 2560, 9728, 32, 8, 128, 8, 49152
    writer, random = gguf.GGUFWriter(path, "qwen3"), np.random.default_rng(0)
    sizes = {"context_length": 40960, "embedding_length": width, "block_count": layers, "feed_forward_length": mlp}
    sizes |= {"attention.head_count": heads, "attention.head_count_kv": kv_heads, "vocab_size": vocabulary}
    for name, size in (sizes | {"attention.key_length": head, "attention.value_length": head}).items():
        writer.add_uint32(f"qwen3.{name}", size)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_tokenizer_model("no_vocab")
    layer = {"attn_norm": (width,), "ffn_norm": (width,), "attn_q_norm": (head,), "attn_k_norm": (head,)}
    layer |= {"attn_q": (heads * head, width), "attn_k": (kv_heads * head, width), "attn_v": (kv_heads * head, width)}
    layer |= {"attn_output": (width, heads * head), "ffn_gate": (mlp, width), "ffn_up": (mlp, width)}
    layer |= {"ffn_down": (width, mlp)}
    shapes = {f"blk.{index}.{name}": shape for index in range(layers) for name, shape in layer.items()}
    for name, shape in ({"token_embd": (vocabulary, width), "output_norm": (width,)} | shapes).items():
        weights = np.ones(shape, np.float32) if len(shape) == 1 else random.standard_normal(shape, np.float32) / 50
        writer.add_tensor(f"{name}.weight", weights if len(shape) == 1 else weights.astype(np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _run(*words: object) -> None:
    done = subprocess.run(map(str, words), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        raise RuntimeError(f"{words[0]} failed:\n{done.stdout[-4000:]}")
