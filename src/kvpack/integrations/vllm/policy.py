"""Asks the planner about the devices that a vLLM engine will use. Nothing here starts CUDA.

Under `--kv-cache-dtype auto`, it drops a checkpoint's directive that the plan refuses. It never adds one.
"""

import os
from collections.abc import Mapping
from typing import Any

from kvpack.integrations.vllm.plugin import logger
from kvpack.planning import Plan, plan
from kvpack.planning.engines.vllm_pack import BACKEND, apart_refusal
from kvpack.planning.hardware.detection import detect_devices
from kvpack.planning.hardware.devices import Device, parse_devices

SWITCH = "KVPACK_VLLM_POLICY"


def is_enabled() -> bool:
    return os.environ.get(SWITCH, "").strip().lower() not in ("0", "off", "false", "no")


def resolve_auto(resolved: str, arguments: Any, model_config: Any, platform: Any) -> str:
    """`resolved` is vLLM's own answer, which also stands whenever the plan cannot be made."""
    try:
        if not is_enabled() or (resolved == "auto" and not _layers_would_quantize(model_config.hf_config)):
            return resolved
        if is_configured_apart(arguments):
            raise ValueError(
                "each machine sees only its own devices, so the ranks could disagree. Start each with "
                "`kvpack serve --devices` and the whole list, or pass --kv-cache-dtype."
            )
        decided = plan_for(arguments, model_config, platform, "auto")
    except Exception as error:  # a failure of ours must not stop vLLM
        logger.warning("kvpack leaves the checkpoint's cache directive to vLLM: %s", error)
        return resolved
    if decided.checkpoint_directive is None or decided.cache_dtype_from_checkpoint:
        return resolved
    logger.info("kvpack: %s", decided.reasons[0])
    # By name: under "auto", the layers would apply a compressed-tensors scheme again.
    return decided.model_dtype


def plugin_plan(request: Any, arguments: Any, model_config: Any, platform: Any) -> Plan:
    """For a format that vLLM has no name for."""
    decided = plan_for(arguments, model_config, platform, request)
    if decided.backend != BACKEND:
        raise ValueError(f"vLLM stores {decided.kv_cache_dtype} by itself. Pass: {' '.join(decided.engine_args)}")
    if not decided.spec.needs_measuring:
        return decided
    if is_configured_apart(arguments):
        raise ValueError(apart_refusal(decided.kv_cache_dtype))
    return plan_for(arguments, model_config, platform, request, model_config.model)  # the config names no weights


def _layers_would_quantize(config: Any) -> bool:
    """vLLM leaves a compressed-tensors scheme at "auto", and each attention layer then turns it into FP8."""
    sections = (
        getattr(config, "quantization_config", None),
        getattr(getattr(config, "text_config", None), "quantization_config", None),
        getattr(config, "compression_config", None),
    )
    section = next((section for section in sections if isinstance(section, Mapping)), {})
    method = str(section.get("quant_method", "")).lower().replace("_", "-")
    return method == "compressed-tensors" and section.get("kv_cache_scheme") is not None


def plan_for(arguments: Any, model_config: Any, platform: Any, request: Any, model: str = "") -> Plan:
    """`arguments` is vLLM's `EngineArgs`. Devices on other machines are taken to be like those on this one."""
    local, world = _local_devices(arguments, platform), _world_size(arguments)
    groups = max(int(os.environ.get("LOCAL_RANK") or 0), 0) // world + 1  # the planner picks this rank's group
    return plan(
        model or model_config.hf_config,
        [local[rank % len(local)] for rank in range(groups * world)],
        request,
        "vllm",
        tensor_parallel_size=arguments.tensor_parallel_size,
        pipeline_parallel_size=arguments.pipeline_parallel_size,
        data_parallel_size=arguments.data_parallel_size * arguments.prefill_context_parallel_size,
        dtype=model_config.dtype,
        log=False,
        revision=model_config.revision if model else None,
    )


def is_configured_apart(arguments: Any) -> bool:
    """Whether several launches, each blind to the others' devices, make up one engine. Ray has a single launch."""
    if arguments.distributed_executor_backend == "external_launcher":
        return os.environ.get("LOCAL_WORLD_SIZE") != os.environ.get("WORLD_SIZE")
    if arguments.data_parallel_backend == "ray":
        return False
    some_replicas = arguments.data_parallel_size_local not in (None, arguments.data_parallel_size)
    one_replica = arguments.data_parallel_size > 1 and arguments.data_parallel_rank is not None
    return arguments.nnodes > 1 or some_replicas or one_replica


def _world_size(arguments: Any) -> int:
    model = arguments.tensor_parallel_size * arguments.pipeline_parallel_size
    return model * arguments.prefill_context_parallel_size * arguments.data_parallel_size


def _local_devices(arguments: Any, platform: Any) -> list[Device]:
    if platform.is_rocm():  # there, a capability does not tell the architecture
        visible = detect_devices()[0]
    elif platform.get_device_capability() is None:
        return parse_devices(platform.device_type)
    else:
        capabilities = map(platform.get_device_capability, range(platform.device_count()))
        visible = [Device(name, name) for name in (f"sm_{major}{minor}" for major, minor in capabilities)]
    count = max(_world_size(arguments) // arguments.nnodes, 1)
    if arguments.distributed_executor_backend == "external_launcher":
        count = int(os.environ.get("LOCAL_WORLD_SIZE") or count)
    chosen = arguments.device_ids or range(count)
    if all(isinstance(index, str) for index in chosen):  # UUIDs
        physical = [platform.device_id_to_physical_device_id(index) for index in range(len(visible))]
        chosen = [physical.index(platform.device_control_id_to_physical_device_id(uuid)) for uuid in chosen]
    return [visible[index] for index in chosen if index < len(visible)]
