"""Readies an engine's config for one of kvpack's formats, or refuses it by name before any weights load.

The plan is made once, where vLLM reads its arguments. What it says of each layer goes to the workers in the config.
"""

import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from kvpack.cache.shared_pages import TOKENS_AFTER_HIT
from kvpack.calibration import load_calibration
from kvpack.calibration.file import statistics_fields
from kvpack.integrations.starting import require_kernels
from kvpack.integrations.vllm.plugin import logger
from kvpack.methods.builtin import PACK_METHODS
from kvpack.methods.pages import PAGE_TOKENS
from kvpack.planning import Plan
from kvpack.planning.engines.vllm_pack import CALIBRATION_KEY, SINKS_INSIDE_FROM, block_tokens

#: vLLM knows each format by a registered name. All that have no plain one go by the last.
DTYPE_NAMES = (*(f"pack{bits}" for bits in PACK_METHODS), "kvpack")
LAYERS_KEY, BLOCK_KEY, AFTER_HIT_KEY = "kvpack_layers", "kvpack_block_size", "kvpack_tokens_after_hit"
DRAFT_METHODS = ("ngram", "ngram_gpu", "suffix", "mtp", "eagle", "eagle3", "draft_model")
#: Rejected drafts overwrite exact rows, so each one shortens the exact window by a token.
MAX_DRAFT_TOKENS = 16


class ServedLayer(NamedTuple):
    """Over all ranks, and in the types of JSON, which vLLM hashes."""

    format: str
    backend: str
    kv_heads: int
    key_dim: int
    key_scale: list[float]  # one number, or one for each KV head
    value_scale: list[float]
    #: From a calibration file, a plan file or a mix. Without them, the workers measure their own.
    statistics: dict[str, str] | None = None


def served_layers(config: Any) -> dict[int, ServedLayer]:
    return {int(index): ServedLayer(*layer) for index, layer in config.additional_config[LAYERS_KEY].items()}


def prepare(arguments: Any, config: Any, plan: Plan) -> None:
    """`arguments` is vLLM's `EngineArgs`, and `config` the `VllmConfig` made from them."""
    if features := [*_refused_options(arguments, config), *_refused_drafts(config), *_refused_transfers(config)]:
        raise refusal("; ".join(features), plan.kv_cache_dtype)
    stored = [(layer, layer.format, str(layer.backend)) for layer in plan.layers if layer.format is not None]
    require_kernels((backend for _, _, backend in stored), f"--kv-cache-dtype {plan.kv_cache_dtype}", logger)

    path = config.additional_config.get(CALIBRATION_KEY)
    known, layers = load_calibration(plan, calibration=str(path) if path else None), {}
    for layer, entry, backend in stored:
        own = known[layer.index]
        if path and entry.keys.statistics and own.balance is None:
            raise ValueError(f"'{path}' has no head statistics. Run `kvpack calibrate` without --scales-only.")
        scales = [torch.as_tensor(scale).flatten().tolist() for scale in (own.key_scale, own.value_scale)]
        statistics = None
        if entry.keys.statistics and own.balance is not None and own.query_moment is not None:
            statistics = statistics_fields(own.balance, own.query_moment)
        shape = layer.geometry
        layers[str(layer.index)] = [entry.name, backend, shape.kv_heads, shape.key_dim, *scales, statistics]

    shapes = [(layer.geometry, entry) for layer, entry, _ in stored]
    tokens = block_tokens(shapes, config.model_config.dtype.itemsize, plan.pipeline_parallel_size)
    if config.kv_transfer_config is not None:
        tokens = SINKS_INSIDE_FROM  # the connector can carry no block that does not stand for some tokens
        config.kv_transfer_config.kv_connector_module_path = "kvpack.integrations.vllm.offloading"
    config.cache_config.block_size, config.cache_config.user_specified_block_size = arguments.block_size or tokens, True
    config.additional_config = config.additional_config | {
        LAYERS_KEY: layers,
        BLOCK_KEY: config.cache_config.block_size,
        AFTER_HIT_KEY: _tokens_after_hit(config, plan),
    }
    config.compilation_config.pass_config.fuse_rope_kvcache_cat_mla = False  # it writes vLLM's own layout
    base = config.parallel_config.worker_cls
    config.parallel_config.worker_cls = f"kvpack.integrations.vllm.worker.{base.replace('.', '/')}"


def refusal(feature: str, name: str | None = None) -> ValueError:
    subject = f"--kv-cache-dtype {name} does" if name else "kvpack's formats do"
    return ValueError(f"{subject} not work with {feature}. Drop that, or pick a format of vLLM's.")


def _tokens_after_hit(config: Any, plan: Plan) -> int:
    """vLLM keeps a recurrent state, and on the host a window, only at a prompt's last block. No shorter hit exists."""
    kinds = {layer.geometry.kind for layer in plan.layers}
    return 0 if "recurrent" in kinds or ("sliding" in kinds and config.kv_transfer_config) else TOKENS_AFTER_HIT


def _refused_options(arguments: Any, config: Any) -> Iterator[str]:
    cache, parallel = config.cache_config, config.parallel_config
    attention = arguments.attention_config
    features = {
        f"--block-size {arguments.block_size} (it must be a multiple of {PAGE_TOKENS})": (
            (arguments.block_size or 0) % PAGE_TOKENS
        ),
        "--prefix-match-unit (only whole blocks can be shared)": cache.prefix_match_unit,
        "--kv-cache-dtype-skip-layers (name those layers in the format, as in pack4,0:bfloat16)": (
            cache.kv_cache_dtype_skip_layers
        ),
        "--attention-backend (kvpack brings its own)": (
            arguments.attention_backend or attention.backend or attention.backend_per_kind
        ),
        "--kv-sharing-fast-prefill": cache.kv_sharing_fast_prefill,
        "ReplaySSM": cache.use_replayssm,
        "an --additional-config that is not a mapping": not isinstance(config.additional_config, dict),
        "context parallelism": max(parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size) > 1,
        "microbatching (--enable-dbo, --ubatch-size)": parallel.use_ubatching,
        "--enable-elastic-ep": parallel.enable_elastic_ep,
        "the CUDA checkpoint executor": "checkpoint" in str(parallel.distributed_executor_backend).lower(),
        "VLLM_BATCH_INVARIANT": os.environ.get("VLLM_BATCH_INVARIANT", "0") != "0",
        "pooling models": config.model_config.runner_type != "generate",
        "diffusion models": config.model_config.is_diffusion,
    }
    return (feature for feature, used in features.items() if used)


def _refused_drafts(config: Any) -> Iterator[str]:
    if (drafts := config.speculative_config) is None:
        return
    features = {
        f"speculative decoding by {drafts.method} (only by {', '.join(DRAFT_METHODS)})": (
            drafts.method not in DRAFT_METHODS
        ),
        f"{drafts.num_speculative_tokens} speculative tokens (at most {MAX_DRAFT_TOKENS})": (
            drafts.num_speculative_tokens > MAX_DRAFT_TOKENS
        ),
        "a draft's own kv_cache_dtype or attention_backend (its cache stays unquantized)": (
            drafts.kv_cache_dtype or drafts.attention_backend
        ),
        "parallel drafting": drafts.parallel_drafting,
        "adaptive verification": drafts.enable_adaptive_verification,
    }
    yield from (feature for feature, used in features.items() if used)


def _refused_transfers(config: Any) -> Iterator[str]:
    if (transfer := config.kv_transfer_config) is None:
        return
    if transfer.kv_connector != "OffloadingConnector" or transfer.kv_connector_module_path:
        yield f"the KV connector {transfer.kv_connector} (only with offloading to host memory, --kv-offloading-size)"
    settings = transfer.kv_connector_extra_config
    if settings.get("spec_name", "CPUOffloadingSpec") != "CPUOffloadingSpec":
        yield f"offloading by {settings['spec_name']} (only to host memory)"
    yield from (f"offloading with {key}" for key in ("canonical_layout", "sync_load_budget_bytes") if settings.get(key))
    if (tokens := config.cache_config.block_size) < SINKS_INSIDE_FROM and config.cache_config.user_specified_block_size:
        yield f"offloading at --block-size {tokens} (it needs at least {SINKS_INSIDE_FROM})"
