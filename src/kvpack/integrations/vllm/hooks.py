"""All that the plugin changes in vLLM itself: some dtype names, and three wrapped functions."""

from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, wraps
from typing import Any

import torch
from vllm.config.cache import KV_CACHE_DTYPES, register_kv_cache_dtype
from vllm.engine import arg_utils
from vllm.v1.kv_cache_interface import KVQuantMode

from kvpack.integrations.vllm import policy
from kvpack.integrations.vllm.config import DTYPE_NAMES, prepare
from kvpack.integrations.vllm.plugin import logger
from kvpack.planning import Plan
from kvpack.plumbing import notices


@dataclass
class _Configuring:
    """vLLM resolves the dtype from the model alone, and a plan also needs the parallel sizes."""

    arguments: Any
    plan: Plan | None = None


_configuring: ContextVar[_Configuring | None] = ContextVar("kvpack_configuring", default=None)


@cache
def install() -> None:
    # Whatever could be missing is looked up before anything is changed.
    create_config, resolve_dtype = arg_utils.EngineArgs.create_engine_config, arg_utils.resolve_kv_cache_dtype_string
    platform, custom_mode = arg_utils.current_platform, KVQuantMode.CUSTOM
    stock_grouping = platform.get_kv_cache_config_builder_cls

    class Bytes:
        def torch_dtype(self) -> torch.dtype:
            return torch.uint8

        def quant_mode(self) -> KVQuantMode:
            return custom_mode

    @wraps(create_config)
    def create_engine_config(self: Any, *args: Any, **kwargs: Any) -> Any:
        token = _configuring.set(state := _Configuring(self))
        try:
            config = create_config(self, *args, **kwargs)
        finally:
            _configuring.reset(token)
        if state.plan is not None:
            notices.logger.parent = logger  # vLLM shows only what is logged under its own name
            prepare(self, config, state.plan)
        return config

    @wraps(resolve_dtype)
    def resolve_kv_cache_dtype_string(request: Any, model_config: Any) -> str:
        resolved, state = resolve_dtype(request, model_config), _configuring.get()
        if state is not None and request == "auto":
            return policy.resolve_auto(resolved, state.arguments, model_config, platform)
        if state is None or (request in KV_CACHE_DTYPES and request not in DTYPE_NAMES):
            return resolved
        state.plan = policy.plugin_plan(request, state.arguments, model_config, platform)
        return state.plan.kv_cache_dtype if state.plan.kv_cache_dtype in DTYPE_NAMES else DTYPE_NAMES[-1]

    def get_kv_cache_config_builder_cls(vllm_config: Any) -> str:
        ours = vllm_config.cache_config.cache_dtype in DTYPE_NAMES
        return "kvpack.integrations.vllm.blocks.Grouping" if ours else stock_grouping(vllm_config)

    for name in DTYPE_NAMES:
        register_kv_cache_dtype(name)(type(name, (Bytes,), {"name": name}))
    arg_utils.EngineArgs.create_engine_config = create_engine_config
    arg_utils.resolve_kv_cache_dtype_string = resolve_kv_cache_dtype_string
    platform.get_kv_cache_config_builder_cls = get_kv_cache_config_builder_cls
