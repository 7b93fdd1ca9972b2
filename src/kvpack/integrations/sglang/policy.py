"""Under `--kv-cache-dtype auto`, drops a checkpoint's directive that the plan refuses. It never adds one."""

import os
from typing import Any

import torch
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.runtime_context import get_parallel, get_spec

from kvpack.integrations.sglang.arguments import device_of
from kvpack.integrations.sglang.plugin import logger
from kvpack.planning import plan
from kvpack.planning.engines.sglang_pack import ALWAYS_DROP, SWITCH
from kvpack.planning.hardware.detection import torch_device
from kvpack.planning.hardware.devices import Device

#: Whether the target model's directive was dropped. A draft model, which not every rank may have, follows it.
_verdict: list[bool] = []


def apply(runner: Any) -> None:
    """After SGLang has resolved `auto` for a `ModelRunner`. Its answer stands whenever the plan cannot be made."""
    switch = os.environ.get(SWITCH, "").strip().lower()
    if switch in ("0", "off", "false", "no") or runner.kv_cache_dtype_str == "auto":
        return
    if not runner.is_draft_worker:
        _verdict[:] = [_agree(runner, switch)]
    elif get_spec().speculative_draft_kv_cache_dtype not in (None, "auto"):
        return
    if any(_verdict):
        _drop(runner)


def _agree(runner: Any, switch: str) -> bool:
    reason: str | None = f"Ignoring the checkpoint's cache directive, as {SWITCH} asks."
    if switch != ALWAYS_DROP:
        # Each rank knows only its own device. The first one's verdict holds for all, whatever fails on another.
        devices = from_all_ranks(_or_warn(lambda: _own_device(runner)))
        reason = from_all_ranks(None if None in devices else _or_warn(lambda: _why_drop(runner, devices)))[0]
    if reason and get_parallel().world_group.rank_in_group == 0:
        logger.info("kvpack: %s", reason)
    return reason is not None


def _drop(runner: Any) -> None:
    runner.kv_cache_dtype_str, runner.kv_cache_dtype = "auto", runner.dtype
    for layer in runner.model.modules():
        if isinstance(layer, RadixAttention) and layer.k_scale is not None:
            # Some backends multiply by these whatever the cache stores, and none divides an unquantized one by them.
            layer.k_scale.data.fill_(1)
            layer.v_scale.data.fill_(1)
            layer.k_scale_float = layer.v_scale_float = 1.0


def _why_drop(runner: Any, devices: list[Device]) -> str | None:
    config, stages = runner.model_config, get_parallel().pp_size
    sizes = {"tensor_parallel_size": len(devices) // stages, "pipeline_parallel_size": stages}
    known = {"dtype": runner.dtype, "revision": config.revision, **sizes}
    decided = plan(config.model_path, devices, "auto", "sglang", log=False, **known)
    return None if decided.checkpoint_directive is None or decided.cache_dtype_from_checkpoint else decided.reasons[0]


def _own_device(runner: Any) -> Device:
    return torch_device(device_of(runner.device, runner.gpu_id))


def _or_warn(ask: Any) -> Any:
    try:
        return ask()
    except Exception as error:  # a failure of ours must not stop SGLang
        logger.warning("kvpack leaves the checkpoint's cache directive to SGLang: %s", error)
        return None


def from_all_ranks(own: Any) -> list[Any]:
    world = get_parallel().world_group
    gathered = [own] * world.world_size
    if world.world_size > 1:
        torch.distributed.all_gather_object(gathered, own, group=world.cpu_group)
    return gathered
