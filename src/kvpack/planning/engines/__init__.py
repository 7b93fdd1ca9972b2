"""The engines that a plan can be made for."""

from kvpack.planning.engines.base import Engine
from kvpack.planning.engines.native import Kvpack
from kvpack.planning.engines.sglang import Sglang
from kvpack.planning.engines.vllm import Vllm

ENGINES: dict[str, Engine] = {engine.name: engine for engine in (Kvpack(), Vllm(), Sglang())}
