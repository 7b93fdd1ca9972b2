"""Readies an engine's config for one of kvpack's formats, or refuses it by name before any weights load.

The plan is made once, where vLLM reads its arguments. What it says of each layer goes to the workers in the config.
"""

import os
from collections.abc import Iterator
from dataclasses import astuple
from typing import Any

from kvpack.methods import LayerFormat
from kvpack.methods.builtin import PACK_METHODS
from kvpack.methods.pages import PAGE_TOKENS
from kvpack.planning import Plan
from kvpack.planning.engines.vllm_pack import CALIBRATION_KEY, SINKS_INSIDE_FROM, block_tokens
from kvpack.planning.model.layers import LayerGeometry
from kvpack.served import TOKENS_AFTER_HIT, ServedLayer, served_layers

#: vLLM knows each format by a registered name. All that have no plain one go by the last.
DTYPE_NAMES = (*(f"pack{bits}" for bits in PACK_METHODS), "kvpack")
LAYERS_KEY, BLOCK_KEY, AFTER_HIT_KEY = "kvpack_layers", "kvpack_block_size", "kvpack_tokens_after_hit"
DRAFT_METHODS = ("ngram", "ngram_gpu", "suffix", "mtp", "eagle", "eagle3", "draft_model")
#: Rejected drafts overwrite exact rows, so each one shortens the exact window by a token.
MAX_DRAFT_TOKENS = 16
NIXL, OFFLOADING_SPECS = "NixlConnector", ("CPUOffloadingSpec", "TieringOffloadingSpec")


def layers_of(config: Any) -> dict[int, ServedLayer]:
    """They travel in the types of JSON, which vLLM hashes."""
    layers = config.additional_config[LAYERS_KEY].items()
    return {int(index): ServedLayer(LayerGeometry(*shape), *rest) for index, (shape, *rest) in layers}


def prepare(arguments: Any, config: Any, plan: Plan) -> None:
    """`arguments` is vLLM's `EngineArgs`, and `config` the `VllmConfig` made from them."""
    if features := [*_refused_options(arguments, config), *_refused_drafts(config), *_refused_transfers(config)]:
        raise refusal("; ".join(features), plan.kv_cache_dtype)
    path = config.additional_config.get(CALIBRATION_KEY)
    layers = served_layers(plan, str(path) if path else None)
    shapes = [(layer.geometry, LayerFormat.parse(layer.format)) for layer in layers.values()]
    tokens = block_tokens(shapes, plan.model_dtype, plan.pipeline_parallel_size)
    if config.kv_transfer_config is not None:
        tokens = SINKS_INSIDE_FROM  # the connector can carry no block that does not stand for some tokens
        config.kv_transfer_config.kv_connector_module_path = "kvpack.integrations.vllm.connectors"
    config.cache_config.block_size, config.cache_config.user_specified_block_size = arguments.block_size or tokens, True
    config.additional_config = config.additional_config | {
        LAYERS_KEY: {str(index): [astuple(layer.geometry), *layer[1:]] for index, layer in layers.items()},
        BLOCK_KEY: config.cache_config.block_size,
        AFTER_HIT_KEY: _tokens_after_hit(config, plan),
    }
    config.compilation_config.pass_config.fuse_rope_kvcache_cat_mla = False  # it writes vLLM's own layout
    base = config.parallel_config.worker_cls
    config.parallel_config.worker_cls = f"kvpack.integrations.vllm.worker.{base.replace('.', '/')}"


def sends_by_layer(config: Any) -> bool:
    """NIXL copies each layer's part of a block, and offloading the whole block."""
    return config.kv_transfer_config is not None and config.kv_transfer_config.kv_connector == NIXL


def refusal(feature: str, name: str | None = None) -> ValueError:
    subject = f"--kv-cache-dtype {name} does" if name else "kvpack's formats do"
    return ValueError(f"{subject} not work with {feature}. Drop that, or pick a format of vLLM's.")


def _tokens_after_hit(config: Any, plan: Plan) -> int:
    """vLLM keeps a recurrent state, and on the host a window, only at a prompt's last block. No shorter hit exists."""
    kinds = {layer.geometry.kind for layer in plan.layers}
    offloads = config.kv_transfer_config is not None and not sends_by_layer(config)
    return 0 if "recurrent" in kinds or ("sliding" in kinds and offloads) else TOKENS_AFTER_HIT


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
    name, settings, cache = transfer.kv_connector, transfer.kv_connector_extra_config, config.cache_config
    spec, nixl = settings.get("spec_name", OFFLOADING_SPECS[0]), name == NIXL
    tiers = sorted({str(tier.get("type")) for tier in settings.get("secondary_tiers", ())} - {"fs"})
    features = {
        f"the KV connector {name} (only with {NIXL} and OffloadingConnector)": (
            name not in (NIXL, "OffloadingConnector") or transfer.kv_connector_module_path
        ),
        f"offloading by {spec} (only by {' and '.join(OFFLOADING_SPECS)})": spec not in OFFLOADING_SPECS,
        f"offloading to {' and '.join(tiers)} (only to the tier fs)": tiers,
        f"a KV connector at --block-size {cache.block_size} (it needs at least {SINKS_INSIDE_FROM})": (
            cache.block_size < SINKS_INSIDE_FROM and cache.user_specified_block_size
        ),
        **{key: settings.get(key) for key in ("canonical_layout", "sync_load_budget_bytes", "bidirectional_kv_xfer")},
        "enable_kv_checksum": transfer.enable_kv_checksum,
        "NIXL's push mode": settings.get("transfer_mode", "pull") != "pull",
        "enforce_handshake_compat turned off": not settings.get("enforce_handshake_compat", True),
        "NIXL with a buffer on the host": nixl
        and transfer.kv_buffer_device != config.device_config.device_type == "cuda",
        "NIXL under pipeline parallelism": nixl and config.parallel_config.pipeline_parallel_size > 1,
    }
    yield from (feature for feature, used in features.items() if used)
