"""Readies SGLang's arguments for one of kvpack's formats, or refuses it by name before any weights load."""

import os
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.environ import envs
from sglang.srt.model_executor.cuda_graph_config import Backend

from kvpack.integrations.sglang.plugin import CALIBRATION
from kvpack.methods import CacheSpec
from kvpack.methods.pages import PAGE_TOKENS
from kvpack.planning import Plan, plan
from kvpack.planning.engines.sglang_pack import BACKEND
from kvpack.planning.hardware.detection import torch_device
from kvpack.served import ServedLayer, served_layers

#: Options that move, share, rewind or split a request's cache in ways that its exact rows do not follow.
REFUSED_OPTIONS = (
    *("enable_multimodal", "enable_lmcache", "enable_flexkv", "enable_unified_cache_external_linker"),
    *("enable_hisparse", "enable_unified_memory", "enable_page_major_kv_layout", "enable_kv_cache_sharding"),
    *("enable_streaming_session", "enable_session_radix_cache", "radix_cache_backend", "enable_memory_saver"),
    *("enable_lora", "lora_paths", "enable_prefill_cp", "enable_two_batch_overlap", "enable_torch_compile"),
    *("enable_deterministic_inference", "enable_nvidia_megakernel", "enable_mis", "prefill_only_disable_kv_cache"),
    *("is_embedding", "dllm_algorithm", "training_free_loop", "enable_paged_experts", "quantization_param_path"),
    *("enable_attn_tp_input_scattered", "enable_layernorm_sp", "moe_dense_tp_size"),
)
REFUSED_SIZES = ("nnodes", "pp_size", "dp_size", "dcp_size", "attn_cp_size", "attn_dp_size", "dwdp_size", "ep_size")
#: SGLang checks these models' attention against lists of its own backends, so ours is named only after that.
_LISTS_ITS_BACKENDS = ("gpt_oss", "gemma4_text")


@cache
def is_format(name: str) -> bool:
    try:
        return CacheSpec.parse(name) is not None
    except (ValueError, OSError):
        return False


def refusal(feature: str) -> ValueError:
    return ValueError(f"kvpack's formats do not work with {feature}. Drop that, or pick a format of SGLang's.")


def prepare(server_args: Any) -> None:
    """Before SGLang derives its defaults from the backend and the page size."""
    _refuse_options(options := resolving_view(server_args))
    # A model that we refuse could fail in SGLang's own checks first.
    decided = plan_for(options, options.dtype, device_of(options.device, options.base_gpu_id))
    backend = "triton" if decided.checkpoint.model_type in _LISTS_ITS_BACKENDS else BACKEND
    fixed = {"attention_backend": backend, "page_size": PAGE_TOKENS, "disable_multimodal": True}
    if options.enable_hierarchical_cache:
        if any(layer.geometry.kind == "recurrent" for layer in decided.layers):
            raise refusal("--enable-hierarchical-cache on a model that has recurrent layers")
        # These give the host pool its page numbers on the host. SGLang can shrink only its own pools to fit.
        fixed |= {"hicache_io_backend": "direct", "hicache_mem_layout": "page_first_direct"}
        fixed |= {"hicache_host_memory_fraction": None}
    declare_resolution(server_args, "kvpack", **fixed)


def name_backend(server_args: Any) -> None:
    declare_resolution(server_args, "kvpack", attention_backend=BACKEND)


def check(server_args: Any) -> None:
    """After SGLang's defaults, which may have switched a feature on. A mix is measured here, and then found stored."""
    _refuse_options(options := resolving_view(server_args))
    if options.cuda_graph_config.prefill.backend == Backend.FULL:
        raise refusal("--cuda-graph-backend-prefill full (attention must run between the graphs of a prompt)")
    layers_of(plan_for(options, model_config_of(server_args).dtype, device_of(options.device, options.base_gpu_id)))


def device_of(kind: str, number: int) -> torch.device:
    return torch.device(kind) if kind == "cpu" else torch.device(kind, number)


def plan_for(options: Any, dtype: Any, device: torch.device) -> Plan:
    """All ranks are taken to be like `device`."""
    known = {"dtype": dtype, "revision": options.revision, "tensor_parallel_size": options.tp_size}
    devices = [torch_device(device)] * options.tp_size
    decided = plan(options.model_path, devices, options.kv_cache_dtype, "sglang", log=False, **known)
    if decided.backend != BACKEND:
        raise ValueError(f"SGLang stores {decided.kv_cache_dtype} by itself. Pass: {' '.join(decided.engine_args)}")
    return decided


def layers_of(decided: Plan) -> dict[int, ServedLayer]:
    return served_layers(decided, os.environ.get(CALIBRATION))


def _refuse_options(options: Any) -> None:
    if features := list(_refused(options)):
        raise refusal("; ".join(features))


def _refused(options: Any) -> Iterator[str]:
    yield from (_flag(name) for name in REFUSED_OPTIONS if getattr(options, name))
    yield from (f"{_flag(name)} {size}" for name in REFUSED_SIZES if (size := getattr(options, name) or 1) > 1)
    for name in ("attention_backend", "prefill_attention_backend", "decode_attention_backend"):
        if getattr(options, name) not in (None, BACKEND):
            yield f"{_flag(name)} {getattr(options, name)} (kvpack brings its own)"
    storage = options.hicache_storage_backend
    features = {
        f"speculative decoding by {options.speculative_algorithm}": options.speculative_algorithm,
        f"--page-size {options.page_size} (it must be {PAGE_TOKENS})": options.page_size not in (None, PAGE_TOKENS),
        "--disaggregation-mode": options.disaggregation_mode != "null",
        f"--model-impl {options.model_impl}": options.model_impl not in ("auto", "sglang"),
        f"--startup-weight-load-mode {options.startup_weight_load_mode}": options.startup_weight_load_mode != "serial",
        f"--moe-a2a-backend {options.moe_a2a_backend}": options.moe_a2a_backend not in (None, "none"),
        f"--hicache-storage-backend {storage} (only with file)": storage not in (None, "file"),
        "--hicache-storage-key-scheme unified": options.hicache_storage_key_scheme == "unified",
        "--kv-canary": options.kv_canary != "none",
        "SGLANG_ENABLE_POST_CAPTURE_KV_SIZING": envs.SGLANG_ENABLE_POST_CAPTURE_KV_SIZING.get(),
    }
    yield from (feature for feature, used in features.items() if used)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
