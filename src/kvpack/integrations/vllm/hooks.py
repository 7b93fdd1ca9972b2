"""All that the plugin changes in a process that only configures vLLM: four dtype names, and two wrapped functions."""

from contextvars import ContextVar
from functools import cache, wraps
from typing import Any

import torch
from vllm.config.cache import register_kv_cache_dtype
from vllm.engine import arg_utils
from vllm.v1.kv_cache_interface import KVQuantMode

from kvpack.integrations.vllm import limits, policy
from kvpack.planning.engines.vllm_pack import PACK_FORMATS

#: vLLM resolves the dtype from the model alone, and the policy also needs the parallel sizes.
_arguments: ContextVar[Any] = ContextVar("kvpack_engine_arguments", default=None)


@cache
def install() -> None:
    # Whatever could be missing is looked up before anything is changed.
    create_config, resolve_dtype = arg_utils.EngineArgs.create_engine_config, arg_utils.resolve_kv_cache_dtype_string
    custom_mode = KVQuantMode.CUSTOM

    class Bytes:
        def torch_dtype(self) -> torch.dtype:
            return torch.uint8

        def quant_mode(self) -> KVQuantMode:
            return custom_mode

    @wraps(create_config)
    def create_engine_config(self: Any, *args: Any, **kwargs: Any) -> Any:
        token = _arguments.set(self)
        try:
            config = create_config(self, *args, **kwargs)
        finally:
            _arguments.reset(token)
        limits.prepare(self, config)
        return config

    @wraps(resolve_dtype)
    def resolve_kv_cache_dtype_string(request: str, model_config: Any) -> str:
        resolved, arguments = resolve_dtype(request, model_config), _arguments.get()
        if request != "auto" or arguments is None:
            return resolved
        return policy.resolve_auto(resolved, arguments, model_config, arg_utils.current_platform)

    for name in PACK_FORMATS:
        register_kv_cache_dtype(name)(type(name, (Bytes,), {"name": name}))
    arg_utils.EngineArgs.create_engine_config = create_engine_config
    arg_utils.resolve_kv_cache_dtype_string = resolve_kv_cache_dtype_string
