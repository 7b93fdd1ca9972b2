"""Readies an engine's config for a pack format, or refuses it by name before any weights load."""

import os
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from kvpack.backends.selection import BACKENDS, Backend
from kvpack.calibration import load_calibration
from kvpack.integrations.vllm.plugin import logger
from kvpack.integrations.vllm.rig import plan_for
from kvpack.pages import PAGE_TOKENS
from kvpack.planning.engines.vllm_pack import CALIBRATION_KEY, PACK_FORMATS

#: These draft from the text alone. A draft model's own cache steps without saying which request a row belongs to.
DRAFT_METHODS = ("ngram", "ngram_gpu", "suffix")
#: Rejected drafts overwrite exact rows, so each one shortens the exact window by a token.
MAX_DRAFT_TOKENS = 16


def prepare(arguments: Any, config: Any) -> None:
    """`arguments` is vLLM's `EngineArgs`, and `config` the `VllmConfig` made from them."""
    name = config.cache_config.cache_dtype
    if name not in PACK_FORMATS:
        return
    if features := list(refused_features(arguments, config)):
        raise refusal(name, "; ".join(features))
    plan = plan_for(arguments, config.model_config, import_module("vllm.platforms").current_platform, name)
    backend = backend_for(config.device_config.device_type)
    try:
        import_module(backend.module)
    except ImportError as error:
        raise ValueError(f"--kv-cache-dtype {name} needs kvpack's {backend.name} kernels: {error}") from error
    if path := calibration_file(config):
        load_calibration(plan, calibration=path, log=False)
    if backend.name == "triton":
        logger.warning("kvpack's Triton kernels have never run on a GPU. Check the output before you rely on it.")

    config.cache_config.block_size, config.cache_config.user_specified_block_size = PAGE_TOKENS, True
    config.cache_config.enable_extensible_kv_cache = False
    base = config.parallel_config.worker_cls
    config.parallel_config.worker_cls = f"kvpack.integrations.vllm.worker.{base.replace('.', '/')}"


def refused_features(arguments: Any, config: Any) -> Iterator[str]:
    cache, parallel = config.cache_config, config.parallel_config
    features = {
        f"--block-size {arguments.block_size} (a page has {PAGE_TOKENS} tokens)": (
            arguments.block_size not in (None, PAGE_TOKENS)
        ),
        "--prefix-match-unit (only whole pages can be shared)": cache.prefix_match_unit not in (None, PAGE_TOKENS),
        "--kv-cache-dtype-skip-layers": cache.kv_cache_dtype_skip_layers,
        "--attention-backend (kvpack brings its own)": (
            config.attention_config.backend or config.attention_config.backend_per_kind
        ),
        "--enable-extensible-kv-cache": arguments.enable_extensible_kv_cache,
        "KV connectors and offloading (--kv-transfer-config, --kv-offloading-size)": (
            config.kv_transfer_config or cache.kv_offloading_size
        ),
        "prefix caching without the hybrid KV cache manager (pass --no-enable-prefix-caching)": (
            cache.enable_prefix_caching and config.scheduler_config.disable_hybrid_kv_cache_manager
        ),
        "context parallelism": max(parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size) > 1,
        "microbatching (--enable-dbo, --ubatch-size)": parallel.use_ubatching,
        "--enable-elastic-ep": parallel.enable_elastic_ep,
        "VLLM_BATCH_INVARIANT": os.environ.get("VLLM_BATCH_INVARIANT", "0") != "0",
        "pooling models": config.model_config.runner_type != "generate",
        "diffusion models": config.model_config.is_diffusion,
    }
    yield from (feature for feature, used in features.items() if used)
    if config.speculative_config is not None and (feature := refused_drafts(config.speculative_config)):
        yield feature


def refused_drafts(drafts: Any) -> str | None:
    if drafts.method not in DRAFT_METHODS:
        return f"speculative decoding by {drafts.method} (only by {', '.join(DRAFT_METHODS)})"
    if drafts.num_speculative_tokens > MAX_DRAFT_TOKENS:
        return f"{drafts.num_speculative_tokens} speculative tokens (at most {MAX_DRAFT_TOKENS})"
    return None


def refusal(name: str, feature: str) -> ValueError:
    return ValueError(f"--kv-cache-dtype {name} does not work with {feature}. Drop that, or pick a format of vLLM's.")


def backend_for(device_type: str) -> Backend:
    return BACKENDS["cpu" if device_type == "cpu" else "triton"]


def calibration_file(config: Any) -> str | None:
    settings = config.additional_config
    return str(settings[CALIBRATION_KEY]) if isinstance(settings, dict) and settings.get(CALIBRATION_KEY) else None
