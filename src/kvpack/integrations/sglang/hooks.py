"""All that the plugin changes in SGLang. Its own registry only logs a hook that misses, so these go in all or none."""

import inspect
from collections.abc import Callable
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any

import torch
from sglang.srt.arg_groups.choices import BUILT_IN_KV_CACHE_DTYPES, add_attention_backend_choices
from sglang.srt.arg_groups.resolution_hooks import _OVERRIDABLE_HOOKS, register_resolution_hook
from sglang.srt.distributed import bootstrap
from sglang.srt.layers.attention.attention_registry import HYBRID_GDN_SM100_BACKENDS, register_attention_backend
from sglang.srt.managers import tp_worker
from sglang.srt.managers.req import Req
from sglang.srt.mem_cache.hicache_storage import HiCacheFile
from sglang.srt.mem_cache.hybrid_cache import hybrid_pool_assembler
from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.runtime_context import get_memory, get_model, get_parallel
from sglang.srt.server_args import ServerArgs

from kvpack.integrations.sglang import arguments, policy, pool
from kvpack.integrations.sglang.attention import PackAttention
from kvpack.integrations.sglang.host_pool import HostPool, is_whole
from kvpack.integrations.sglang.plugin import logger
from kvpack.methods.pages import PAGE_TOKENS
from kvpack.planning.engines.sglang_pack import BACKEND
from kvpack.plumbing import notices
from kvpack.served import TOKENS_AFTER_HIT, ServedCache

#: Steps of SGLang's resolution of its arguments, and what follows each for one of our formats.
STEPS = {
    "handle_missing_default_values": arguments.prepare,
    "handle_model_specific_adjustments": arguments.name_backend,
    "handle_other_validations": arguments.check,
}
#: By the configurator that sized it, whose class takes no attributes of ours. A worker has one, or none.
_caches: dict[int, ServedCache] = {}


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
    _caches[id(self)], sizes = pool.build(self, self._profile_available_bytes(pre_model_load_memory))
    return sizes, None


def _resolve_kv_pool_class(stock: Any, self: Any, *, kind: str, default: type) -> Any:
    return partial(pool.PackPool, _caches[id(self)]) if id(self) in _caches else stock(self, kind=kind, default=default)


def _build_kv_host_pool(stock: Any, *, kv_pool: Any, host_size: Any = None, pool_label: str = "kv", **rest: Any) -> Any:
    if isinstance(kv_pool, pool.PackPool):
        return HostPool(kv_pool, get_memory().hicache_size if host_size is None else host_size, pool_label)
    return stock(kv_pool=kv_pool, host_size=host_size, pool_label=pool_label, **rest)


def _get_file(stock: Any, self: Any, suffixed: str, target_location: Any) -> Any:
    """A damaged page is a miss. Its file goes, since SGLang writes none that is already there."""
    if (stored := stock(self, suffixed, target_location)) is None or not _caches or is_whole(stored):
        return stored
    Path(self.file_path, f"{suffixed}.bin").unlink(missing_ok=True)
    return None


def _attention_of(runner: Any) -> PackAttention | None:
    return runner.attn_backend.resolve(ForwardMode.EXTEND) if _caches else None


def _init_cuda_graphs(stock: Any, self: Any, capture_decode_cuda_graph: bool = True) -> Any:
    if attention := _attention_of(self):
        if not all(policy.from_all_ranks(attention.cache.warm_up())):
            logger.warning("kvpack: a kernel failed its check, so decoding runs without CUDA graphs.")
            capture_decode_cuda_graph = False
        attention.measure()
    return stock(self, capture_decode_cuda_graph)


def _forward_raw(stock: Any, self: Any, forward_batch: Any, *args: Any, **kwargs: Any) -> Any:
    if attention := _attention_of(self):
        attention.admit(forward_batch)
    return stock(self, forward_batch, *args, **kwargs)


def _get_request_length_limits(stock: Any, context_len: int, kv_capacity: int, *args: Any, **kwargs: Any) -> Any:
    """The scheduler rounds a prompt up to pages and wants one more. It would leave a longer one waiting for ever."""
    spare = 2 * PAGE_TOKENS if _is_ours(get_model().kv_cache_dtype) else 0
    return stock(context_len, kv_capacity - spare, *args, **kwargs)


def _compute_max_prefix_len(stock: Any, self: Any, input_len: int) -> int:
    longest = stock(self, input_len)
    return min(longest, max(input_len - TOKENS_AFTER_HIT, 0)) if _is_ours(get_model().kv_cache_dtype) else longest


def _resolve_dist_init_method(stock: Any, *, dist_port: int) -> str:
    """Replicas that meet in one file would take each other's ranks for their own."""
    place = stock(dist_port=dist_port)
    return f"{place}-{dist_port}" if place.startswith("file:") and get_parallel().dp_size > 1 else place


#: Each wraps the function of its name, which must have the parameters that it names.
WRAPPERS: list[tuple[Any, str, Callable[..., Any]]] = [
    (ServerArgs, "add_cli_args", _add_cli_args),
    (bootstrap, "_resolve_dist_init_method", _resolve_dist_init_method),
    (tp_worker, "get_request_length_limits", _get_request_length_limits),
    (Req, "_compute_max_prefix_len", _compute_max_prefix_len),
    (ModelRunner, "configure_kv_cache_dtype", _configure_kv_cache_dtype),
    (ModelRunner, "init_cuda_graphs", _init_cuda_graphs),
    (ModelRunner, "_forward_raw", _forward_raw),
    (KVCacheConfigurator, "_resolve_memory_pool_config", _resolve_memory_pool_config),
    (KVCacheConfigurator, "_resolve_kv_pool_class", _resolve_kv_pool_class),
    (hybrid_pool_assembler, "build_kv_host_pool", _build_kv_host_pool),
    (HiCacheFile, "_get_file", _get_file),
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
    notices.logger.parent = logger
    add_attention_backend_choices([BACKEND])
    HYBRID_GDN_SM100_BACKENDS.add(BACKEND)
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
