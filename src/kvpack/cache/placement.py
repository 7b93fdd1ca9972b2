"""Finds the backend for a layer on a torch device."""

import torch

from kvpack.backends.selection import Backend, Request, select_backend
from kvpack.cache.config import LayerConfig
from kvpack.notices import warn_once


def place(config: LayerConfig, device: torch.device, backend_name: str) -> tuple[torch.device, Backend]:
    """The device with its index, as tensors name it, and the backend."""
    if device.type == "meta":
        raise ValueError("A cache cannot be on the device meta, which holds no data. Use cpu or an accelerator.")
    device = torch.empty(0, device=device).device
    capability = gfx = None
    if device.type == "cuda" and torch.version.hip:
        gfx = torch.cuda.get_device_properties(device).gcnArchName.partition(":")[0]
    elif device.type == "cuda":
        capability = torch.cuda.get_device_capability(device)
    request = Request(config.format, config.key_dim, config.value_dim, device.type, capability, gfx)
    backend, rejections = select_backend(request, backend_name)
    for rejection in rejections:
        warn_once(f"Using the torch backend, which is the slow path, because {rejection}.")
    return device, backend
