"""Asks the planner about the devices that a vLLM engine will use. Nothing here starts CUDA."""

import os
from typing import Any

from kvpack.planning import Plan, plan
from kvpack.planning.detection import detect_devices
from kvpack.planning.devices import Device, parse_devices


def plan_for(arguments: Any, model_config: Any, platform: Any, request: str) -> Plan:
    """`arguments` is vLLM's `EngineArgs`. Devices on other machines are taken to be like those on this one."""
    local, world = _local_devices(arguments, platform), _world_size(arguments)
    groups = max(int(os.environ.get("LOCAL_RANK") or 0), 0) // world + 1  # the planner picks this rank's group
    return plan(
        model_config.hf_config,
        [local[rank % len(local)] for rank in range(groups * world)],
        request,
        "vllm",
        tensor_parallel_size=arguments.tensor_parallel_size,
        pipeline_parallel_size=arguments.pipeline_parallel_size,
        data_parallel_size=arguments.data_parallel_size * arguments.prefill_context_parallel_size,
        dtype=model_config.dtype,
        log=False,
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
