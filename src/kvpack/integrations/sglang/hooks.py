"""All that the plugin changes in SGLang. Its own registry only logs a hook that misses, so these go in all or none."""

import inspect
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from sglang.srt.arg_groups.choices import BUILT_IN_KV_CACHE_DTYPES, add_attention_backend_choices
from sglang.srt.arg_groups.resolution_hooks import _OVERRIDABLE_HOOKS, register_resolution_hook
from sglang.srt.layers.attention.attention_registry import register_attention_backend
from sglang.srt.managers import tp_worker
from sglang.srt.managers.req import Req
from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.runtime_context import get_model
from sglang.srt.server_args import ServerArgs

from kvpack.cache.shared_pages import TOKENS_AFTER_HIT
from kvpack.integrations.sglang import arguments, policy, pool
from kvpack.integrations.sglang.attention import PackAttention
from kvpack.methods.pages import PAGE_TOKENS
from kvpack.planning.engines.sglang_pack import BACKEND

#: Steps of SGLang's resolution of its arguments, and what follows each for one of our formats.
STEPS = {
    "handle_missing_default_values": arguments.prepare,
    "handle_cuda_graph_config": arguments.keep_prompts_out_of_graphs,
    "handle_other_validations": arguments.check,
}
#: From when a configurator sizes its pool until it builds it. Its class takes no attributes of ours.
_layouts: dict[int, pool.Layout] = {}


def _is_ours(name: str) -> bool:
    return name not in BUILT_IN_KV_CACHE_DTYPES and arguments.is_format(name)


class _Choices(list[str]):
    """Our names are a grammar, which no list can hold."""

    def __contains__(self, name: Any) -> bool:
        return super().__contains__(name) or _is_ours(name)


def _add_cli_args(stock: Any, parser: Any) -> None:
    stock(parser)
    if (action := parser._option_string_actions.get("--kv-cache-dtype")) and action.choices:
        action.choices = _Choices([*action.choices, "pack4", "mix4"])


def _configure_kv_cache_dtype(stock: Any, self: Any) -> None:
    if _is_ours(name := get_model().kv_cache_dtype):
        self.kv_cache_dtype_str, self.kv_cache_dtype = name, torch.uint8
        return
    stock(self)
    if name == "auto":
        policy.apply(self)


def _resolve_memory_pool_config(stock: Any, self: Any, pre_model_load_memory: int) -> Any:
    if not _is_ours(self.kv_cache_dtype_str or "auto"):
        return stock(self, pre_model_load_memory)
    _layouts[id(self)] = layout = pool.Layout(self)
    return layout.sizes(self._profile_available_bytes(pre_model_load_memory)), None


def _build_token_to_kv_pool(stock: Any, self: Any, *, sizes: Any, req_to_token_pool: Any, **others: Any) -> Any:
    if id(self) not in _layouts:
        return stock(self, sizes=sizes, req_to_token_pool=req_to_token_pool, **others)
    return pool.PackPool(_layouts.pop(id(self)), sizes.max_total_num_tokens, req_to_token_pool)


def _init_cuda_graphs(stock: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(getattr(self, "attn_backend", None), PackAttention):
        self.attn_backend.fix_statistics()
    return stock(self, *args, **kwargs)


def _forward_raw(stock: Any, self: Any, forward_batch: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(getattr(self, "attn_backend", None), PackAttention):
        self.attn_backend.admit(forward_batch)
    return stock(self, forward_batch, *args, **kwargs)


def _get_request_length_limits(stock: Any, context_len: int, kv_capacity: int, *args: Any, **kwargs: Any) -> Any:
    """The scheduler rounds a prompt up to pages and wants one more. It would leave a longer one waiting for ever."""
    spare = 2 * PAGE_TOKENS if _is_ours(get_model().kv_cache_dtype) else 0
    return stock(context_len, kv_capacity - spare, *args, **kwargs)


def _compute_max_prefix_len(stock: Any, self: Any, input_len: int) -> int:
    longest = stock(self, input_len)
    return min(longest, max(input_len - TOKENS_AFTER_HIT, 0)) if _is_ours(get_model().kv_cache_dtype) else longest


#: Each wraps the function of its name, which must have the parameters that it names.
WRAPPERS: list[tuple[Any, str, Callable[..., Any]]] = [
    (ServerArgs, "add_cli_args", _add_cli_args),
    (tp_worker, "get_request_length_limits", _get_request_length_limits),
    (Req, "_compute_max_prefix_len", _compute_max_prefix_len),
    (ModelRunner, "configure_kv_cache_dtype", _configure_kv_cache_dtype),
    (ModelRunner, "init_cuda_graphs", _init_cuda_graphs),
    (ModelRunner, "_forward_raw", _forward_raw),
    (KVCacheConfigurator, "_resolve_memory_pool_config", _resolve_memory_pool_config),
    (KVCacheConfigurator, "_build_token_to_kv_pool", _build_token_to_kv_pool),
]


@cache
def install() -> None:
    if missing := set(STEPS) - _OVERRIDABLE_HOOKS:
        raise LookupError(f"SGLang has no step {', '.join(sorted(missing))}")
    methods = [(owner, name, _wrapped(owner, name, wrapper)) for owner, name, wrapper in WRAPPERS]
    for owner, name, method in methods:
        setattr(owner, name, method)
    for name, follow in STEPS.items():
        register_resolution_hook(name)(_after(follow))
    add_attention_backend_choices([BACKEND])
    register_attention_backend(BACKEND)(PackAttention)


def _wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> Any:
    stock = getattr(owner, name)
    ours = inspect.getfullargspec(wrapper)
    if missing := {*ours.args[1:], *ours.kwonlyargs} - set(inspect.signature(stock).parameters):
        raise LookupError(f"{owner.__name__}.{name} takes no {', '.join(sorted(missing))}")
    method = wraps(stock)(lambda *args, **kwargs: wrapper(stock, *args, **kwargs))
    return staticmethod(method) if isinstance(inspect.getattr_static(owner, name), staticmethod) else method


def _after(follow: Callable[[Any], None]) -> Callable[[Any, Any], None]:
    def step(server_args: Any, stock: Any) -> None:
        stock(server_args)
        if _is_ours(server_args.kv_cache_dtype or "auto"):
            follow(server_args)

    return step
