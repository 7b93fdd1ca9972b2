"""vLLM's CPU platform without its compiled kernels. It is found through the dist-info folder beside it.

The model runner is vLLM's `GPUModelRunner`, whose Triton kernels run in Triton's interpreter. STAND_IN_CAPABILITIES,
such as "8.0,7.5", makes the platform report those NVIDIA cards while it computes on the CPU.
"""

import os

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum, DeviceCapability


def activate():
    return f"{__name__}.StandInPlatform"


def capabilities():
    cards = filter(None, os.environ.get("STAND_IN_CAPABILITIES", "").split(","))
    return [DeviceCapability(*map(int, card.split("."))) for card in cards]


class StandInPlatform(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls):
        return CpuArchEnum.OTHER  # for which vLLM expects no kernels for linear layers, experts or shared memory

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def device_count(cls):
        return len(capabilities())

    @classmethod
    def get_device_capability(cls, device_id=0):
        return capabilities()[device_id] if capabilities() else None

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        return "stand_in_attention.PlainBackend"

    @classmethod
    def check_and_update_config(cls, vllm_config):
        """What a GPU allows is left as it was asked for."""
        scheduler, cache = vllm_config.scheduler_config, vllm_config.cache_config
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = "stand_in_kernels.CPUWorker"
        vllm_config.compilation_config.custom_ops = ["none"]
        names = ("async_scheduling", "enable_chunked_prefill", "max_num_batched_tokens")
        asked, prefix_caching = {name: getattr(scheduler, name) for name in names}, cache.enable_prefix_caching
        super().check_and_update_config(vllm_config)
        vars(scheduler).update(asked)
        cache.enable_prefix_caching = prefix_caching
