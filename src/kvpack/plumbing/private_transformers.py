"""The names of transformers that it does not export. Where one has changed, a model runs more slowly, or as it did.

Continuous batching extends private classes, and is held to the releases that it was tested with instead.
"""

import inspect
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from safetensors import safe_open
from transformers import GenerationMixin, cache_utils, masking_utils, modeling_utils


def _layer_class(*names: str) -> Any:
    """A class that is gone matches no layer, and such layers stay with transformers."""
    return next((vars(cache_utils)[name] for name in names if name in vars(cache_utils)), type(names[0], (), {}))


def _generation_method(name: str, *parameters: str) -> str | None:
    method = getattr(GenerationMixin, name, None)
    return name if method and (*inspect.signature(method).parameters,)[1 : 1 + len(parameters)] == parameters else None


SlidingLayer = _layer_class("DynamicSlidingWindowLayer")
IndexedLayer = _layer_class("DynamicCompressedLayer", "DynamicIndexedLayer")
DummyLayer = _layer_class("DummyLayer")
AnyRecurrentLayer = _layer_class("LinearAttentionCacheLayerMixin")
RecurrentLayer = _layer_class("LinearAttentionLayer")
HybridLayer = _layer_class("LinearAttentionAndFullAttentionLayer")
HybridSlidingLayer = _layer_class("LinearAttentionAndSlidingWindowAttentionLayer")
causal_mask_function = getattr(masking_utils, "causal_mask_function", None)

#: The methods with which `generate` makes its cache and its positions, and decides to compile. None if one changed.
PREPARE_CACHE = _generation_method("_prepare_cache_for_generation", "generation_config", "model_kwargs")
PREPARE_POSITIONS = _generation_method("_prepare_position_ids_for_generation", "inputs_tensor", "model_kwargs")
SHOULD_COMPILE = _generation_method("_valid_auto_compile_criteria", "model_kwargs", "generation_config")
#: The method of MLA modules: (latent, rotary part) -> (keys, values).
EXPAND = "expand_kv"
BATCHING_MANAGER = "_cached_continuous_batching_manager"


def attention_of(config: Any) -> Any:
    return getattr(config, "_attn_implementation", None)


def set_attention(config: Any, name: str | None) -> None:
    """The public setter would also switch vision towers and encoders."""
    config._attn_implementation_internal = name


def supports_sdpa(model: Any) -> bool:
    return getattr(model, "_supports_sdpa", False)


def compiles_whole(model: Any) -> bool:
    return getattr(model, "_can_compile_fullgraph", False)


def takes_stock_cache(model: Any) -> bool:
    return not model.can_generate() or getattr(model, "_supports_default_dynamic_cache", lambda: True)()


def has_own_forward(module: Any) -> bool:
    """accelerate's stand-in does not count: it only moves the input to the weights."""
    return "forward" in module.__dict__ and type(getattr(module, "_hf_hook", None)).__name__ != "AlignDevicesHook"


def was_loaded(parameter: Any) -> bool:
    return getattr(parameter, "_is_hf_initialized", False)


@contextmanager
def loading_one_by_one() -> Iterator[None]:
    """Otherwise reading threads run ahead, and a mapped file stays resident until its last tensor has loaded."""

    def open_unmapped(*args: Any, **options: Any) -> Any:
        return safe_open(*args, **options | ({"backend": "pread"} if "backend" in options else {}))

    with (
        mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),
        mock.patch.object(modeling_utils, "safe_open", open_unmapped, create=True),
    ):
        yield
