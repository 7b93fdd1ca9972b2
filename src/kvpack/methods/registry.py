"""Cache formats by name."""

import logging
import re
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from kvpack.methods.base import KVCacheQuantMethodBase
from kvpack.methods.spellings import ALIASES, DEPRECATED, advice, normalized
from kvpack.plumbing.notices import logger
from kvpack.plumbing.text import one_line, quoted

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

MethodClass = TypeVar("MethodClass", bound=type[KVCacheQuantMethodBase])
NameParser = Callable[[str], KVCacheQuantMethodBase]

ENTRY_POINT_GROUP = "kvpack.methods"

KV_CACHE_QUANT_REGISTRY: dict[str, type[KVCacheQuantMethodBase]] = {}

_name_patterns: dict[str, NameParser] = {}
_plugin_lock = threading.RLock()
_pending_plugins: "list[EntryPoint] | None" = None
_loading_plugins = False
_last_logged: list[str] = []


def register_kv_cache_quant_method(name: str) -> Callable[[MethodClass], MethodClass]:
    """A class decorator that makes a method available under `name` wherever a kv_cache_dtype is accepted."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", name):
        raise ValueError(
            f"{quoted(name)} cannot name a KV cache quantization method. Use up to 64 letters, digits and "
            "underscores, as in @register_kv_cache_quant_method('my_int4')."
        )
    key = normalized(name)

    def register(method: MethodClass) -> MethodClass:
        if key in KV_CACHE_QUANT_REGISTRY or key in ALIASES or key in DEPRECATED or key == "auto" or _parser_of(key):
            state = "already registered" if key in KV_CACHE_QUANT_REGISTRY else "already registered as a reserved name"
            raise ValueError(f"The KV cache quantization method '{name}' is {state}. Choose another name.")
        if problem := _problem_with(method):
            raise ValueError(f"Cannot register the KV cache quantization method '{name}': {problem}.")
        method.name = key
        KV_CACHE_QUANT_REGISTRY[key] = method
        return method

    return register


def register_name_pattern(pattern: str) -> Callable[[NameParser], NameParser]:
    """For built-in methods whose names carry numbers. The function makes one from a normalized name that matches."""
    return lambda parse: _name_patterns.setdefault(pattern, parse)


def _parser_of(spelling: str) -> NameParser | None:
    return next((parse for pattern, parse in _name_patterns.items() if re.fullmatch(pattern, spelling)), None)


def _problem_with(method: Any) -> str | None:
    if not (isinstance(method, type) and issubclass(method, KVCacheQuantMethodBase)):
        return f"{quoted(method)} is not a subclass of KVCacheQuantMethodBase"
    if KV_CACHE_QUANT_REGISTRY.get(method.name) is method:
        return f"its class is already registered as '{method.name}'; register a subclass"
    if not isinstance(method.bits, property) and not (isinstance(method.bits, int | float) and 0 < method.bits <= 64):
        return f"bits must be a number above 0 and at most 64, not {quoted(method.bits)}"
    for limit in ("head_dim_multiple", "max_head_dim"):
        if not (isinstance(getattr(method, limit), int) and getattr(method, limit) > 0):
            return f"{limit} must be a positive whole number, not {quoted(getattr(method, limit))}"
    if method.statistics and not method.exact_rows:
        return "statistics = True needs exact_rows = True"
    return None


def get_kv_cache_quant_method(name: str, **kwargs: Any) -> KVCacheQuantMethodBase:
    """An instance of the named method, made with `kwargs`. Letter case and spaces do not matter."""
    spelling = normalized(str(name))
    if spelling in DEPRECATED:
        raise ValueError(
            f"The KV cache quantization method '{spelling}' is deprecated. Use '{DEPRECATED[spelling]}', "
            "which is the same format."
        )
    if parse := _parser_of(spelling):
        if kwargs:
            raise ValueError(f"The KV cache quantization method {quoted(name)} takes no options, not {sorted(kwargs)}.")
        return parse(spelling)
    canonical = ALIASES.get(spelling, spelling)
    if canonical not in KV_CACHE_QUANT_REGISTRY:
        load_plugins()
    log_registry()
    if canonical not in KV_CACHE_QUANT_REGISTRY:
        available = sorted(KV_CACHE_QUANT_REGISTRY)
        raise ValueError(
            f"Unknown KV cache quantization method: {quoted(name)}. Available: {available}. "
            + advice(spelling, available)
        )
    try:
        return KV_CACHE_QUANT_REGISTRY[canonical](**kwargs)
    except TypeError as error:
        options = f"with the options {sorted(kwargs)}" if kwargs else "without options"
        raise ValueError(f"The KV cache quantization method '{canonical}' cannot be made {options}: {error}") from error


def available_methods() -> list[KVCacheQuantMethodBase]:
    """Every method that a bare name can select, plugins included."""
    load_plugins()
    methods = []
    for name in list(KV_CACHE_QUANT_REGISTRY):
        try:
            method = get_kv_cache_quant_method(name)
            method.why_not(method.head_dim_multiple)
            if min(method.page_bytes(method.head_dim_multiple, side) for side in ("keys", "values")) < 1:
                raise ValueError("page_bytes must be at least 1")
            methods.append(method)
        except Exception as error:  # a user's mistake must not hide the other methods
            logger.warning("Skipping the method '%s': %s", name, one_line(error))
    return methods


def log_registry() -> None:
    """At debug level: at start-up, or as soon as that level is on, and again when methods were added."""
    global _last_logged
    if logger.isEnabledFor(logging.DEBUG) and _last_logged != list(KV_CACHE_QUANT_REGISTRY):
        _last_logged = list(KV_CACHE_QUANT_REGISTRY)
        logger.debug("Registered KV cache quantization methods: %s", _last_logged)


def load_plugins() -> None:
    """Import the installed plugins, once. Built-in names never wait for this, because plugins may import torch."""
    global _pending_plugins, _loading_plugins
    with _plugin_lock:
        if _loading_plugins:  # a plugin is looking at the registry
            return
        if _pending_plugins is None:
            from importlib.metadata import entry_points

            _pending_plugins = list(entry_points(group=ENTRY_POINT_GROUP))
        # A plugin whose own import led here is not complete yet, and waits for the next call.
        ready = [
            plugin for plugin in _pending_plugins if not _is_being_imported(plugin.value.partition(":")[0].strip())
        ]
        _pending_plugins = [plugin for plugin in _pending_plugins if plugin not in ready]
        _loading_plugins = True
        try:
            for plugin in ready:
                _load_plugin(plugin)
        finally:
            _loading_plugins = False


def _is_being_imported(module: str) -> bool:
    return getattr(getattr(sys.modules.get(module), "__spec__", None), "_initializing", False)


def _load_plugin(plugin: "EntryPoint") -> None:
    """The target is a method class, a function that registers some, or a module that does so when imported."""
    before = set(KV_CACHE_QUANT_REGISTRY)
    try:
        target = plugin.load()
        if isinstance(target, type):
            if target not in KV_CACHE_QUANT_REGISTRY.values():
                register_kv_cache_quant_method(plugin.name)(target)
        elif callable(target):
            target()
    except (Exception, SystemExit) as error:
        for name in set(KV_CACHE_QUANT_REGISTRY) - before:
            del KV_CACHE_QUANT_REGISTRY[name]
        cause = one_line(f"{type(error).__name__}: {error}")
        logger.warning("Skipping the broken plugin '%s' (%s): %s", plugin.name, plugin.value, cause)
