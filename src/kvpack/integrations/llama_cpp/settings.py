"""A plan in llama.cpp's terms: the model's files, and the environment and flags of its cache."""

from __future__ import annotations

import hashlib
from functools import partial
from pathlib import Path

from kvpack.methods import CacheSpec
from kvpack.planning import Plan
from kvpack.planning.engines.llama_cpp import cache_types
from kvpack.planning.model.gguf import gguf_parts

FORMAT_VARIABLE = "KVPACK_KV_CACHE_DTYPE"


def model_files(plan: Plan) -> list[Path]:
    """All its parts. Those on the hub are downloaded."""
    facts = plan.checkpoint
    assert facts.gguf_file is not None
    if facts.hub_name is None:
        return list(map(Path, gguf_parts(facts.gguf_file)))
    from huggingface_hub import hf_hub_download

    return [
        Path(hf_hub_download(facts.hub_name, part, revision=facts.revision)) for part in gguf_parts(facts.gguf_file)
    ]


def digest_of(files: list[Path]) -> str:
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            for piece in iter(partial(file.read, 2**22), b""):
                digest.update(piece)
    return digest.hexdigest()


def cache_environment(spec: CacheSpec, backend: str) -> dict[str, str]:
    return {} if cache_types(spec) else {"GGML_BACKEND_PATH": backend, FORMAT_VARIABLE: spec.name}


def cache_flags(spec: CacheSpec) -> list[str]:
    """llama-server, llama-cli and llama-bench all take these."""
    if types := cache_types(spec):
        return ["--cache-type-k", types[0], "--cache-type-v", types[1]]
    # With --device, a program that could not load the backend stops, and does not run on its own cache.
    return ["--device", "KVPACK", "--n-gpu-layers", "999", "--flash-attn", "on"]
