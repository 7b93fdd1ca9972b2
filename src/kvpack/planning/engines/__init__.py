"""The engines that a plan can be made for."""

from kvpack.methods.spellings import normalized
from kvpack.planning.engines.base import Engine
from kvpack.planning.engines.llama_cpp import LlamaCpp
from kvpack.planning.engines.native import Kvpack, TransformersServer
from kvpack.planning.engines.sglang import Sglang
from kvpack.planning.engines.vllm import Vllm
from kvpack.plumbing.text import quoted

ENGINES: dict[str, Engine] = {engine.name: engine for engine in (Kvpack(), Vllm(), Sglang(), LlamaCpp())}
ENGINES["transformers"] = TransformersServer()
_OTHER_NAMES = {"llama_cpp": "llama.cpp", "llamacpp": "llama.cpp"}


def engine_named(name: object, for_gguf: bool) -> Engine:
    """Without a name, the one that reads that kind of model."""
    spelling = normalized(str(name)) if name is not None else "llama.cpp" if for_gguf else "kvpack"
    if (engine := ENGINES.get(_OTHER_NAMES.get(spelling, spelling))) is None:
        raise ValueError(f"Unknown engine {quoted(name)}. Available: {list(ENGINES)}")
    if for_gguf and not engine.reads_gguf:
        raise ValueError(f"This model is a GGUF, which kvpack runs with --engine llama.cpp, and not with {spelling}.")
    if engine.reads_gguf and not for_gguf:
        raise ValueError("llama.cpp runs only GGUF files. Name a file, or one on the hub: Qwen/Qwen3-8B-GGUF:Q4_K_M.")
    return engine
